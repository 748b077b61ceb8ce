"""What a game depends on beside its seed is seeded, saved and restored."""

import functools
import itertools
import random
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo.utils import conversions, wrappers

from ppo_mpi import Trainer, UsageError
from tests.support.games import Meadow, Nim, Windy
from tests.support.runs import assert_same_run, rows, then_stop, tiny

# Rollouts end in mid-game, and several games pass before the stop.
SMALL = {"num_envs": 2, "rollout_steps": 9, "batch_size": 8, "epochs": 1, "total_steps": 90}
TICKS, DICE = itertools.count(), np.random.default_rng(0)


class Unseeded(Meadow):
    def reset(self, seed=None, options=None):
        return super().reset()


class Rolling(Meadow):
    def step(self, actions):
        self.bonus = DICE.random()
        return super().step(actions)


class Dealt(Nim):
    """The stones come from a deck that outlasts a game, and what an agent sees is blurred."""

    def __init__(self):
        self.deck = []

    def reset(self, seed=None, options=None):
        super().reset(seed)
        self.deck = self.deck or random.sample(range(5, 11), 6)
        self.stones = self.deck.pop()

    def observe(self, agent):
        return super().observe(agent) | {"stones": self.stones + np.random.randint(2)}


@dataclass
class Record:
    visits: dict = field(default_factory=dict)


class Remembering(Meadow):
    """An object inside it counts the visits to each moment, and the rewards fall with them."""

    def __init__(self):
        super().__init__()
        self.record, self.space = Record(), spaces.Discrete(100)

    def step(self, actions):
        visits = self.record.visits
        visits[self.time] = visits.get(self.time, 0) + 1
        self.bonus = 1 / visits[self.time] + self.space.sample()
        return super().step(actions)


class Sampling(Meadow):
    @functools.cache  # noqa: B019  as PettingZoo's tutorial has it
    def action_space(self, agent):
        return super().action_space(agent)

    def step(self, actions):
        return super().step(
            actions | {"hare": self.action_space("hare").sample()} if "hare" in actions else actions
        )


class Saving(Meadow):
    """Its count of episodes is where only its own state_dict can reach it."""

    def __init__(self):
        super().__init__()
        self.hidden = threading.local()
        self.hidden.episodes = 0

    def reset(self, seed=None, options=None):
        self.bonus = self.hidden.episodes = self.hidden.episodes + 1
        return super().reset(seed)

    def state_dict(self):
        return {"episodes": self.hidden.episodes}

    def load_state_dict(self, state):
        self.bonus = self.hidden.episodes = state["episodes"]


def converted():
    game = Windy()
    game.render_mode = None
    return wrappers.OrderEnforcingWrapper(conversions.parallel_to_aec_wrapper(game))


@pytest.mark.parametrize(
    "env", [Windy, Unseeded, Rolling, Dealt, Remembering, Sampling, Saving, converted]
)
def test_a_run_repeats_and_resumes_exactly(env, capsys):
    def grow(trainer, epoch, total_step):
        if epoch == 1:
            trainer.set_params(num_envs=3)

    options = SMALL | {"env": env, "eval_every": 45, "eval_episodes": 2, "total_steps": 126}
    tiny("whole", **options).fit(grow)
    np.random.seed(1)
    random.seed(1)
    tiny("parts", **options).fit(then_stop(grow, 3))
    Trainer(env, resume="parts").fit()
    assert_same_run("whole", "parts")
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert not capsys.readouterr().err


def test_a_reward_that_changes_at_a_later_episode_does_so_after_a_resume():
    class Curriculum(Meadow):
        episodes = 0

        def reset(self, seed=None, options=None):
            self.episodes += 1
            self.bonus = 1000 * (self.episodes >= 4)
            return super().reset(seed)

    options = SMALL | {"env": Curriculum, "total_steps": 72}
    tiny("run", **options).fit(lambda trainer, epoch, _: epoch == 2 and trainer.stop())
    tiny("run", resume="run", **options).fit()
    # Each game ends 5 episodes of 7 steps, of which the last 2 pay the bonus.
    assert rows("run", "metrics")[-1]["episode_return/fox_0"] == pytest.approx(2800, abs=7)


def test_games_that_share_state_are_refused_unless_they_are_meant_to():
    class Sharing(Meadow):
        moves = []  # noqa: RUF012

        def reset(self, seed=None, options=None):
            self.moves.clear()
            return super().reset(seed)

        def step(self, actions):
            self.moves.append(actions)
            self.bonus = len(self.moves)
            return super().step(actions)

    with pytest.raises(UsageError, match="instances share state"):
        tiny("run", env=Sharing, check_env="always", **SMALL).fit()
    assert tiny("run", env=Sharing, check_env="never", **SMALL).fit()["status"] == "finished"


def test_a_game_that_no_seed_decides_is_named_and_begins_anew_on_a_resume(capsys):
    class Clocked(Meadow):
        def reset(self, seed=None, options=None):
            self.simulator = iter([])
            return super().reset(next(TICKS))

    options = SMALL | {"env": Clocked, "check_env": "always"}
    tiny("run", **options).fit(lambda trainer, *_: trainer.stop())
    assert "One seed gave two different episodes" in capsys.readouterr().err
    assert tiny("run", resume="run", **options).fit()["status"] == "finished"
    assert "this resume is not exact" in capsys.readouterr().err
