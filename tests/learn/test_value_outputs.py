"""A critic with several outputs, a value loss of the user's, and fields of their own."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from safetensors.numpy import load_file
from torch import nn

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.config.options import Config
from ppo_mpi.nets.backend import EVERY_TARGET
from tests.support.both_backends import Pair
from tests.support.runs import rows, summary, tiny
from tests.support.seams import looped_gae

BACKENDS = ["fused", "torch"]
GAMMAS = 0.9, 0.5, 0.0
SUPPORT = np.linspace(0, 4, 9, dtype=np.float32)


class Corridor(gym.Env):
    """Three steps, each of which pays 1."""

    observation_space, action_space = Box(0, 1, (4,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return np.eye(4, dtype=np.float32)[0], {}

    def step(self, action):
        self.place += 1
        return np.eye(4, dtype=np.float32)[self.place], 1.0, self.place == 3, False, {}


def with_heads(observation_space, action_space, outputs=3):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.policy, self.values = nn.Linear(4, 2), nn.Linear(4, outputs)

        def forward(self, obs):
            return self.policy(obs), self.values(obs)

    return Heads()


def three_discounts(rollout):
    reward = rollout["reward"][..., None].repeat(3, -1)
    gains, targets = rollout.gae(reward, rollout["values"], rollout["next_values"], GAMMAS)
    return gains[..., 0], targets


def by_fields(rollout):
    advantage, targets = three_discounts(rollout)
    return advantage, targets[..., 0], {"targets": targets}


def squared_errors(batch, outputs):
    return (outputs["values"] - batch.get("targets", batch["target"])).square().sum(-1)


def weights(run):
    return np.concatenate([a.ravel() for a in load_file(f"{run}/policy.safetensors").values()])


def values_along_corridor(run, **code):
    return load_policy(run, **code).value(np.eye(4)[:3])


LEARNING = {"env": Corridor, "shards": 1, "lr": 0.03, "lr_schedule": "linear", "total_steps": 4096}


@pytest.mark.parametrize("code", [{}, {"model": with_heads}], ids=["built in", "own heads"])
def test_each_output_learns_the_return_under_its_own_discount(code):
    tiny("run", **LEARNING, **code, value_outputs=3, advantages=three_discounts).fit()
    true = [[1 + g + g * g for g in GAMMAS], [1 + g for g in GAMMAS], [1, 1, 1]]
    assert values_along_corridor("run", **code) == pytest.approx(np.array(true), abs=0.05)
    assert summary("run")["backend"] == "fused"


def test_a_categorical_critic_learns_the_return_in_one_pass():
    def advantages(rollout):
        value, following = (
            torch.from_numpy(rollout[name]).softmax(-1).numpy() @ SUPPORT
            for name in ("values", "next_values")
        )
        return rollout.gae(rollout["reward"], value, following)

    def cross_entropy(batch, outputs):
        shares = (1 - 2 * (batch["target"][:, None] - torch.from_numpy(SUPPORT)).abs()).relu()
        return -(shares * outputs["values"].log_softmax(-1)).sum(-1)

    hooks = {"advantages": advantages, "value_loss": cross_entropy}
    tiny("run", **LEARNING, **hooks, value_outputs=9, gamma=0.9).fit()
    found = torch.from_numpy(values_along_corridor("run")).softmax(-1).numpy() @ SUPPORT
    assert found == pytest.approx([2.71, 1.9, 1], abs=0.06)
    assert summary("run")["backend"] == "fused"
    assert rows("run", "metrics")[-1]["explained_variance"] is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_value_loss_that_restates_the_built_in_one_gives_its_run(backend):
    def restated(batch, outputs):
        assert outputs["values"].shape == batch["values"].shape == (len(batch["target"]), 1)
        return (outputs["values"][:, 0] - batch["target"]).square()

    options = {"backend": backend, "vf_coef": 0.2, "shards": 2, "total_steps": 256}
    tiny("plain", **options).fit()
    tiny("own", **options, value_loss=restated).fit()
    tiny("other", **options, value_loss=lambda *given: restated(*given).sqrt()).fit()
    assert weights("own") == pytest.approx(weights("plain"), abs=1e-6)
    assert weights("other") != pytest.approx(weights("plain"), abs=1e-4)
    for own, plain in zip(rows("own", "epochs"), rows("plain", "epochs"), strict=True):
        assert own == pytest.approx(plain, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_value_loss_of_the_old_values_is_warned_of(backend, capsys):
    for source, warnings in (1, 0), (0, 1):
        hook = partial(lambda at, *both: (both[at]["value"] - both[0]["target"]).square(), source)
        tiny(None, backend=backend, value_loss=hook).fit()
        assert capsys.readouterr().err.count("value_loss returns has no gradient") == warnings


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("advantages", [three_discounts, by_fields])
def test_several_targets_reach_a_value_loss_as_the_target_or_as_a_field(backend, advantages):
    options = {"backend": backend, "value_outputs": 3, "shards": 2, "total_steps": 256}
    tiny("plain", **options, advantages=three_discounts).fit()
    tiny("own", **options, advantages=advantages, value_loss=squared_errors).fit()
    assert weights("own") == pytest.approx(weights("plain"), abs=1e-6)


@pytest.mark.parametrize("count", [2, 21])
@pytest.mark.parametrize("options", [{}, {"recurrent": "gru", "memory_size": 8}], ids=str)
def test_the_kernels_gradient_for_several_targets_equals_autograds(count, options):
    pair = Pair("gaussian", value_outputs=count, **options)
    batch = pair.minibatch(37, ("importance", "valid"), steps=3 if options else 1)
    pair.assert_same_gradient(batch, Config())
    values = pair.torch.infer(batch, "values")["values"]
    batch["values"] = values + 0.4 * pair.normal(*values.shape)
    batch[EVERY_TARGET] = pair.normal(*values.shape)
    pair.assert_same_gradient(batch, Config(value_clip=0.3, vf_coef=0.8))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"recurrent": "lstm", "chunk_steps": 6}], ids=str)
def test_the_first_of_all_outputs_is_the_value_that_acting_found(backend, options):
    ends = []

    def compare(rollout):  # before any learning, `value` is as it was collected
        assert rollout["values"].shape == rollout["next_values"].shape == (4, 16, 2)
        assert rollout["values"][..., 0] == pytest.approx(rollout["value"], abs=1e-5)
        assert rollout["next_values"][..., 0] == pytest.approx(rollout["next_value"], abs=1e-5)
        assert not rollout["next_values"][rollout["terminated"]].any()
        ends.append([rollout["terminated"].sum(), rollout["truncated"].sum()])
        return {}

    options |= {"env_kwargs": {"max_episode_steps": 14}, "shards": 2, "total_steps": 256}
    tiny("run", backend=backend, value_outputs=2, extra_reward=compare, **options).fit()
    assert np.sum(ends, axis=0).all()


def test_the_rollouts_gae_equals_a_loop_over_the_steps():
    def both(rollout):
        found = rollout.gae(rollout["reward"], rollout["value"], rollout["next_value"])
        assert np.array(found) == pytest.approx(np.array(looped_gae(rollout)), abs=1e-5)
        return found

    options = {"env_kwargs": {"max_episode_steps": 14}, "total_steps": 256}
    assert tiny("run", advantages=both, **options).fit()["status"] == "finished"


@pytest.mark.parametrize("options", [{}, {"recurrent": "gru", "chunk_steps": 6}], ids=str)
def test_fields_stay_with_their_steps_keep_their_kind_and_are_logged(options):
    def with_fields(rollout):
        fields = {"choice": rollout["action"][..., 0].astype(int), "half": rollout["reward"] / 2}
        return *looped_gae(rollout), fields | {
            "d_value": rollout["obs"],
            "ended": rollout["terminated"],
        }

    def compare(batch, outputs):
        real = batch.get("valid", slice(None))
        assert batch["choice"][real].equal(batch["action"][..., 0][real].long())
        assert batch["d_value"][real].equal(batch["obs"][real])
        assert (batch["half"].dtype, batch["ended"].dtype) == (torch.float32, torch.bool)
        return {}

    options |= {"total_steps": 128, "shards": 3}
    tiny("run", advantages=with_fields, extra_loss=compare, **options).fit()
    (row,) = rows("run", "metrics")
    assert row["mean_half"] == 0.5
    assert row["mean_ended"] == pytest.approx(row["episodes"] / 128)
    assert "mean_d_value" not in row


def returning(*more):
    return lambda rollout: (rollout["value"], *(make(rollout["value"]) for make in more))


CALLS = iter(range(100))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_outputs": 2}, "value_outputs has no effect without a hook"),
        ({"value_loss": squared_errors, "value_clip": 0.2}, "value_clip has no effect"),
        ({"value_loss": lambda batch, outputs: outputs["values"]}, r"value_loss is \[4, 1\], but"),
        (
            {"value_outputs": 2, "advantages": returning(lambda v: np.dstack([v] * 3))},
            r"is \[1, 16, 3\], but it must be .* \[1, 16\], or \[1, 16, 2\]",
        ),
        (
            {"advantages": returning(abs, abs)},
            "third item from advantages is a ndarray.* a dict of fields",
        ),
        ({"advantages": lambda rollout: rollout["value"]}, "and then any dict of fields"),
        ({"advantages": returning(abs, lambda v: {"logp": v})}, "cannot name a field 'logp'"),
        ({"advantages": returning(abs, lambda v: {"a": v[0]})}, r"field 'a' .* is \[16\], but"),
        ({"advantages": returning(abs, lambda v: {"a": v + np.inf})}, r"holds inf at \[0, 0\]"),
        ({"advantages": returning(abs, lambda v: {f"a{next(CALLS)}": v})}, "other fields"),
        ({"advantages": lambda r: r.gae(*[r["value"]] * 3, gamma=2)}, "one number from 0 to 1"),
        ({"advantages": lambda r: r.gae(r["reward"], r["values"], r["values"])}, "All three must"),
        (
            {"value_outputs": 3, "advantages": by_fields, "model": partial(with_heads, outputs=1)},
            r"and values \[batch, 3\]",
        ),
    ],
)
def test_a_wrong_shape_or_name_is_refused_with_what_is_expected(options, message):
    with pytest.raises(UsageError, match=message):
        tiny("run", **options).fit()


def test_a_warm_start_keeps_the_first_outputs_of_another_count():
    tiny("one", env=Corridor).fit()
    options = {"env": Corridor, "lr": 0, "advantages": three_discounts}
    tiny("three", warm_start="one", value_outputs=3, **options).fit()
    tiny("back", env=Corridor, lr=0, warm_start="three", value_outputs=1).fit()
    one, three, back = map(values_along_corridor, ["one", "three", "back"])
    assert three.shape == (3, 3)
    assert one == pytest.approx(three[:, 0], abs=1e-6)
    assert np.array_equal(one, back)


def test_outputs_that_nothing_trains_are_named(capsys):
    Trainer(value_outputs=3, advantages=by_fields, total_steps=2048, quiet=True).fit()
    assert capsys.readouterr().err.count("Only the first of the critic's 3 outputs learns") == 1


@pytest.mark.parametrize("scaled", [False, True])
def test_a_warm_start_does_not_rescale_outputs_whose_units_it_cannot_know(scaled):
    options = {"value_outputs": 3, "advantages": three_discounts, "total_steps": 128}
    tiny("first", normalize_reward=scaled, **options).fit()
    with pytest.raises(UsageError, match="a critic with several outputs cannot be rescaled"):
        tiny("second", warm_start="first", normalize_reward=not scaled, **options).fit()


def test_a_loss_that_reads_a_missing_name_is_told_which_there_are():
    def misspelt(batch, outputs):
        return batch["tragets"]

    with pytest.raises(KeyError) as caught:
        tiny("run", value_outputs=3, advantages=by_fields, value_loss=misspelt).fit()
    (note,) = caught.value.__notes__
    assert "batch has action, advantage, clip, logp, obs, target, targets, value, values" in note
    assert "outputs has entropy, features, logp, params, value, values" in note
