"""What holds for every way of changing the algorithm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.errors import TrainingError
from tests.support import seams
from tests.support.runs import assert_same_run, rows, summary, then_stop, tiny, wait_for_all


def weights(out, **options):
    tiny(out, **options).fit()
    tensors = load_file(f"{out}/policy.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def adamw(named_parameters):
    return torch.optim.AdamW(named_parameters, eps=1e-5, weight_decay=0.5)


# Options, and others that must then give the same result.
RESTATED = {
    "extra_reward": ({"extra_reward": lambda rollout: {"zero": 0 * rollout["reward"]}}, {}),
    "extra_reward as a wrapper": (
        {"extra_reward": lambda rollout: {"again": rollout["reward"]}},
        {"wrappers": [lambda env: gym.wrappers.TransformReward(env, lambda reward: 2 * reward)]},
    ),
    "advantages": ({"advantages": seams.looped_gae}, {}),
    "policy_loss": ({"policy_loss": seams.clipped}, {}),
    "optimizer": ({"optimizer": seams.adam}, {}),
    "weight_decay": ({"weight_decay": 0.5}, {"optimizer": adamw}),
    "schedule": (
        {"schedule": {"clip": "0:0.05,999:0.05", "gamma": "5:0.8"}},
        {"clip": 0.05, "gamma": 0.8},
    ),
}
BASES = {
    "plain": {"env_kwargs": {"max_episode_steps": 14}, "normalize_reward": True},
    "padded memory": {
        "recurrent": "gru",
        "chunk_steps": 4,
        "rollout_steps": 10,
        "total_steps": 160,
    },
}


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("seam", RESTATED)
def test_a_seam_that_restates_the_default_gives_its_result(seam, base):
    options = BASES[base] | {"lr": 0.01, "lr_schedule": "linear", "vector": "sync"}
    changed, plain = (weights(f"run{i}", **options | RESTATED[seam][i]) for i in (0, 1))
    np.testing.assert_allclose(changed, plain, atol=2e-4)
    assert np.abs(changed - weights("still", **options | {"lr": 0})).max() > 0.02


def fresh(seam, seed=0):
    """Each job makes its hooks anew."""
    novelty = seams.Novelty(seed)
    return {
        "extra_reward": {"extra_reward": lambda r: {"luck": np.random.random(r["reward"].shape)}},
        "advantages": {"advantages": seams.looped_gae},
        "critic_keys": {"critic_keys": ["prize"]},
        "weight_decay": {"weight_decay": 0.1},
        "schedule": {
            "schedule": {"clip": "0:0.2,100:0", "gamma": "0:0.5,120:1", "epochs": "0:1,99:2"}
        },
        "policy_loss": {"policy_loss": seams.clipped},
        "tanh": {"distribution": "tanh", "ent_coef": 0.1},
        "beta": {"distribution": "beta", "ent_coef": 0.1},
        "own distribution": {"distribution": seams.Normal},
        "optimizer": {"optimizer": seams.two_optimizers},
        "hook with weights": {"extra_reward": novelty, "extra_loss": novelty.loss},
        "frozen hook": {"extra_reward": novelty},
    }[seam]


FUSED = ["extra_reward", "advantages", "critic_keys", "weight_decay", "schedule", "frozen hook"]
SEAMS = [
    *FUSED,
    "policy_loss",
    "tanh",
    "beta",
    "own distribution",
    "optimizer",
    "hook with weights",
]
SMALL = {"env": seams.Wager, "env_kwargs": {"continuous": True, "masks": True}, "shards": 3}
SMALL |= {"num_envs": 5, "rollout_steps": 6, "batch_size": 10, "epochs": 1, "total_steps": 120}
SMALL |= {"normalize_obs": True, "normalize_reward": True}


def resize(trainer, epoch, total_step):
    if epoch == 1:
        trainer.set_params(batch_size=15)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("seam", SEAMS)
def test_a_seam_keeps_its_bits_from_three_ranks_over_a_resize_to_one(seam, comm, shared_path):
    from mpi4py import MPI

    parts = shared_path / "parts"
    # A hook's weights are rank 0's, whatever the other ranks drew.
    tiny(parts, comm=comm, **SMALL | fresh(seam, comm.rank)).fit(then_stop(resize, 2))
    if comm.rank == 0:
        assert summary(parts)["status"] == "stopped"
        tiny(parts, comm=MPI.COMM_SELF, resume=parts, **SMALL | fresh(seam, 99)).fit()
    if comm.rank == 1:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF, **SMALL | fresh(seam)).fit(resize)
    assert wait_for_all(comm)
    assert_same_run(shared_path / "whole", parts)
    assert [row["batch_size"] for row in rows(parts, "epochs")][:2] == [10, 15]
    assert seam not in FUSED or summary(parts)["backend"] == "fused"


@pytest.mark.parametrize(
    "more",
    [
        {"recurrent": "lstm", "memory_size": 4, "chunk_steps": 5, "distribution": "beta"},
        {"algo": "ppg-ewma", "phase_iterations": 2, "aux_epochs": 1, "distribution": seams.Normal},
        {"replay_iterations": 2, "prioritized": True, "distribution": "tanh"},
    ],
    ids=["memory", "ppg", "replay"],
)
def test_all_seams_together_resume_exactly_with_masks_and_images(more):
    def options(seed=0):
        every = [
            "advantages",
            "critic_keys",
            "schedule",
            "policy_loss",
            "optimizer",
            "hook with weights",
        ]
        merged = {name: value for seam in every for name, value in fresh(seam, seed).items()}
        return SMALL | merged | more | {"env_kwargs": SMALL["env_kwargs"] | {"image": True}}

    tiny("whole", **options()).fit(resize)
    tiny("parts", **options()).fit(then_stop(resize, 2))
    tiny("parts", resume="parts", **options(seed=5)).fit()
    assert_same_run("whole", "parts")


def test_a_hook_s_own_weights_train_through_extra_loss_and_its_frozen_ones_do_not():
    options = SMALL | fresh("hook with weights") | {"lr": 0.03, "total_steps": 600}
    tiny("run", **options).fit()
    novelty = [row["novelty"] for row in rows("run", "metrics")]
    assert novelty[-1] < novelty[0] / 20
    assert torch.equal(options["extra_reward"].target.weight, seams.Novelty().target.weight)


def test_a_resume_without_the_hook_s_module_is_refused():
    tiny("run", **SMALL | fresh("frozen hook")).fit(then_stop(resize, 2))
    other = seams.Novelty()
    other.target = torch.nn.Linear(2, 5)
    with pytest.raises(UsageError, match="saved state of extra_reward does not fit"):
        tiny("run", resume="run", **SMALL | {"extra_reward": other}).fit()


class Projected(torch.nn.Module):
    """Its buffer comes from NumPy's global generator, and its frozen layer from no seed at all."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.register_buffer("shift", torch.tensor(np.random.random(4), dtype=torch.float32))
        self.frozen, self.trained = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.frozen.requires_grad_(False).weight.copy_(
            torch.tensor(np.random.default_rng().random((4, 4)))
        )

    def forward(self, obs):
        return self.trained(self.frozen(obs + self.shift))


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_model_s_buffers_and_frozen_layers_are_shared_and_resumed(comm, shared_path):
    first = tiny(shared_path / "run", comm=comm, model=Projected, total_steps=128)
    first.fit()
    second = Trainer(resume=shared_path / "run", comm=comm, model=Projected, total_steps=256)
    second.fit()
    for name in "trunk.encoder.network.shift", "trunk.encoder.network.frozen.weight":
        values = [trainer.model.state_dict()[name].tolist() for trainer in (first, second)]
        assert comm.allgather(values) == [[values[0]] * 2] * comm.size


def test_the_replica_check_covers_buffers(monkeypatch):
    from ppo_mpi.parallel.world import World
    from ppo_mpi.run.saving import Saver

    def check_beside_an_earlier_self(saver):
        digests = []
        with monkeypatch.context() as patch:
            patch.setattr(World, "allgather", lambda _, own: digests.append(own) or digests)
            check(saver)
            trainer.model.trunk.encoder.network.shift += 1
            check(saver)

    check, trainer = Saver.check_replicas, tiny("run", model=Projected, total_steps=128)
    monkeypatch.setattr(Saver, "check_replicas", check_beside_an_earlier_self)
    with pytest.raises(TrainingError, match="weights or buffers"):
        trainer.fit()


def test_save_policy_writes_the_present_weights_for_load_policy_and_warm_start(tmp_path):
    def save(trainer, epoch, total_step):
        if total_step == 11:
            trainer.save_policy(tmp_path / "new" / "early.safetensors")
            saved.append(trainer.model.policy_head.weight.detach().clone())

    saved, trainer = [], tiny("run", normalize_obs=True)
    trainer.fit(save)
    assert torch.equal(load_policy("new/early.safetensors").module.policy_head.weight, saved[0])
    assert not torch.equal(trainer.model.policy_head.weight, saved[0])

    trainer.model.policy_head.bias.data += 3
    trainer.save_policy("edited.safetensors")
    warm = tiny("warm", warm_start="edited.safetensors", normalize_obs=True, lr=0)
    warm.fit()
    assert torch.equal(warm.model.policy_head.bias, trainer.model.policy_head.bias)
    with pytest.raises(UsageError, match="Cannot write new: Is a directory"):
        trainer.save_policy("new")
