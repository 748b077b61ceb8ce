"""`eval_env` and `eval_env_kwargs`, for games."""

from pathlib import Path

import pytest

from ppo_mpi import UsageError, evaluate_policy
from tests.support.games import Nim, Scripted, Secret, SecretWithState
from tests.support.runs import rows, tiny
from tests.tasks.agents.test_opponent import Bids, LowBids

BRIEF = {"total_steps": 128, "eval_every": 128, "eval_episodes": 2}


class Generous(Scripted):
    def step(self, action):
        super().step(action)
        self.rewards = {agent: 2 * reward for agent, reward in self.rewards.items()}
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)


def test_evaluations_play_the_other_game():
    tiny("run", env=Scripted, eval_env=Generous, **BRIEF).fit()
    (row,) = rows("run", "metrics")
    assert (row["episode_return"], row["eval_return"]) == (36, 72)
    assert evaluate_policy("run", 1)["mean_return"] == 72


def test_a_stored_opponent_plays_the_other_game_too():
    tiny("rival", env=LowBids, total_steps=128).fit()
    tiny("run", env=LowBids, opponent="rival", eval_env_kwargs={"factor": -1}, **BRIEF).fit()
    (row,) = rows("run", "metrics")
    assert row["episode_return/right"] == 2
    assert (row["eval_win_rate/left"], row["eval_win_rate/right"]) == (1, 0)
    assert evaluate_policy("run", 2)["agents"]["right"]["mean_return"] == -2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": Scripted, "eval_env": Nim}, "observation space"),
        ({"env": Bids, "eval_env": LowBids}, "action masks"),
        ({"env": Secret, "eval_env": SecretWithState, "central_critic": True}, "central state"),
        ({"env": Bids, "eval_env": "CartPole-v1"}, "PettingZoo"),
    ],
)
def test_a_game_that_the_policies_cannot_play_is_refused_at_the_start(options, words):
    with pytest.raises(UsageError, match=f"^eval_env.*{words}"):
        tiny("run", **BRIEF | options).fit()
    assert not Path("run").exists()
