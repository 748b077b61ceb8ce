import shutil
from pathlib import Path

import numpy as np
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.tasks.policy_file import StoredPolicy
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
    assert StoredPolicy.read(Path("a")).hidden == (16,)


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
