import numpy as np
import pytest

from ppo_mpi import Trainer
from tests.support.losses import assert_resumes_exactly, log_probabilities, watch_shares
from tests.support.runs import assert_same_on_one_rank, rows, summary, tiny

PPG = {"algo": "ppg", "epochs": 1, "phase_iterations": 2, "aux_epochs": 2, "batch_size": 64}
VARIANTS = [("ppg", "shared"), ("ppg-ewma", "detached"), ("ppg-ewma", "dual")]


def phases(run):
    return [(row["phase"][0], row["samples"]) for row in rows(run, "epochs")]


def test_the_auxiliary_phase_covers_its_rollouts_and_clones_the_policy_before_it(monkeypatch):
    shares = watch_shares(monkeypatch)
    tiny("run", lr=0.02, shards=1, **PPG).fit()
    assert phases("run") == [("p", 128), ("p", 128), ("a", 256), ("a", 256)] * 2
    for start in 0, 12:
        policy, auxiliary = shares[start : start + 4], shares[start + 4 : start + 12]
        seen = [
            sorted(np.concatenate([share.rows["target"] for share in part]))
            for part in (policy, auxiliary[:4], auxiliary[4:])
        ]
        assert seen[0] == seen[1] == seen[2]
        for share in auxiliary:
            old, new = (
                log_probabilities(s.tensors, share.rows["vector"]) for s in (auxiliary[0], share)
            )
            divergence = (np.exp(old) * (old - new)).sum()
            assert share.sums["loss_clone"] == pytest.approx(divergence, abs=1e-4)
        assert divergence > 5e-4


def test_the_clone_loss_holds_the_policy_still():
    drift = []
    for coefficient in 0, 100:
        options = PPG | {"epochs": 8, "aux_epochs": 6, "total_steps": 256}
        tiny(f"{coefficient}", lr=0.005, clone_coef=coefficient, **options).fit()
        drift.append(rows(f"{coefficient}", "epochs")[-1]["loss_clone"])
    assert drift[1] < drift[0] / 3


def test_the_proximal_policy_starts_anew_after_an_auxiliary_phase(monkeypatch):
    shares = watch_shares(monkeypatch)
    tiny("run", lr=0.02, shards=1, **PPG | {"algo": "ppg-ewma"}).fit()
    kl = {step: shares[step].sums["approx_kl"] for step in (2, 12, 13)}
    assert kl[12] == 0 < min(kl[2], kl[13])


@pytest.mark.parametrize(
    ("networks", "moves"), [("shared", True), ("detached", False), ("dual", False)]
)
def test_only_shared_networks_let_the_value_move_the_policy_in_its_own_phase(networks, moves):
    entropies = []
    for coefficient in 0, 1:
        options = {"networks": networks, "vf_coef": coefficient, "max_grad_norm": None}
        tiny(f"{coefficient}", lr=0.02, total_steps=128, **PPG | options).fit()
        entropies.append(rows(f"{coefficient}", "epochs")[0]["entropy"])
    assert (entropies[0] != entropies[1]) == moves


def test_a_phase_keeps_its_length_in_steps_through_a_rescaling():
    options = {"batch_scaling": "invariant", "batch_schedule": "128:16", "aux_epochs": 1}
    tiny("run", **PPG | options).fit()
    phase = [("p", 32)] * 4 + [("a", 256)]
    assert phases("run") == [("p", 128), *phase, *[("p", 32)] * 4, *phase]


@pytest.mark.parametrize(
    "options",
    [
        *({"algo": algo, "networks": networks} for algo, networks in VARIANTS),
        {"recurrent": "lstm", "chunk_steps": 6, "memory_size": 8},
        {"env": "Pendulum-v1", "normalize_obs": True, "staleness": 1},
    ],
)
def test_a_resume_is_exact_inside_a_phase_and_at_its_end(options):
    assert_resumes_exactly([1, 2], shards=2, **PPG | options)


def test_a_run_that_ends_in_the_auxiliary_phase_resumes_from_that_iteration():
    tiny("run", max_grad_steps=7, **PPG).fit()
    Trainer(resume="run", max_grad_steps=None).fit()
    tiny("whole", **PPG).fit()
    assert summary("run")["resumes"][0]["iteration"] == 1
    assert rows("run", "epochs") == rows("whole", "epochs")


def test_ppg_learns_cartpole():
    sizes = {"num_envs": 16, "rollout_steps": 32, "batch_size": 128, "total_steps": 16_384}
    rates = {"lr": 0.01, "gamma": 0.98, "gae_lambda": 0.8, "normalize_reward": True}
    result = tiny("run", **PPG | sizes | rates | {"phase_iterations": 8, "seed": 1}).fit()
    # A random policy lasts 22 steps.
    assert result["episode_return"] > 70


@pytest.mark.mpi(min_size=3, max_size=3)
@pytest.mark.parametrize(("algo", "networks"), VARIANTS)
def test_ppg_has_the_same_bits_on_any_rank_count(comm, shared_path, algo, networks):
    def train(out, comm):
        options = PPG | {"algo": algo, "networks": networks, "aux_epochs": 1, "rollout_steps": 8}
        tiny(out, comm=comm, shards=8, num_envs=9, total_steps=216, **options).fit()

    assert_same_on_one_rank(comm, shared_path, train)
    assert phases(shared_path / "all") == [("p", 72), ("p", 72), ("a", 144), ("p", 72)]
