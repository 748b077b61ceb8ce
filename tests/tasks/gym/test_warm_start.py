import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ppo_mpi import Trainer, UsageError, load_policy
from ppo_mpi.nets.network import LOG_STD
from ppo_mpi.tasks.policy_file import StoredPolicy
from tests.support.jobs import ROOT
from tests.support.runs import assert_same_on_one_rank, assert_same_run, rows, tiny
from tests.support.shipping import sampled

NORMALISED = {"normalize_obs": True, "normalize_reward": True}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    out = tmp_path_factory.mktemp("warm") / "source"
    tiny(out, lr=0.01, **NORMALISED).fit()
    return out


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"algo": "ppg-ewma"}], ids=str)
def test_weights_and_normalisers_go_on_and_counters_start_anew(source, options):
    summary = tiny(
        "a", warm_start=source, seed=5, lr=0, total_steps=128, **NORMALISED, **options
    ).fit()
    before, after = StoredPolicy.read(source), StoredPolicy.read(Path("a"))
    for name in before.tensors.keys() - {"obs_mean", "obs_scale"}:
        np.testing.assert_array_equal(after.tensors[name], before.tensors[name])
    assert (after.observations.weight, after.returns.weight) == (512 + 128, 512 + 128)
    assert (summary["iteration"], summary["env_steps"]) == (1, 128)
    # Acting, scoring and the proximal policy all began from those weights.
    assert abs(rows("a", "epochs")[0]["approx_kl"]) < 1e-9
    assert rows("a", "epochs")[0]["clip_fraction"] == 0


def test_the_first_rollout_already_uses_the_stored_normaliser(source):
    trainer = tiny("a", warm_start=source / "policy.safetensors", **NORMALISED)
    epochs = trainer.fitter()
    next(epochs)
    stored = StoredPolicy.read(source).tensors
    np.testing.assert_array_equal(trainer.model.obs_scale, stored["obs_scale"])
    epochs.close()


def test_the_policys_widths_beat_the_presets(source):
    sizes = {"rollout_steps": 8, "total_steps": 64}
    Trainer("CartPole-v1", warm_start=source, out="a", quiet=True, **sizes, **NORMALISED).fit()
    assert StoredPolicy.read(Path("a")).tensors["policy_head.weight"].shape == (2, 16)


def first_values(out, **options):
    """Of the first rollout, as its advantages are computed, and in the task's units."""
    seen = []

    def record(rollout):
        seen.append(rollout["value"] / rollout["reward"][0, 0])  # CartPole's is 1
        return rollout["reward"], rollout["value"]

    trainer = tiny(out, advantages=record, shards=1, lr=0, total_steps=128, **options)
    trainer.fit()
    return trainer, seen[0]


def test_the_scaling_of_rewards_is_inherited_and_another_keeps_the_critics_meaning(source):
    trainer, scaled = first_values("scaled", warm_start=source)
    assert (trainer.normalize_reward, trainer.normalize_obs) == (True, True)
    before, after = (StoredPolicy.read(Path(run)).returns.deviation for run in (source, "scaled"))
    raw = first_values("raw", warm_start=source, normalize_reward=False)[1]
    assert abs(raw).max() > 1
    np.testing.assert_allclose(raw, scaled * before / after, atol=1e-4)

    trainer, raw = first_values("still raw", warm_start="raw")
    assert not trainer.normalize_reward
    scaled = first_values("scaled again", warm_start="raw", normalize_reward=True)[1]
    np.testing.assert_allclose(scaled, raw, atol=1e-4)


def test_a_released_policy_hands_on_its_scaling_and_its_network():
    released = ROOT / "tests/fixtures/format1/kinds/torch"
    trainer = Trainer("Pendulum-v1", preset="textbook", warm_start=released)
    assert (trainer.normalize_reward, trainer.distribution, trainer.hidden) == (True, "beta", (4,))


def test_another_log_std_applies_and_the_same_one_keeps_what_was_learned():
    options = {"env": "Pendulum-v1", "total_steps": 128}
    tiny("source", log_std=-1, lr=0.01, **options).fit()
    tiny("same", log_std=-1, lr=0, warm_start="source", **options).fit()
    tiny("other", log_std=-2, lr=0, warm_start="source", **options).fit()
    found = [StoredPolicy.read(Path(run)).tensors[LOG_STD] for run in ("source", "same", "other")]
    assert found[0] == found[1] != -1
    assert found[2] == -2


@pytest.mark.parametrize(("backend", "mean"), [("fused", 0.0), ("torch", 0.25)])
def test_a_clone_acts_the_same_after_a_run_that_would_have_filled_its_normaliser(backend, mean):
    observations = np.random.default_rng(0).normal(0, [1, 0.5, 0.1, 0.5], (256, 4))
    actions = (observations @ [0.1, 0.5, 10, 2] > 0).astype(int)
    student = tiny("student", normalize_obs=True, backend=backend)
    student.stop()
    student.fit()
    student.model.obs_mean += mean
    adam = torch.optim.Adam(student.model.parameters(), lr=0.05)
    for _ in range(40):
        adam.zero_grad()
        (-student.model.log_prob(observations, actions).mean()).backward()
        adam.step()
    student.save_policy("clone.safetensors")
    tiny("run", warm_start="clone.safetensors", lr=0, backend=backend).fit()
    before, after = (load_policy(it).predict(observations) for it in ("clone.safetensors", "run"))
    assert (before == actions).mean() > 0.9
    np.testing.assert_array_equal(after, before)


def test_a_warm_started_run_resumes_without_its_source(source):
    shutil.copytree(source, "source")
    tiny("whole", warm_start="source", **NORMALISED).fit()
    tiny("halves", warm_start="source", total_steps=256, **NORMALISED).fit()
    shutil.rmtree("source")
    Trainer(resume="halves", total_steps=512, quiet=True).fit()
    assert_same_run("whole", "halves")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": (8,), "activation": "relu"}, r"has hidden=\(16,\), activation='tanh', and"),
        ({"normalize_obs": False}, "normalize_obs=True.* Match it with `normalize_obs`"),
        ({"networks": "shared"}, "networks='dual'"),
        ({"env": "Acrobot-v1"}, r"\(4,\) in the file and \(6,\) in the network"),
        ({"warm_start": "absent"}, "absent does not exist"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused_before_a_folder_is_made(source, options, message):
    with pytest.raises(UsageError, match=message):
        tiny("a", **{"warm_start": source} | NORMALISED | options).fit()
    assert not Path("a").exists()


def test_ppg_can_hand_its_policy_to_ppo():
    source = sampled("a", "choices", algo="ppg")
    after = StoredPolicy.read(sampled("b", "choices", warm_start=source, lr=0)).tensors
    before = StoredPolicy.read(source).tensors
    np.testing.assert_array_equal(after["policy_head.weight"], before["policy_head.weight"])


@pytest.mark.mpi(min_size=3, max_size=3)
def test_a_warm_start_gives_the_same_bits_on_any_rank_count(comm, shared_path):
    options = {"shards": 8, "total_steps": 128} | NORMALISED
    tiny(shared_path / "source", comm=comm, seed=1, **options).fit()

    def train(out, comm):
        tiny(out, comm=comm, warm_start=shared_path / "source", **options).fit()

    assert_same_on_one_rank(comm, shared_path, train)
