import numpy as np
import pytest

from ppo_mpi import UsageError, train
from tests.support.games import Meadow, Nim, Scripted
from tests.support.runs import rows, tiny, tiny_flags


def meadow_where(change):
    """`change(env, result)` spoils the third step."""

    class Broken(Meadow):
        def step(self, actions):
            result = super().step(actions)
            return (self.time == 3 and change(self, result)) or result

    return Broken


class Undying(Scripted):
    def _was_dead_step(self, action):
        pass


class NoLegalMove(Nim):
    def observe(self, agent):
        return super().observe("player_0")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (meadow_where(lambda env, r: r[:4]), r"step returned \(dict, dict, dict, dict\)"),
        (
            meadow_where(lambda env, r: r[0].__delitem__("fox_1")),
            "'fox_1' has no entry in the observations",
        ),
        (
            meadow_where(lambda env, r: r[1].__delitem__("fox_0")),
            "'fox_0' has no entry in the rewards",
        ),
        (meadow_where(lambda env, r: r[1].update(fox_0=np.nan)), "'fox_0' got the reward nan"),
        (
            meadow_where(lambda env, r: r[0].update(fox_1=np.zeros(2))),
            r"'fox_1'.* has shape \(2,\)",
        ),
        (meadow_where(lambda env, r: r[0]["fox_1"].fill(np.inf)), r"'fox_1' was given inf"),
        (
            meadow_where(lambda env, r: r[4]["fox_1"].update(action_mask=[1])),
            "'fox_1' has a mask of 1",
        ),
        (
            meadow_where(lambda env, r: env.agents.remove("fox_0")),
            "'fox_0' left `agents`, but was neither",
        ),
        (
            meadow_where(lambda env, r: env.agents.append("wolf")),
            "'wolf' is not in possible_agents",
        ),
        (Undying, r"'c' has finished, but step\(None\) did not remove it"),
        (NoLegalMove, "'player_1' was given an action mask with no legal action"),
        (lambda one=Meadow(): one, "same object twice"),  # noqa: B008
    ],
)
def test_a_breach_of_the_api_is_named_with_its_agent(env, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", env=env).fit()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"policies": {"*": "all"}}, "'fox_0' and 'hare' have different spaces"),
        ({"policies": {"fox*": "fox"}}, "fits the agent 'hare'"),
        (
            {"policies": {"fox*": "fox", "hare": "hare", "wolf*": "wolf"}},
            r"'wolf\*' of policies gets none",
        ),
        ({"policies": "shared"}, "auto, separate"),
        ({"frame_stack": 2}, "frame_stack is not for a PettingZoo"),
        ({"central_critic": True, "networks": "shared"}, "central_critic.*networks=shared"),
        ({"batch_size": 385}, r"larger than the rollout .* × 3 agents"),
        ({"env": Nim, "batch_size": 129}, "larger than the rollout"),
        ({"env": "tests.support.core_envs:Counting", "batch_size": 129}, "larger than the rollout"),
        ({"env": "CartPole-v1", "self_play": 0.5}, "self_play.*PettingZoo"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words, tmp_path):
    with pytest.raises(UsageError, match=words):
        tiny("run", **{"env": Meadow} | options).fit()
    assert not (tmp_path / "run").exists()


def test_a_table_from_the_command_line_groups_the_agents():
    flags = tiny_flags(env="tests.support.games:Meadow", out="run")
    assert train.main([*flags, "--policies", "fox_1=young", "fox*=old", "*=prey"]) == 0
    names = {name.partition("/")[2] for name in rows("run", "epochs")[0]}
    assert names == {"", "young", "old", "prey"}
