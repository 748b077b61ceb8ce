"""Every pair of features either works, with equal bits, or is refused at start-up by name."""

from itertools import combinations, product

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import UsageError
from tests.support.games import Meadow, Nim
from tests.support.runs import assert_same_run, rows, tiny, wait_for_all


class Pixels(gym.ObservationWrapper):
    """CartPole's four numbers as stripes."""

    observation_space = gym.spaces.Box(0, 255, (8, 8, 1), np.uint8)

    def observation(self, observation):
        return np.resize((observation * 50 + 128).clip(0, 255), (8, 8, 1)).astype(np.uint8)


def network(observation_space, *layers):
    """A linear layer of 8 units over the whole observation, then `layers`."""
    import torch
    from torch import nn

    class Joined(nn.Module):
        def forward(self, obs):
            leaves = obs.values() if isinstance(obs, dict) else [obs]
            return torch.cat([leaf.flatten(1) for leaf in leaves], 1)

    return nn.Sequential(Joined(), nn.Linear(gym.spaces.flatdim(observation_space), 8), *layers)


def own_network(observation_space, action_space):
    from torch import nn

    return network(observation_space, nn.Dropout(), nn.Softsign())


def traceable_network(observation_space, action_space):
    from torch import nn

    return network(observation_space, nn.LayerNorm(8), nn.GELU())


def small_values(batch, outputs):
    return {"small": 0.1 * outputs["value"].square() - 0.1 * outputs["logp"]}


def unclipped(batch, outputs):
    return -(outputs["logp"] - batch["logp"]).exp() * batch["advantage"]


def bonus(rollout):
    return {"bonus": -0.1 * rollout["logp"]}


def one_step(rollout):
    target = rollout["reward"] + rollout.gamma * rollout["next_value"]
    return target - rollout["value"], target


# The first value on each axis is the plain one.
AXES = {
    "task": {
        "compiled": {},
        "cnn": {"wrappers": [Pixels]},
        "beta": {"env": "Pendulum-v1", "vector": "sync", "distribution": "beta", "env_restarts": 1},
        "team": {"env": Meadow, "central_critic": True},
        "self-play": {"env": Nim, "self_play": 0.6, "pool_size": 2, "pool_every": 1},
    },
    "algorithm": {
        "ppo": {},
        "ppo-ewma": {"algo": "ppo-ewma"},
        "ppg": {"algo": "ppg", "phase_iterations": 2, "aux_epochs": 1},
        "ppg-ewma": {"algo": "ppg-ewma", "phase_iterations": 2, "aux_epochs": 1},
    },
    "reuse": {"none": {}, "replay": {"replay_iterations": 2}, "stale": {"staleness": 2}},
    "model": {
        "mlp": {},
        "lstm": {"recurrent": "lstm", "memory_size": 8, "chunk_steps": 2},
        "own": {"model": own_network},
        "traced": {"model": traceable_network, "extra_loss": small_values},
    },
    "seams": {
        "none": {},
        "returns": {
            "extra_reward": bonus,
            "advantages": one_step,
            "schedule": {"gamma": "0:0.9,120:0.99"},
        },
        "update": {"policy_loss": unclipped, "optimizer": "torch.optim:RMSprop"},
    },
    "backend": {"auto": {}, "fused": {"backend": "fused"}, "torch": {"backend": "torch"}},
    "resize": {
        "none": {},
        "batch": {"batch_schedule": "0:12,30:24"},
        "invariant": {"batch_schedule": "0:12,24:24", "batch_scaling": "invariant"},
        "adaptive": {"batch_schedule": "0:12,30:24", "lr_schedule": "adaptive", "epochs": 2},
        "batch-auto": {"batch_auto": True, "batch_min": 6, "epochs": 2},
    },
}
REFUSED = {
    ("ppg", "replay"): ("algo=ppg", "replay_iterations"),
    ("ppg-ewma", "replay"): ("algo=ppg-ewma", "replay_iterations"),
    ("replay", "lstm"): ("replay_iterations", "recurrent"),
    ("cnn", "fused"): ("image", "backend=fused"),
    ("own", "fused"): ("model", "backend=fused"),
    ("team", "batch-auto"): ("batch_auto", "polic"),
}
SMALL = {"num_envs": 6, "shards": 3, "rollout_steps": 4, "batch_size": 12, "epochs": 1}
SMALL |= {"total_steps": 120, "normalize_obs": True, "normalize_reward": True}
SMALL |= {"tensorboard": False}
PAIRS = {
    (first, second): SMALL | AXES[one][first] | AXES[other][second]
    for one, other in combinations(AXES, 2)
    for first, second in product(list(AXES[one])[1:], list(AXES[other])[1:])
}
SINGLES = {(name,): SMALL | axis[name] for axis in AXES.values() for name in list(axis)[1:]}

SINGLES["lstm", "torch"] = PAIRS["lstm", "torch"]
SINGLES["gru", "traced", "ppg-ewma", "batch"] = (
    PAIRS["ppg-ewma", "traced"]
    | AXES["model"]["lstm"]
    | AXES["resize"]["batch"]
    | {"recurrent": "gru"}
)


def stop_after_one_iteration(trainer, epoch, total_step):
    trainer.stop()


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_pair_trains_and_resumes_exactly_or_is_refused_by_name(pair, tmp_path):
    options = PAIRS[pair]
    if pair in REFUSED:
        with pytest.raises(UsageError) as refusal:
            tiny("run", **options).fit()
        assert all(name in str(refusal.value) for name in REFUSED[pair])
        assert not (tmp_path / "run").exists()
        return
    assert tiny("whole", **options).fit()["status"] == "finished"
    assert tiny("parts", **options).fit(stop_after_one_iteration)["status"] == "stopped"
    tiny("parts", resume="parts", **options).fit()
    assert_same_run("whole", "parts")
    if "batch_schedule" in options and {"team", "self-play"} & set(pair):
        # A game's rollouts have remainders, which join a minibatch.
        assert [row["values"] for row in rows("whole", "changes")] == [{"batch_size": 24}]
    elif "batch_schedule" in options:
        assert {12, 24} <= {row["batch_size"] for row in rows("whole", "epochs")}


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize("feature", SINGLES, ids="+".join)
def test_a_feature_begun_on_three_ranks_ends_on_one_with_the_same_bits(feature, comm, shared_path):
    from mpi4py import MPI

    options, parts = SINGLES[feature], shared_path / "parts"
    three = comm.Split(comm.rank < 3)
    if comm.rank < 3:
        tiny(parts, comm=three, **options).fit(stop_after_one_iteration)
    if comm.rank == 0:
        tiny(parts, comm=MPI.COMM_SELF, resume=parts, **options).fit()
    if comm.rank == 1:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF, **options).fit()
    three.Free()
    assert wait_for_all(comm)
    assert_same_run(shared_path / "whole", parts)
