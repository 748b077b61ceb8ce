"""State that an environment neither seeds nor saves is seeded, saved and restored for it."""

import itertools
import os
import random
import sys
import tempfile
import threading
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv

from ppo_mpi import Trainer
from ppo_mpi.base import generators, twisters
from ppo_mpi.base.attributes import Attributes
from ppo_mpi.base.encoding import encode, storable_copy
from ppo_mpi.base.generators import Generators
from ppo_mpi.config.options import Config
from ppo_mpi.tasks.gym.group import Seeds
from ppo_mpi.tasks.gym.source import EnvSource
from tests.support.faulty import Ageing, Drift, SavedAgeing
from tests.support.puzzles import vector_of
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, tiny


def from_torch():
    return torch.rand(()).item()


class Noisy(Drift):
    """From its step `first` on, the reward is a draw."""

    def __init__(self, draw=np.random.randn, first=0):
        super().__init__(length=11)
        self.draw, self.first, self.steps = draw, first, 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.steps += 1
        return obs, self.draw() if self.steps > self.first else 0.0, *rest


class OwnGenerators(Noisy):
    def __init__(self):
        self.rngs = {"numpy": np.random.default_rng(), "legacy": np.random.RandomState()}
        self.python, self.bias = random.Random(), np.random.rand()
        super().__init__(lambda: self.bias + sum(r.random() for r in self.all()))

    def all(self):
        return *self.rngs.values(), self.python, self.each_episode, random

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        self.each_episode = np.random.default_rng(seed)
        return super().reset(seed=seed)


OF_THE_MODULE = np.random.default_rng()


def from_the_module():
    return OF_THE_MODULE.random()


class SharedGenerators(Noisy):
    of_the_class = random.Random(3)

    def __init__(self):
        super().__init__(self.both)

    def both(self):
        return from_the_module() + self.of_the_class.random()


class Phase(Enum):
    EASY, HARD = 1, 2


@dataclass
class Record:
    phase: Phase
    returns: list


class Curriculum(gym.Wrapper):
    """It carries containers and objects between episodes, and they move the next start."""

    def __init__(self, env):
        super().__init__(env)
        self.lock, self.recent, self.visits = threading.Lock(), deque(maxlen=3), defaultdict(int)
        self.records, self.rng = [], np.random.default_rng()

    def reset(self, **settings):
        self.env.reset(**settings)
        self.records.append(Record(Phase.HARD if len(self.records) > 1 else Phase.EASY, []))
        self.record = self.records[-1]
        self.unwrapped.x += sum(self.recent) / 10 + len(self.records) + self.rng.random()
        return self.unwrapped.observe(), {}

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        self.recent.append(reward)
        self.record.returns.append(reward)
        self.visits[int(action)] += 1
        bonus = len(self.records[-1].returns) + self.visits[0] + (self.record.phase is Phase.HARD)
        return obs, reward + bonus / 50, *rest


class Gusts(gym.Wrapper):
    """What it carries and draws reaches a simulator, whose state only re-enacting brings back."""

    def __init__(self, env):
        super().__init__(env)
        self.episodes, self.rng, self.lengths = 0, np.random.default_rng(), []

    def reset(self, **settings):
        self.episodes += 1
        self.lengths.append(0)
        return self.env.reset(**settings)

    def step(self, action):
        self.lengths[-1] += 1
        gust = self.episodes + sum(self.lengths) / 9 + self.rng.random() + np.random.randn()
        return self.env.step(action / 9 + gust / 20)


def counting(env):
    steps = 0

    def with_bonus(reward):
        nonlocal steps
        steps += 1
        return reward + steps / 100

    return gym.wrappers.TransformReward(env, with_bonus)


class Connected(Drift):
    """Its first reset makes a folder, which goes when it is closed."""

    folder = None

    def reset(self, **settings):
        self.folder = self.folder or tempfile.mkdtemp(dir=".")
        return super().reset(**settings)

    def close(self):
        if self.folder:
            os.rmdir(self.folder)


def sb3_form(num_envs):
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    return VecNormalize(DummyVecEnv([lambda: Monitor(Ageing())] * num_envs))


CASES = {
    "numpy": {"env": Noisy},
    "random, late": {"env": partial(Noisy, random.random, 20)},
    "torch": {"env": partial(Noisy, from_torch)},
    "own generators": {"env": OwnGenerators},
    "shared generators": {"env": SharedGenerators},
    "counter": {"env": Ageing},
    "closure and folder": {"env": Connected, "wrappers": [counting]},
    "wrapper": {"env": partial(Drift, 7), "wrappers": [Curriculum]},
    "simulator": {"env": "InvertedPendulum-v5", "wrappers": [Gusts]},
    "vector": {"env": vector_of(lambda: Curriculum(OwnGenerators())), "shards": 2},
    "vector of saved": {"env": vector_of(SavedAgeing), "shards": 2},
    "vec env": {"env": sb3_form, "shards": 2},
}


def grow_and_stop(trainer, epoch, step, stops=True):
    if epoch == 1:
        trainer.set_params(num_envs=10)
    if epoch == 6 and stops:
        trainer.stop()


@pytest.mark.parametrize("case", CASES)
def test_a_run_repeats_and_resumes_to_the_same_bits(case, capsys):
    options = CASES[case] | {"total_steps": 640}
    tiny("straight", **options).fit(partial(grow_and_stop, stops=False))
    np.random.seed(), random.seed()
    tiny("run", **options).fit(grow_and_stop)
    Trainer(resume="run", **options).fit()
    assert "warning" not in capsys.readouterr().err
    assert_same_run("run", "straight")


@pytest.mark.mpi(min_size=3, max_size=3)
def test_draws_do_not_depend_on_the_rank_count(comm, shared_path):
    def train(out, comm):
        tiny(out, env=OwnGenerators, wrappers=[Curriculum], eval_every=256, comm=comm).fit()

    assert_same_on_one_rank(comm, shared_path, train)


def rewards_of(env, indices, steps=3):
    source = EnvSource(Config(env=env), [len(indices)])
    envs = source.group(indices, Seeds(0))
    rewards = [list(envs.step(np.zeros((len(indices), 1), np.float32))[0]) for _ in range(steps)]
    envs.close()
    return np.array(rewards).T


@pytest.mark.parametrize(
    "env", [Noisy, partial(Noisy, random.random, 1), OwnGenerators, SharedGenerators]
)
def test_each_environment_draws_its_own_numbers_whatever_its_neighbours(env):
    together = rewards_of(env, [0, 1, 2])
    assert together[2].tolist() == rewards_of(env, [2])[0].tolist()
    assert len(set(together[:, 1:].ravel())) == 6


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_workers_draw_apart_and_repeat():
    def workers(num_envs):
        return AsyncVectorEnv([OwnGenerators] * num_envs, context="fork")

    first = rewards_of(workers, [0, 1])
    assert len(set(first.ravel())) == 6
    assert first.tolist() == rewards_of(workers, [0, 1]).tolist()


def test_a_seed_that_the_environment_sets_gives_the_usual_numbers_and_the_process_keeps_its_own():
    before = random.getstate(), np.random.get_state()[1].tolist(), random.seed
    with (own := Generators(5)):
        random.seed(1), np.random.seed(1)
    with Generators(6):
        random.random(), np.random.rand()
    again = Generators(5)
    again.load_state_dict(storable_copy(own.state_dict()))
    with again:
        drawn = random.random(), np.random.rand()
    assert drawn == (random.Random(1).random(), np.random.RandomState(1).rand())
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), random.seed)
    assert np.random.default_rng().random() != np.random.default_rng().random()


def test_memory_of_another_layout_is_not_used_and_the_setters_give_the_same_draws(monkeypatch):
    def draws():
        pair, drawn = [Generators(1), Generators(2)], []
        for own in pair * 2:
            with own:
                drawn.append((random.gauss(), np.random.rand()))
        return drawn

    expected = draws()
    for name, slow in ("PYTHON", twisters._python), ("NUMPY", twisters._numpy):
        owner = getattr(twisters, name)
        assert isinstance(getattr(twisters, f"{name}_WORDS"), memoryview)
        for address in 8, id(owner) + 8, id(owner) + 2**40:
            assert twisters._words(owner, address, slow) is slow
        monkeypatch.setattr(generators, f"{name}_WORDS", slow)
    assert draws() == expected


def test_threads_take_turns_and_only_the_one_in_a_block_gets_its_entropy():
    def draws(seed):
        own, drawn = Generators(seed), []
        for _ in range(20):
            with own:
                threading.Event().wait(1e-4)
                drawn.append(np.random.rand())
        return drawn

    with ThreadPoolExecutor(2) as pool:
        for seed, drawn in enumerate(pool.map(draws, range(2))):
            assert drawn == np.random.RandomState(seed).rand(20).tolist()
        others = set()
        for _ in range(2):
            with Generators(0):
                others.add(pool.submit(lambda: np.random.default_rng().random()).result())
    assert len(others) == 2


def test_a_reward_that_changes_at_a_later_episode_changes_there_after_a_resume():
    class Switching(Drift):
        episodes = 0

        def reset(self, **settings):
            self.episodes += 1
            return super().reset(**settings)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, float(self.episodes > 12), *rest

    options = {"env": partial(Switching, 4), "total_steps": 512}
    tiny("run", **options).fit(lambda trainer, epoch, _: epoch == 4 and trainer.stop())
    Trainer(resume="run", **options).fit()
    # The last iteration's 32 episodes pay 4 each, and are among the latest 100.
    assert [row["episode_return"] for row in rows("run", "metrics")] == [0, 0, 0, 1.28]


class Holder:
    def __init__(self):
        self.data, self.levels = np.ones(100_000), [{"size": 1}, {"size": 2}]
        self.level, self.output, self.counts = self.levels[0], sys.stderr, np.zeros(3)


def test_data_is_not_saved_and_what_was_one_object_stays_one():
    old, new = Holder(), Holder()
    saving, loading = Attributes([old]), Attributes([new])
    old.level, old.state = old.levels[1], np.arange(4.0)
    old.position, old.loop = old.state[2:], []
    old.loop.append(old.loop)
    old.counts[1] = 7
    state, counts = storable_copy(saving.state_dict()), new.counts
    assert state["changed"].keys() == {"0", "0/counts"}
    loading.load_state_dict(state)
    new.position += 1
    assert new.state.tolist() == [0, 1, 3, 4]
    assert new.level is new.levels[1]
    assert new.loop[0] is new.loop
    assert new.counts is counts
    assert (new.levels, counts.tolist()) == ([{"size": 1}, {"size": 2}], [0, 7, 0])


def test_a_window_on_data_costs_nothing_and_arrays_of_any_plain_kind_and_order_come_back():
    old, new = Holder(), Holder()
    for holder in old, new:
        holder.data, holder.grid = np.arange(100_000.0)[10:], np.full(3, "a")
    saving, loading = Attributes([old]), Attributes([new])
    old.window, old.grid[1], old.days = old.data[5:90_000], "b", np.array([3], "timedelta64[D]")
    old.row, old.span = np.asfortranarray([[1, 2], [3, 4]])[1], old.days[0]
    state, arrays = saving.state_dict(), {}
    encode(state, arrays)
    assert sum(array.nbytes for array in arrays.values()) < 100
    loading.load_state_dict(storable_copy(state))
    assert (new.window[0], len(new.window), new.row.tolist()) == (15, 89_995, [3, 4])
    assert (new.grid.tolist(), new.days[0]) == (["a", "b", "a"], np.timedelta64(3, "D"))


def test_a_long_log_and_an_iterator_are_left_out_and_named():
    holder = Holder()
    holder.log, holder.numbers = [], itertools.count()
    attributes = Attributes([holder])
    holder.log += [{"step": step} for step in range(20_000)]
    holder.steps = 20_000
    state = attributes.state_dict()
    assert (state["lost"], state["new"]) == (["0/log", "0/numbers"], [])
    assert state["changed"]["0"] == {"steps": 20_000}
