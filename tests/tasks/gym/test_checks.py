"""What would be misread is refused at the start, and what is doubtful earns one warning."""

import random
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv

from ppo_mpi import UsageError, evaluate_policy
from ppo_mpi.errors import TrainingError
from ppo_mpi.tasks.gym import source
from tests.support.faulty import Ageing, Drift
from tests.support.misread import Ticks, altered, showing
from tests.support.puzzles import Recall, vector_of
from tests.support.runs import assert_same_run, rows, summary, tiny

PICTURE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
LIMITED = "gymnasium.wrappers:TimeLimit(9)"


def short(out="run", **options):
    return tiny(out, **{"total_steps": 128, "check_env": "always"} | options).fit()


def warnings_of(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


def ticks(**changes):
    return partial(altered(Ticks, **changes), mode="SameStep", finals=True)


class NoSeed(Drift):
    def reset(self):
        return super().reset()


class NoOptions(Drift):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NeedsSeed(Drift):
    def reset(self, seed, options=None):
        return super().reset(seed=seed)


class OwnGenerator(Drift):
    def __init__(self):
        super().__init__()
        self.rng = random.SystemRandom()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.rng.random(), *rest


class SharedPosition(Drift):
    place = np.zeros(1)
    x = property(lambda self: self.place[0], lambda self, x: self.place.fill(x))


class Solo(Drift):
    live = 0

    def __init__(self):
        assert not Solo.live, "the simulator is running already"
        Solo.live += 1
        super().__init__()

    def close(self):
        Solo.live -= 1


ONE = Drift()
REFUSED = {
    "one object": ({"env": lambda: ONE}, "already in use"),
    "one object, wrapped": ({"env": lambda: gym.wrappers.TimeLimit(ONE, 9)}, "already in use"),
    "one object in a vector": ({"env": vector_of(lambda: ONE)}, "already in use"),
    "shared state": ({"env": SharedPosition}, "share state"),
    "channels first": (
        {"env": showing(np.zeros((3, 8, 8), np.uint8), PICTURE)},
        r"shape \(3, 8, 8\), but the policy takes \(8, 8, 3\)",
    ),
    "scaled pixels": ({"env": showing(np.full((8, 8, 3), 0.5), PICTURE)}, "not uint8"),
    "missing key": (
        {"env": showing({}, spaces.Dict(a=spaces.Discrete(2)))},
        r"needs observation\['a'\] as numbers",
    ),
    "no such category": ({"env": showing(2, spaces.Discrete(2))}, "outside its space"),
    "no seed": ({"env": NoSeed}, r"NoSeed.reset.*reset\(self, \*, seed=None"),
    "no options": ({"env": NoOptions, "wrappers": LIMITED}, "NoOptions.reset.*options"),
    "needs a seed": ({"env": NeedsSeed}, "NeedsSeed.reset.*seed=None"),
    "no seed in a vector": ({"env": vector_of(NoSeed)}, "NoSeed.reset.*seed=None"),
    "no step": ({"env": type("Still", (Drift,), {"step": gym.Env.step})}, "Still has no step"),
    "no info": ({"env": altered(reset=lambda r: r[0])}, r"one ndarray.*\(observation, info\)"),
    "four values": ({"env": altered(step=lambda r: r[:4])}, "4 values.*terminated, truncated"),
    "four values, wrapped": (
        {"env": altered(step=lambda r: r[:4]), "wrappers": LIMITED},
        "4 values.*terminated, truncated",
    ),
    "four values in a vector": ({"env": vector_of(altered(step=lambda r: r[:4]))}, "4 values"),
    "info is None": ({"env": altered(step=lambda r: (*r[:4], None))}, "info of type NoneType"),
    "two rewards": ({"env": altered(step=lambda r: (r[0], r[0], *r[2:]))}, "expects one number"),
    "swapped": (
        {"env": altered(step=lambda r: (r[0], r[2], r[1], *r[3:]))},
        "terminated=.*expects one bool",
    ),
    "vector, no info": ({"env": ticks(reset=lambda r: r[0])}, r"\(observation, info\)"),
    "vector, four values": ({"env": ticks(step=lambda r: r[:4])}, "4 values"),
    "vector, list of infos": ({"env": ticks(step=lambda r: (*r[:4], [{}]))}, "type list"),
    "vector, one reward": ({"env": ticks(step=lambda r: (r[0], 1.0, *r[2:]))}, "8 numbers"),
    "vector, one row": ({"env": ticks(reset=lambda r: (r[0][:1], {}))}, r"takes \(8, 1\)"),
    "vector, unknown mode": ({"env": partial(Ticks, mode="same")}, "NextStep, SameStep"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_would_be_misread_is_refused_before_a_run_folder_is_made(case):
    options, words = REFUSED[case]
    with pytest.raises(UsageError, match=words):
        short(shards=1, **options)
    assert not Path("run").exists()


def test_an_environment_too_slow_for_a_trial_is_made_once_and_still_checked(monkeypatch, capsys):
    monkeypatch.setattr(source, "_TOO_SLOW", -1)
    made = []
    with pytest.raises(UsageError, match="4 values"):
        short(
            env=lambda: made.append(1) or altered(step=lambda r: r[:4])(),
            check_env="auto",
            quiet=False,
        )
    assert len(made) == 8
    assert "check_env='always'" in capsys.readouterr().out


def test_a_picture_whose_axes_change_later_is_not_reshaped():
    def step(result):
        shape = (3, 8, 8) if result[3] else (8, 8, 3)
        return np.zeros(shape, np.uint8), *result[1:]

    first = np.zeros((8, 8, 3), np.uint8), {}
    env = altered(reset=lambda r: first, step=step, observation_space=PICTURE)
    with pytest.raises(TrainingError, match=r"has shape \(3, 8, 8\).*step 23"):
        short(env=env, num_envs=1, rollout_steps=32, check_env="never")


DOUBTED = {
    "own generator": ({"env": OwnGenerator}, "two different episodes"),
    "own generator, alone": ({"env": OwnGenerator, "num_envs": 1, "batch_size": 16}, "two diff"),
    "own generator, vector": ({"env": vector_of(OwnGenerator)}, "two different episodes"),
    "bounds": ({"env": showing(np.full(2, 1.1), spaces.Box(0, 1, (2,)))}, "outside the bounds"),
    "extra axis": ({"env": showing(np.ones((1, 2)), spaces.Box(0, 1, (2,)))}, "axis of length 1"),
    "endless evaluation": (
        {"env": partial(Drift, 10**9), "eval_every": 64, "eval_max_steps": 7},
        "did not end in 7 steps",
    ),
}


@pytest.mark.parametrize("case", DOUBTED)
def test_what_is_doubtful_earns_one_warning(case, capsys):
    options, words = DOUBTED[case]
    assert short(**options)["status"] == "finished"
    (warning,) = warnings_of(capsys)
    assert words in warning


def test_a_run_that_keeps_a_normalising_wrapper_warns_when_it_is_evaluated(capsys):
    short(wrappers="gymnasium.wrappers:NormalizeObservation", adopt_normalizer=False)
    capsys.readouterr()
    evaluate_policy("run", 1)
    assert "no better than chance" in capsys.readouterr().err


def test_an_undeclared_mode_is_read_rightly_from_final_observations():
    short(env=partial(Ticks, finals=True))
    assert (summary("run")["episode_return"], summary("run")["episode_length"]) == (1, 3)


def test_an_evaluation_episode_is_cut_at_eval_max_steps():
    pays_one = altered(step=lambda r: (r[0], 1.0, False, False, {}))
    short(env=pays_one, eval_every=64, eval_max_steps=7)
    assert rows("run", "metrics")[0]["eval_return"] == 7


@pytest.mark.parametrize(
    "options",
    [
        {"env": Ageing},
        {"env": Ageing, "num_envs": 1, "batch_size": 16},
        {"env": Solo, "num_envs": 1, "batch_size": 16},
        {"env": partial(Recall, "method"), "shards": 2},
        {"env": vector_of(Ageing)},
    ],
    ids=["remembers", "remembers, alone", "one live instance", "masks", "vector"],
)
def test_the_check_changes_no_bit_of_a_sound_run_and_says_nothing(options, capsys):
    short("checked", **options)
    short("unchecked", check_env="never", **options)
    assert not warnings_of(capsys)
    assert_same_run("checked", "unchecked")


def test_one_object_for_one_slot_is_not_closed_before_it_is_trained_on():
    events = []
    env = altered(close=lambda self: events.append("close"), step=lambda r: events.append(1) or r)()
    short(env=lambda: env, num_envs=1, batch_size=16, total_steps=16, check_env="auto")
    assert events == [1] * 16 + ["close"]


def test_a_simulator_that_starts_only_once_is_trained_on_all_the_same(monkeypatch, capsys):
    monkeypatch.setattr(Solo, "close", lambda self: None)
    monkeypatch.setattr(Solo, "live", 0)
    assert short(env=Solo, num_envs=1, batch_size=16)["env_steps"] == 128
    assert "a second time" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_worker_processes_give_the_run_of_the_sync_form(shared_memory):
    make, options = partial(Recall, "info", 2), {"num_envs": 2, "check_env": "never"}
    short("sync", env=vector_of(make), **options)
    short(
        "async",
        env=lambda num_envs: AsyncVectorEnv([make] * num_envs, shared_memory=shared_memory),
        **options,
    )
    assert rows("sync", "epochs") == rows("async", "epochs")
    assert (summary("async")["episode_length"], summary("async")["iteration"]) == (3, 4)
