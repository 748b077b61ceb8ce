import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from ppo_mpi import UsageError, evaluate, evaluate_policy, export, load_policy, plot
from tests.support.games import Meadow, Nim, Scripted, Secret
from tests.support.runs import rows, tiny


def test_self_play_learns_nim_and_beats_a_random_player_and_an_untrained_run(capsys):
    options = {
        "env": Nim,
        "lr": 0.02,
        "num_envs": 32,
        "batch_size": 128,
        "self_play": 0.5,
        "pool_every": 2,
    }
    tiny("run", total_steps=6144, ent_coef=0.05, eval_every=6144, eval_episodes=40, **options).fit()
    tiny("untrained", total_steps=32, **options | {"lr": 0}).fit()
    policy = load_policy("run")
    moves = [
        policy.predict({"stones": n, "action_mask": np.int8([1, 1, 1])}) + 1 for n in (3, 5, 6, 7)
    ]
    assert moves == [3, 1, 2, 3]
    last = rows("run", "metrics")[-1]
    assert last["episode_return"] == 0
    assert last["eval_return"] > 0.7

    for opponent in "random", "untrained":
        evaluate.main(["run", "--opponent", opponent, "--episodes", "40", "--json"])
        seats = json.loads(capsys.readouterr().out)["agents"]
        assert [own["wins"] + own["losses"] for own in seats.values()] == [20, 20]
        assert all(own["wins"] >= 14 for own in seats.values())
    assert evaluate_policy("untrained", 40, opponent="run")["mean_return"] < -0.4


class TiringNim(Nim):
    """Nearly zero-sum: the loser also pays for each stone that the winner took last."""

    def step(self, action):
        if action is not None and action + 1 == self.stones:
            super().step(action)
            loser = min(self.rewards, key=self.rewards.get)
            self.rewards[loser] -= 0.1 * action
            self._cumulative_rewards[loser] -= 0.1 * action
        else:
            super().step(action)


def policy_files(run):
    return [Path(run, f"{name}.safetensors").read_bytes() for name in ("best_policy", "policy")]


@pytest.mark.parametrize(
    "options",
    [{"self_play": 0.5}, {}, {"policies": "separate"}, {"env": TiringNim, "total_steps": 1024}],
    ids=str,
)
def test_in_a_contest_with_no_evaluation_the_best_policy_is_the_latest(options):
    tiny("run", **{"env": Nim} | options).fit()
    best, latest = policy_files("run")
    assert best == latest


def test_a_contest_is_evaluated_against_a_random_player_also_after_a_resume():
    options = {"env": Nim, "eval_every": 128, "eval_episodes": 9}
    tiny("whole", **options).fit()
    tiny("parts", **options).fit(lambda trainer, epoch, _: epoch == 4 and trainer.stop())
    tiny("parts", resume="parts", **options).fit()
    assert policy_files("whole") == policy_files("parts")
    # Nine wins and losses cannot cancel, as a policy's against itself would.
    scores = [row["eval_return"] for row in rows("whole", "metrics")]
    assert all(scores)


def test_agents_that_gain_together_keep_the_policy_from_before_their_return_fell():
    class Fading(Secret):
        loss = 0

        def step(self, actions):
            obs, rewards, *others = super().step(actions)
            return obs, {agent: reward - self.loss for agent, reward in rewards.items()}, *others

    tiny("run", env=Fading, total_steps=256).fit(lambda *_: setattr(Fading, "loss", 100))
    assert policy_files("run")[0] != policy_files("run")[1]


def test_evaluate_gives_each_agent_s_return_and_the_team_s(capsys):
    tiny("run", env=Scripted, total_steps=128).fit()
    found = evaluate_policy("run", 2)
    assert {name: own["mean_return"] for name, own in found["agents"].items()} == {
        "a": 12,
        "b": 102,
        "c": -6,
    }
    assert (found["returns"], found["team_return"], found["lengths"]) == ([36, 36], 108, [6, 6])
    evaluate.main(["run", "--episodes", "1"])
    assert "b: mean 102" in capsys.readouterr().out


def test_each_policy_of_a_run_with_a_central_critic_loads_exports_and_plots():
    trainer = tiny("run", env=Meadow, central_critic=True, normalize_obs=True, total_steps=256)
    trainer.fit()
    with pytest.raises(UsageError, match=r"several policies.*fox_0, fox_1, hare"):
        load_policy("run")
    assert load_policy("run", agent="fox_1").predict([1, 2, 0.5], action_mask=[0, 1, 0]) == 1
    assert (
        load_policy("run", agent="fox").module.policy_head.bias.tolist()
        == trainer.model["fox"].policy_head.bias.tolist()
    )

    export.main(["run", "--onnx", "hare.onnx", "--agent", "hare"])
    (action,) = onnxruntime.InferenceSession("hare.onnx").run(
        None, {"observation": np.float32([[2, 3]])}
    )
    np.testing.assert_allclose(
        action[0], load_policy("run", agent="hare").predict([2, 3]), atol=1e-6
    )

    assert evaluate_policy("run", 2, video="game.gif")["agents"].keys() == set(
        Meadow.possible_agents
    )
    assert Path("game.gif").stat().st_size
    plot.main(["run", "--out", "run.svg", "--columns", "episode_return/hare", "loss_value/fox"])
    assert "loss_value/fox" in Path("run.svg").read_text()

    warm = tiny(
        "warm",
        env=Meadow,
        central_critic=True,
        normalize_obs=True,
        warm_start="run",
        lr=0,
        total_steps=128,
    )
    warm.fit()
    assert (
        warm.model["hare"].policy_head.bias.tolist()
        == trainer.model["hare"].policy_head.bias.tolist()
    )


def test_a_single_agent_s_run_has_no_agent_to_name_and_no_seat_for_an_opponent():
    tiny("run", total_steps=128).fit()
    with pytest.raises(UsageError, match="no agent 'a'"):
        load_policy("run", agent="a")
    with pytest.raises(UsageError, match="no seat for an opponent"):
        evaluate_policy("run", opponent="random")
