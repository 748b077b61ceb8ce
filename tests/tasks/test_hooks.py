import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from ppo_mpi import UsageError
from ppo_mpi.nets.codecs import ObservationCodec
from tests.support.core_envs import Counting, watch_the_loss
from tests.support.runs import rows, summary, tiny
from tests.support.seams import Wager

SIZES = {"num_envs": 2, "rollout_steps": 5, "batch_size": 10, "epochs": 1, "total_steps": 10}
SIZES["shards"] = 1  # so that one call of a hook sees all of the rollout


def seen_by_hook(**options):
    seen = []
    tiny(
        "run", extra_reward=lambda rollout: seen.append(dict(rollout)) or {}, **SIZES | options
    ).fit()
    return seen


def vector_of(mode):
    def make(num_envs, **kwargs):
        return gym.vector.SyncVectorEnv(
            [lambda: Counting(**kwargs)] * num_envs, autoreset_mode=mode
        )

    return make


@pytest.mark.parametrize("terminates", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"env": Counting},
        {"env": Counting, "recurrent": "gru", "chunk_steps": 2},
        {"env": vector_of("SameStep")},
    ],
    ids=["plain", "padded", "vector"],
)
def test_a_hook_sees_each_episode_s_true_last_observation(options, terminates):
    kwargs = {"length": 3, "terminates": terminates, "truncates": not terminates}
    (rollout,) = seen_by_hook(env_kwargs=kwargs, **options)
    assert {array.shape[:2] for array in rollout.values()} == {(2, 5)}
    assert rollout["obs"][..., 0].tolist() == [[0, 1, 2, 0, 1]] * 2
    assert rollout["next_obs"][..., 0].tolist() == [[1, 2, 3, 1, 2]] * 2
    assert rollout["terminated"].tolist() == [[0, 0, terminates, 0, 0]] * 2
    assert rollout["truncated"].tolist() == [[0, 0, not terminates, 0, 0]] * 2
    assert (rollout["next_value"][:, 2] == 0).all() == terminates
    np.testing.assert_equal(rollout["next_value"][:, :2], rollout["value"][:, 1:3])


def test_a_rollout_s_inputs_are_what_the_loss_gets_as_obs():
    def keep(batch, outputs):
        batches.append(copy.deepcopy(batch))
        return {}

    batches, kwargs = [], {"image": True, "masks": True}
    rollout = seen_by_hook(
        env=Wager, env_kwargs=kwargs, normalize_obs=True, extra_loss=keep, total_steps=20
    )[1]
    batch = [batch for batch in batches if len(batch["logp"]) == 10][1]
    assert rollout["obs"]["camera"].dtype == np.uint8
    assert rollout["action_mask"].shape == (2, 5, 3)
    for key in "camera", "seen", "prize":
        for ours, theirs in ("inputs", "obs"), ("next_inputs", "next_obs"):
            assert rollout[ours][key].shape[2:] == batch[theirs][key].shape[1:]
            found, true = np.sort(rollout[ours][key], None), np.sort(batch[theirs][key], None)
            np.testing.assert_allclose(found, true, atol=1e-6)


def test_decoding_undoes_encoding():
    space = spaces.Dict(
        first=spaces.Box(0, 255, (3, 9, 8), np.uint8),
        last=spaces.Box(0, 255, (2, 8, 9, 3), np.uint8),
        kind=spaces.Discrete(4, start=-2),
        rest=spaces.Tuple([spaces.MultiDiscrete([[2, 3], [4, 2]]), spaces.Box(0, 1, (2, 3))]),
        seed=0,
    )
    codec, batch = (
        ObservationCodec(space, critic_keys=["kind"]),
        gym.vector.utils.batch_space(space, 6).sample(),
    )
    np.testing.assert_equal(codec.decode(codec.encode_batch(batch, 6)), dict(batch))


def test_extra_rewards_are_learned_from_and_logged_but_no_part_of_the_return(monkeypatch):
    def bonus(rollout):
        rollout["reward"][:] = 1000  # a copy
        return {"count": torch.as_tensor(rollout["obs"][..., 0]), "ending": rollout["terminated"]}

    shares = watch_the_loss(monkeypatch)
    options = {"num_envs": 3, "shards": 2, "total_steps": 15, "gamma": 0, "clip_reward": 0.5}
    tiny("run", env=Counting, extra_reward=bonus, **SIZES | options).fit()
    (row,) = rows("run", "metrics")
    assert (row["episode_return"], row["count"], row["ending"]) == (2, 0.4, 0.4)
    assert summary("run")["backend"] == "fused"
    for share in shares:
        np.testing.assert_allclose(
            share["target"], 0.5 + 2 * share["obs"]["vector"][:, 0], atol=1e-6
        )
    assert shares


def test_explained_variance_is_that_of_all_shards_together():
    def made_up(rollout):
        target = rollout["obs"][..., 0] + len(rollout["value"])
        pairs.extend(zip(target.ravel(), rollout["value"].ravel(), strict=True))
        return rollout["reward"], target

    pairs, options = [], {"num_envs": 3, "shards": 2, "total_steps": 15, "epochs": 2}
    tiny("run", env=Counting, advantages=made_up, **SIZES | options).fit()
    target, value = np.array(pairs).T
    expected = pytest.approx(1 - np.var(target - value) / np.var(target), abs=1e-5)
    logged = [
        (row["env_steps"], row["explained_variance"])
        for row in rows("run", "epochs") + rows("run", "metrics")
    ]
    assert logged == [(15, expected)] * 3


@pytest.mark.parametrize(
    ("option", "hook", "words"),
    [
        ("extra_reward", lambda r: r["reward"], r"extra_reward returned a ndarray.*\[2, 5\]"),
        (
            "extra_reward",
            lambda r: {"x": r["reward"].T},
            r"extra_reward term 'x' is \[5, 2\].*\[2, 5\]",
        ),
        ("extra_reward", lambda r: {"x": r["reward"][0]}, r"term 'x' is \[5\].*\[2, 5\]"),
        ("extra_reward", lambda r: {"x": None}, r"term 'x' is a NoneType.*\[2, 5\]"),
        ("extra_reward", lambda r: {"x": r["reward"] * np.nan}, r"term 'x' holds nan.*\[2, 5\]"),
        ("extra_reward", lambda r: {"episode_return": r["reward"]}, "cannot name a term"),
        ("extra_reward", lambda r, more: {}, r"extra_reward=.* is called with \(rollout\)"),
        ("extra_reward", torch.nn.Identity, "Pass an instance"),
        ("advantages", lambda r: r["reward"], r"advantages returned a ndarray.*\[2, 5\]"),
        ("advantages", lambda r: (r["reward"], r["obs"]), r"target from advantages is \[2, 5, 4\]"),
        (
            "advantages",
            lambda r: (r["reward"] * np.inf, r["value"]),
            r"advantages holds inf.*\[2, 5\]",
        ),
        ("policy_loss", lambda b, o: o["logp"].mean(), r"policy_loss is \[\].*\[10\]"),
        ("policy_loss", lambda b, o: o["logp"].log(), r"policy_loss holds nan.*\[10\]"),
        (
            "extra_loss",
            lambda b, o: {"x": o["logp"] / 0},
            r"extra_loss term 'x' holds -inf.*\[10\]",
        ),
    ],
)
def test_a_hook_that_breaks_its_contract_is_refused_by_name(option, hook, words):
    with pytest.raises(UsageError, match=words):
        tiny("run", **SIZES | {option: hook}).fit()
