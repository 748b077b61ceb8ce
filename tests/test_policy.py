import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppo_mpi import UsageError, evaluate_policy, load_policy
from tests.support import shipping
from tests.support.puzzles import Recall
from tests.support.runs import tiny
from tests.support.shipping import Sampled, opinionated, sampled, trained


@pytest.fixture(scope="module")
def torque(tmp_path_factory):
    out = tmp_path_factory.mktemp("policy") / "torque"
    return opinionated(sampled(out, "torque", normalize_obs=True), 100)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return load_policy(opinionated(sampled(tmp_path_factory.mktemp("policy") / "a", "everything")))


def test_predict_equals_the_network_worked_in_numpy(torque):
    t, raw = load_file(torque / "policy.safetensors"), np.random.default_rng(0).normal(size=(50, 3))
    x = np.clip((raw - t["obs_mean"]) * t["obs_scale"], -10, 10)
    x = np.tanh(x @ t["trunk.encoder.vector.0.weight"].T + t["trunk.encoder.vector.0.bias"])
    expected = np.clip(12 + 2 * (x @ t["policy_head.weight"].T + t["policy_head.bias"]), 10, 14)
    assert 0 < np.isin(expected, [10, 14]).mean() < 0.9
    assert t["obs_scale"].min() > 1.2
    policy = load_policy(torque)
    np.testing.assert_allclose(policy.predict(raw), expected, atol=1e-4)
    np.testing.assert_allclose(policy.predict(raw[0].tolist()), expected[0], atol=1e-4)
    assert (policy.predict(raw[0]).shape, policy.predict(raw[:1]).shape) == ((2,), (1, 2))


def test_nested_actions_are_in_their_space_alone_and_in_a_batch(everything):
    from gymnasium.vector.utils import batch_space, iterate

    space = batch_space(everything.observation_space, 6)
    space.seed(0)
    batch = space.sample()
    together = iterate(batch_space(everything.action_space, 6), everything.predict(batch))
    for observation, action in zip(iterate(space, batch), together, strict=True):
        alone = everything.predict(observation)
        assert alone in everything.action_space
        np.testing.assert_allclose(alone.pop("push"), action.pop("push"), rtol=1e-3, atol=1e-3)
        np.testing.assert_equal(alone, action)


def test_a_discrete_action_can_index_and_step():
    policy = load_policy(sampled("a", "cells"))
    assert range(5)[policy.predict(3)] == policy.predict([0, 3])[1]
    for bad, message in (6, "outside its space"), (1.5, "not int64"):
        with pytest.raises(UsageError, match=message):
            policy.predict(bad)


def test_a_mask_is_obeyed_as_an_argument_and_inside_the_observation():
    only, zeros = np.eye(5, dtype=np.int8), np.zeros((5, 3))
    policy = load_policy(sampled("a", "choices", masked=True))
    assert policy.predict(zeros, action_mask=only).tolist() == [0, 1, 2, 3, 4]
    assert policy.predict(zeros[0], action_mask=[False, False, False, True, False]) == 3
    inside = load_policy(sampled("b", "board"))
    assert inside.predict({"board": zeros, "action_mask": only}).tolist() == [0, 1, 2, 3, 4]
    for mask, message in (
        (only * 0, "no legal action, in row 0"),
        (only[:, :4], "4 entries"),
        (only[:2], "one mask for each of the 5"),
        (True, "one mask for each of the 5"),
    ):
        with pytest.raises(UsageError, match=message):
            policy.predict(zeros, action_mask=mask)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_policy_remembers_until_its_episode_starts_anew(cell):
    policy = load_policy(opinionated(sampled("a", "torque", recurrent=cell, chunk_steps=4), 30))
    batch = np.ones((2, 3))
    first, second = policy.predict(batch), policy.predict(batch)
    assert np.abs(first - second).min() > 1e-4
    policy.reset()
    np.testing.assert_array_equal(policy.predict(batch), first)
    mixed = policy.predict(batch, episode_start=[True, False])
    np.testing.assert_array_equal(mixed, [first[0], second[1]])
    with pytest.raises(UsageError, match=r"reset\(\)"):
        policy.predict(batch[0])
    with pytest.raises(UsageError, match="episode_start has shape"):
        policy.predict(batch, episode_start=[True] * 3)
    np.testing.assert_allclose(policy.predict(batch[0], episode_start=True), first[0], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"recurrent": "lstm", "chunk_steps": 4}])
def test_a_users_own_loop_scores_what_evaluate_scores(options):
    run = opinionated(trained("a", env=shipping.Threshold, normalize_obs=True, **options))
    shipping.SEEDS_SEEN.clear()
    expected, policy, returns = evaluate_policy(run, 6)["returns"], load_policy(run), []
    for seed in [seed for seed in shipping.SEEDS_SEEN if seed is not None]:
        env, total, done = shipping.Threshold(), 0, False
        observation, _ = env.reset(seed=seed)
        policy.reset()
        while not done:
            observation, reward, done, _, _ = env.step(policy.predict(observation))
            total += reward
        returns.append(total)
    assert returns == expected


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (np.zeros(4), r"shape \(4,\), but the policy takes \(3,\)"),
        (np.zeros((2, 2, 3)), r"shape \(2, 2, 3\)"),
        (np.zeros((0, 3)), r"shape \(0, 3\)"),
        ((np.zeros(3), {}), r"reset\(\) returns"),
        (["a", "b", "c"], "as numbers"),
        (None, "as numbers"),
        ([0, np.nan, 0], r"nan in observation\[1\]"),
    ],
)
def test_a_bad_observation_is_refused_with_its_cause(torque, observation, message):
    with pytest.raises(UsageError, match=message):
        load_policy(torque).predict(observation)


def test_a_bad_part_of_a_nested_observation_is_named(everything):
    good = Sampled("everything").reset()[0]
    for bad, message in (
        (good | {"camera": good["camera"] / 255}, r"\['camera'\] holds values that are not uint8"),
        (good | {"camera": good["camera"][None]}, "different batch sizes"),
        ({key: good[key] for key in good if key != "dials"}, r"needs observation\['dials'\]"),
    ):
        with pytest.raises(UsageError, match=message):
            everything.predict(bad)


def test_a_policy_file_stands_alone(torque):
    shutil.copy(torque / "policy.safetensors", "shipped")
    ones = np.ones(3)
    np.testing.assert_equal(load_policy("shipped").predict(ones), load_policy(torque).predict(ones))
    # Only the latest policy's head was scaled up.
    assert np.abs(load_policy(torque, best=True).predict(ones) - 12).max() < 0.2
    assert np.abs(load_policy(torque).predict(ones) - 12).max() > 0.2


def test_what_is_not_a_policy_is_refused(torque, tmp_path):
    (tmp_path / "torn").write_bytes((torque / "policy.safetensors").read_bytes()[:200])
    shutil.copytree(torque, "young", ignore=shutil.ignore_patterns("*.safetensors"))
    for path, best, message in (
        ("absent", False, "absent does not exist"),
        (".", False, "no run in"),
        ("torn", False, "is damaged"),
        ("young", False, "holds no policy.safetensors"),
        (torque / "policy.safetensors", True, "is a file"),
    ):
        with pytest.raises(UsageError, match=message):
            load_policy(path, best=best)


def test_a_text_run_is_pointed_to_transformers_before_its_first_checkpoint(tmp_path):
    (tmp_path / "config.toml").write_text('lm = "some/model"')
    (tmp_path / "summary.json").write_text("{}")
    with pytest.raises(UsageError, match=r"text run.*from_pretrained"):
        load_policy(tmp_path)
    with pytest.raises(UsageError, match=r"holds no model.*control RUN checkpoint"):
        evaluate_policy(tmp_path)


def test_a_model_with_no_name_is_passed_again_and_must_be_the_same():
    from torch import nn

    sampled("a", "choices", model=lambda o, a: nn.Linear(3, 6))
    with pytest.raises(UsageError, match="Name it with model="):
        load_policy("a")
    with pytest.raises(UsageError, match=r"\(6, 3\) in the file and \(7, 3\) in the network"):
        load_policy("a", model=lambda o, a: nn.Linear(3, 7))
    weight = load_policy("a", model=shipping.linear_model).module.trunk.encoder.network.weight
    stored = load_file("a/policy.safetensors")["trunk.encoder.network.weight"]
    np.testing.assert_array_equal(weight.detach(), stored)


def test_predict_is_refused_whenever_it_lacks_the_mask_that_training_had():
    tiny("run", env=Recall, env_kwargs={"masks": "info"}, total_steps=128).fit()
    policy, obs = load_policy("run"), np.zeros(2, np.float32)
    for one_or_batch in obs, np.stack([obs, obs]):
        with pytest.raises(UsageError, match="trained with action masks"):
            policy.predict(one_or_batch)
        assert policy.predict(obs, action_mask=[0, 0, 0, 1]) == 3
