from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError, evaluate_policy
from ppo_mpi.errors import WriteError
from ppo_mpi.run.checkpoints import read_latest
from ppo_mpi.tasks.agents.task import AgentsTask
from ppo_mpi.tools.curves import read_run
from tests.support.games import Meadow, Nim, Scripted, Secret
from tests.support.runs import rows, tiny


@pytest.mark.parametrize("more", [{"self_play": 0.5}, {"policies": "separate"}], ids=str)
def test_a_factory_that_hands_out_one_module_is_refused(more):
    from torch import nn

    module = nn.Linear(1, 8)
    with pytest.raises(UsageError, match="same trained weights twice"):
        tiny("run", env=Scripted, model=lambda o, a: module, networks="shared", **more).fit()


def test_a_model_too_large_to_train_is_refused_once_it_is_built(monkeypatch):
    from torch import nn

    def wide(observation_space, action_space):
        return nn.Sequential(nn.Linear(1, 1024), nn.Linear(1024, 1024))

    monkeypatch.setattr("ppo_mpi.tasks.actor_critics.available_bytes", lambda processes: 2**24)
    with pytest.raises(UsageError, match=r"Training a network with .* needs"):
        tiny("run", env=Scripted, model=wide, backend="torch").fit()


def test_a_shard_in_which_a_policy_never_moved_does_not_end_ppg():
    options = {"policies": "separate", "self_play": 1.0, "recurrent": "gru", "chunk_steps": 2}
    options |= {"num_envs": 4, "shards": 4, "rollout_steps": 4, "batch_size": 8, "total_steps": 64}
    options |= {"algo": "ppg", "phase_iterations": 1, "aux_epochs": 1, "backend": "torch"}
    assert tiny("run", env=Nim, **options).fit()["status"] == "finished"
    assert "loss_clone/player_0" in read_run(Path("run")).curves


def test_a_resume_writes_the_best_policy_that_a_failed_write_lost(monkeypatch):
    def no_room(task, policy, file):
        raise OSError("no room")

    tiny("whole", env=Meadow, eval_every=128, eval_episodes=2).fit()
    with monkeypatch.context() as patch, pytest.raises(WriteError):  # noqa: PT012
        patch.setattr(AgentsTask, "write_policy", no_room)
        tiny("run", env=Meadow, eval_every=128, eval_episodes=2).fit()
    tiny("run", resume="run").fit()
    whole, run = (Path(name, "best_policy.safetensors") for name in ("whole", "run"))
    assert whole.read_bytes() == run.read_bytes()


def test_a_warm_start_says_when_it_drops_a_policy_and_names_a_flag_that_helps(capsys):
    tiny("apart", env=Nim, policies="separate", total_steps=128).fit()
    tiny("shared", env=Nim, warm_start="apart", total_steps=128).fit()
    assert "starts from player_0's" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Match it with `central_critic`"):
        tiny("central", env=Nim, warm_start="shared", central_critic=True).fit()
    with pytest.raises(UsageError, match="none played 'fox_0'"):
        tiny("other", env=Meadow, warm_start="apart").fit()


def test_evaluation_follows_a_call_that_changes_the_game():
    trainer = tiny("run", env=Meadow, eval_every=128, eval_episodes=2, total_steps=256)
    trainer.fit(lambda *_: trainer.call_envs("set_bonus", 100))
    before, after = (row["eval_return"] for row in rows("run", "metrics"))
    # The foxes live for 7 and 6 steps, and the hare for 1 to 7.
    assert before < 10 < 450 < after
    assert evaluate_policy("run", 2, best=True)["mean_return"] > 450


def test_rewards_that_are_too_large_to_learn_from_earn_a_warning(capsys):
    trainer = tiny("run", env=Meadow, total_steps=256)
    trainer.fit(lambda *_: trainer.call_envs("set_bonus", 1e6))
    assert "Rewards of 100,000 or more" in capsys.readouterr().err


def test_an_evaluation_in_other_spaces_is_refused():
    class Wide(Meadow):
        def action_space(self, agent):
            return spaces.Box(-100, 100, (2,)) if agent == "hare" else spaces.Discrete(3)

    tiny("run", env=Meadow, total_steps=128).fit()
    with pytest.raises(UsageError, match=r"but the agent 'hare' has Box\(-100"):
        evaluate_policy("run", env=Wide)


def test_without_snapshots_the_iteration_before_max_grad_steps_is_saved():
    # Two policies take 2 epochs of 4 steps each, so step 60 falls into iteration 4.
    tiny("run", env=Secret, snapshots=False, max_grad_steps=60).fit()
    assert read_latest(Path("run"))[1]["run"]["iteration"] == 3


def test_a_policy_whose_step_size_cannot_be_steered_is_named(capsys):
    options = {"epochs": 1, "batch_size": 16, "rollout_steps": 2, "total_steps": 160}
    tiny("run", env=Secret, lr_schedule="adaptive", **options).fit()
    assert capsys.readouterr().err.count("stands still") == 2
    assert {row["lr"] for row in rows("run", "metrics")} == {3e-4}


class Lookout(Secret):
    """The knower sees the prize in every pixel of a small image."""

    def observation_space(self, agent):
        return spaces.Box(-5, 5, (1,) if agent == "blind" else (8, 8, 2))

    def reset(self, seed=None, options=None):
        obs, infos = super().reset(seed)
        return obs | {"knower": np.full((8, 8, 2), self.prize, np.float32)}, infos


@pytest.mark.parametrize("given", [{}, {"encoder": "small"}], ids=str)
def test_an_agent_with_only_vectors_keeps_its_own_critic_beside_one_with_an_image(given):
    assert (
        Trainer(Lookout, out="run", total_steps=64, quiet=True, **given).fit()["backend"] == "fused"
    )
    tensors = load_file("run/policy.safetensors")
    first = {name: own.shape for name, own in tensors.items() if name.endswith(".0.weight")}
    assert first == {
        "blind/trunk.encoder.vector.0.weight": (64, 1),
        "blind/value_trunk.encoder.vector.0.weight": (64, 1),
        "knower/trunk.encoder.convolutions.0.weight": (16, 3 * 3 * 2),
        "knower/trunk.encoder.vector.0.weight": (64, 6 * 6 * 16),
    }
