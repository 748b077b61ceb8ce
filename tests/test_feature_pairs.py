"""Every pair of features either works, with equal bits, or is refused at start-up by name.

A run takes one feature from each axis, so a few dozen runs hold all pairs. To find the pair that
breaks a run, put its features back to the plain ones, one at a time.
"""

from itertools import combinations, product

import gymnasium as gym
import numpy as np
import pytest

from ppo_mpi import UsageError
from tests.support.covering import covering_rows
from tests.support.games import Meadow, Nim
from tests.support.runs import assert_same_run, rows, summary, tiny, wait_for_all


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


def two_returns(rollout):
    rewards = np.stack([rollout["reward"], rollout["logp"]], axis=-1)
    gains, targets = rollout.gae(rewards, rollout["values"], rollout["next_values"], (0.9, 0.5))
    return gains.sum(-1), targets, {"weight": np.exp(rollout["logp"])}


def weighted_errors(batch, outputs):
    return batch["weight"] * (outputs["values"] - batch["target"]).abs().sum(-1)


# The first value on each axis is the plain one.
AXES = {
    "task": {
        "compiled": {},
        "cnn": {"wrappers": [Pixels]},
        "beta": {"env": "Pendulum-v1", "vector": "sync", "distribution": "beta", "env_restarts": 1},
        "team": {"env": Meadow, "central_critic": True},
        "self-play": {"env": Nim, "self_play": 0.6, "pool_size": 2, "pool_every": 1},
        "opponent": {"env": Nim, "opponent": "random"},
    },
    "algorithm": {
        "ppo": {},
        "ppo-ewma": {"algo": "ppo-ewma"},
        "ppg": {"algo": "ppg", "phase_iterations": 2, "aux_epochs": 1},
        "ppg-ewma": {"algo": "ppg-ewma", "phase_iterations": 2, "aux_epochs": 1},
    },
    "reuse": {"fresh": {}, "replay": {"replay_iterations": 2}, "stale": {"staleness": 2}},
    "model": {
        "mlp": {},
        "lstm": {"recurrent": "lstm", "memory_size": 8, "chunk_steps": 2},
        "own": {"model": own_network},
        "traced": {"model": traceable_network, "extra_loss": small_values},
    },
    "seams": {
        "unhooked": {},
        "returns": {
            "extra_reward": bonus,
            "advantages": one_step,
            "schedule": {"gamma": "0:0.9,120:0.99"},
        },
        "update": {"policy_loss": unclipped, "optimizer": "torch.optim:RMSprop"},
        "critics": {"value_outputs": 2, "advantages": two_returns, "value_loss": weighted_errors},
        "recipe": {"optimizer": "soap", "unit_free": True, "novelty": 0.1},
    },
    "backend": {"auto": {}, "fused": {"backend": "fused"}, "torch": {"backend": "torch"}},
    "resize": {
        "fixed": {},
        "batch": {"batch_schedule": "0:12,30:24"},
        "invariant": {"batch_schedule": "0:12,24:24", "batch_scaling": "invariant"},
        "adaptive": {"batch_schedule": "0:12,30:24", "lr_schedule": "adaptive", "epochs": 2},
        "batch-auto": {"batch_auto": True, "batch_min": 6, "epochs": 2},
    },
}
REFUSED = {
    ("ppg", "replay"): ("algo=ppg", "replay_iterations"),
    ("ppg-ewma", "replay"): ("algo=ppg-ewma", "replay_iterations"),
    ("ppg", "critics"): ("algo=ppg", "value_"),
    ("ppg-ewma", "critics"): ("algo=ppg-ewma", "value_"),
    ("replay", "lstm"): ("replay_iterations", "recurrent"),
    ("cnn", "fused"): ("image", "backend=fused"),
    ("own", "fused"): ("model", "backend=fused"),
    ("team", "batch-auto"): ("batch_auto", "polic"),
}
SMALL = {"num_envs": 6, "shards": 3, "rollout_steps": 4, "batch_size": 12, "epochs": 1}
SMALL |= {"total_steps": 120, "normalize_obs": True, "normalize_reward": True}
SMALL |= {"tensorboard": False, "allow_unused": ("hidden", "normalize_obs", "novelty")}
FEATURES = {name: options for axis in AXES.values() for name, options in axis.items()}
PLAIN = {next(iter(axis)) for axis in AXES.values()}
NEED_TORCH = {"torch"} | {name for name, other in REFUSED if other == "fused"}
# The columns of metrics.jsonl that show a feature at work.
COLUMNS = {
    "self-play": {"return_against_pool"},
    "ppg": {"loss_clone"},
    "ppg-ewma": {"loss_clone"},
    "replay": {"num_env_steps_reused"},
    "traced": {"small"},
    "critics": {"mean_weight"},
    "returns": {"bonus", "gamma"},
}

PAIRS = [
    pair
    for one, other in combinations(AXES.values(), 2)
    for pair in product(one, other)
    if pair not in REFUSED
]
# Most runs take the kernels, so a pair that can must not be tried with torch alone.
FUSED_PAIRS = [{*pair, "fused"} for pair in PAIRS if (PLAIN | NEED_TORCH).isdisjoint(pair)]
ROWS = covering_rows(AXES.values(), FUSED_PAIRS + PAIRS, REFUSED)

# Several ranks take each feature, with the kernels if it can, and memory with torch too.
ON_RANKS = [pair for pair in PAIRS if "fused" in pair] + [(name,) for name in FEATURES]
RANK_ROWS = covering_rows(AXES.values(), [*ON_RANKS, ("lstm", "torch")], REFUSED)


def options_of(names):
    return SMALL | {key: value for name in names for key, value in FEATURES[name].items()}


def stop_after_one_iteration(trainer, epoch, total_step):
    trainer.stop()


def assert_features_were_at_work(run, names):
    assert summary(run)["backend"] == ("fused" if NEED_TORCH.isdisjoint(names) else "torch")
    assert (summary(run)["vector"] == "compiled") == ("compiled" in names)
    columns = {column for row in rows(run, "metrics") + rows(run, "epochs") for column in row}
    assert all(COLUMNS.get(name, set()) <= columns for name in names)
    if "batch_schedule" in options_of(names):
        assert [row["values"] for row in rows(run, "changes")] == [{"batch_size": 24}]
        # A game's rollouts have remainders, which join a minibatch.
        if {"team", "self-play", "opponent"}.isdisjoint(names):
            assert {12, 24} <= {row["batch_size"] for row in rows(run, "epochs")}
    if {"invariant", "adaptive", "batch-auto"} & set(names):
        assert len({row["lr"] for row in rows(run, "metrics")}) > 1


def test_the_runs_hold_every_pair_that_is_not_refused_and_no_feature_hides_another():
    held = {pair for row in ROWS for pair in combinations(row, 2)}
    for one, other in combinations(AXES.values(), 2):
        for first, second in product(one, other):
            assert ((first, second) in held) != ((first, second) in REFUSED), (first, second)
            assert not one[first].keys() & other[second].keys()
    assert len(FEATURES) == sum(map(len, AXES.values()))
    assert {name for row in RANK_ROWS for name in row} == set(FEATURES)


@pytest.mark.parametrize("pair", REFUSED, ids="+".join)
def test_a_pair_that_cannot_work_is_refused_by_name(pair, tmp_path):
    with pytest.raises(UsageError) as refusal:
        tiny("run", **options_of(pair)).fit()
    assert all(name in str(refusal.value) for name in REFUSED[pair])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("names", ROWS, ids="+".join)
def test_features_train_together_and_resume_exactly(names):
    options = options_of(names)
    assert tiny("whole", **options).fit()["status"] == "finished"
    assert tiny("parts", **options).fit(stop_after_one_iteration)["status"] == "stopped"
    tiny("parts", resume="parts", **options).fit()
    assert_same_run("whole", "parts")
    assert_features_were_at_work("whole", names)


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(
    ("names", "more"),
    [
        *(pytest.param(names, {}, id="+".join(names)) for names in RANK_ROWS),
        pytest.param(
            ("compiled", "ppg-ewma", "traced", "lstm", "batch"),
            {"recurrent": "gru"},
            id="traced with memory",
        ),
    ],
)
def test_features_begun_on_three_ranks_end_on_one_with_the_same_bits(
    names, more, comm, shared_path
):
    from mpi4py import MPI

    options, parts = options_of(names) | more, shared_path / "parts"
    tiny(parts, comm=comm, **options).fit(stop_after_one_iteration)
    if comm.rank == 0:
        tiny(parts, comm=MPI.COMM_SELF, resume=parts, **options).fit()
    if comm.rank == 1:
        tiny(shared_path / "whole", comm=MPI.COMM_SELF, **options).fit()
    assert wait_for_all(comm)
    assert_same_run(shared_path / "whole", parts)
    assert_features_were_at_work(parts, names)
