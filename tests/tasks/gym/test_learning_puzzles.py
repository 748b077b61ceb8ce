from functools import partial

import pytest

from ppo_mpi import load_policy
from tests.support.puzzles import Decision, Recall, Spot, TwoKeys, score
from tests.support.runs import rows, tiny

QUICK = {"num_envs": 32, "rollout_steps": 8, "batch_size": 64, "epochs": 4, "lr": 5e-3}
RECALL = {
    **{"num_envs": 64, "rollout_steps": 9, "chunk_steps": 9, "batch_size": 288, "epochs": 3},
    **{"lr": 1e-2, "memory_size": 16, "networks": "shared", "total_steps": 576 * 16},
}
PIXELS = QUICK | {"lr": 5e-4, "epochs": 2, "ent_coef": 0.05, "total_steps": 256 * 10, "shards": 1}
PICTURES = partial(Spot, 12)


def learned(env, episodes=100, **options):
    tiny("run", env=env, **options).fit()
    return score(load_policy("run"), env(), episodes)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_recurrent_policy_recalls_a_cue_after_8_steps(cell):
    assert learned(Recall, recurrent=cell, **RECALL) > 0.95


def test_a_feed_forward_policy_recalls_the_cue_by_chance():
    control = {"networks": "dual", "allow_unused": ("chunk_steps", "memory_size")}
    assert 0.35 < learned(Recall, **RECALL | control) < 0.65


@pytest.mark.parametrize("masks", ["method", "info", "key"])
def test_a_recurrent_policy_recalls_the_cue_with_masks_and_no_illegal_action(masks):
    assert learned(partial(Recall, masks), recurrent="gru", **RECALL) > 0.95


def test_ppo_solves_the_pixel_task():
    assert learned(PICTURES, **PIXELS) > 0.95


def test_ppo_solves_the_pixel_task_in_bfloat16():
    assert learned(PICTURES, precision="bf16", **PIXELS) > 0.95


def test_ppg_solves_the_pixel_task():
    assert learned(PICTURES, algo="ppg", phase_iterations=4, aux_epochs=1, **PIXELS) > 0.9
    assert sum(row["phase"] == "auxiliary" for row in rows("run", "epochs")) == 2


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_an_answer_that_needs_two_keys_of_a_dict_is_learned(backend):
    options = QUICK | {"hidden": (64, 64), "ent_coef": 0.1, "total_steps": 256 * 24}
    assert learned(TwoKeys, backend=backend, **options) == 1


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_mixed_action_is_learned(backend):
    # The right item with the middle amount would score 0.6.
    assert learned(Decision, backend=backend, total_steps=256 * 24, **QUICK) > 0.85
