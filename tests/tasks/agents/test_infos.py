"""Each move's info, as hooks get it."""

import numpy as np
import pytest

from ppo_mpi import Trainer
from tests.support.games import Meadow, Scripted
from tests.support.runs import tiny

SEEN = []
ONE = {"num_envs": 1, "batch_size": 1, "epochs": 1, "extra_reward": f"{__name__}:keep"}


class Telling(Scripted):
    """It overwrites every agent's info in place, after each move. Only move 3 has a `pair`."""

    def step(self, action):
        super().step(action)
        for info in self.infos.values():
            info.clear()
            info |= {"after": self.move} | ({"pair": [1, 2]} if self.move == 4 else {})


class Costly(Meadow):
    def step(self, actions):
        *others, infos = super().step(actions)
        for agent, info in infos.items():
            info["after"] = 10 * self.time + self.possible_agents.index(agent)
        return *others, infos


def keep(rollout):
    real = rollout["valid"]
    assert not any(values[~real].any() for values in rollout["info"].values())
    for row, obs in enumerate(rollout["obs"][real].tolist()):
        SEEN.append((obs, {key: own[real][row].tolist() for key, own in rollout["info"].items()}))
    return {}


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


@pytest.mark.parametrize("rollout_steps", [6, 1])
def test_a_turn_s_info_is_the_mover_s_right_after_it_even_if_carried_and_resumed(rollout_steps):
    options = {"env": Telling, "rollout_steps": rollout_steps, "info_keys": ["after", "pair"]}
    tiny("run", total_steps=6, **ONE | options).fit(lambda trainer, *_: trainer.stop())
    Trainer(resume="run").fit()
    by_move = {obs[0]: info for obs, info in SEEN}
    assert {move: info["after"] for move, info in by_move.items()} == {n: n + 1 for n in range(6)}
    assert {move: i["pair"] for move, i in by_move.items() if np.any(i["pair"])} == {3: [1, 2]}


def test_in_a_parallel_game_each_agent_gets_its_own_info_of_that_step():
    tiny("run", env=Costly, info_keys=["after"], total_steps=32, **ONE).fit()
    assert {obs[0] for obs, _ in SEEN} == {0, 1, 2}
    assert all(info["after"] == 10 * (obs[1] + 1) + obs[0] for obs, info in SEEN)


def test_moves_that_were_carried_from_before_a_key_was_named_get_zeros():
    tiny("run", env=Telling, rollout_steps=3, total_steps=3, **ONE).fit()
    SEEN.clear()
    Trainer(resume="run", total_steps=6, info_keys=["after"]).fit()
    # Move 0 was complete when the first rollout ended, since its agent was up again.
    assert {obs[0]: info["after"] for obs, info in SEEN} == {1: 0, 2: 0, 3: 4, 4: 5, 5: 6}
