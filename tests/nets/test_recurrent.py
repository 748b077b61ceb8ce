from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ppo_mpi import load_policy
from ppo_mpi.nets.layers import Memory
from tests.support.puzzles import Count, Recall, vector_of
from tests.support.runs import rows, tiny

cells = pytest.mark.parametrize("cell", ["lstm", "gru"])


@cells
def test_a_sequence_equals_torchs_layer_started_anew_at_each_episode(cell):
    torch.manual_seed(0)
    memory, layer = Memory(cell, 3, 4), getattr(torch.nn, cell.upper())(3, 4)
    layer.load_state_dict({f"{name}_l0": t for name, t in memory.cell.state_dict().items()})
    steps, state = torch.randn(5, 3), torch.randn(1, memory.state_size)
    first = torch.tensor([[False, False, True, False, False]])
    before, _ = layer(steps[:2], state.chunk(2, -1) if cell == "lstm" else state)
    expected = torch.cat([before, layer(steps[2:])[0]])
    assert torch.allclose(memory(steps, state, first)[0], expected, atol=1e-6)


@cells
@pytest.mark.parametrize(
    "env",
    [partial(Recall, "info", 6), vector_of(partial(Count, True), hidden=True)],
    ids=["masked", "idle-rows"],
)
def test_the_first_minibatch_of_every_iteration_has_a_ratio_of_one(cell, env):
    worst = []

    def watch(batch, outputs):
        valid = batch["valid"]
        errors = outputs["logp"] - batch["logp"], outputs["value"] - batch["value"]
        worst.append(max(error[valid].abs().max().item() for error in errors))
        return {}

    # Episodes, chunks and rollouts all end at different steps.
    sizes = {"rollout_steps": 10, "chunk_steps": 4, "batch_size": 80, "epochs": 1, "lr": 0.03}
    trainer = tiny("run", env=env, recurrent=cell, extra_loss=watch, normalize_obs=True, **sizes)
    trainer.fit(lambda trainer, epoch, step: epoch == 4 and trainer.stop())
    assert [row["minibatches"] for row in rows("run", "epochs")] == [1] * 4
    assert max(worst) < 1e-5


def test_batch_size_counts_steps_and_its_rounding_to_chunks_is_announced(capsys):
    options = {"recurrent": "gru", "chunk_steps": 8, "total_steps": 128, "quiet": False}
    tiny("run", batch_size=30, **options).fit()
    assert "batch_size=30 is rounded to 32" in "".join(capsys.readouterr())
    row = rows("run", "epochs")[0]
    assert (row["batch_size"], row["minibatches"], row["samples"]) == (32, 4, 128)


@cells
def test_a_loaded_policy_carries_its_state_until_it_is_reset(cell):
    tiny("run", env="Pendulum-v1", recurrent=cell, total_steps=128).fit()
    policy, obs = load_policy("run"), np.float32([1, 0, 2])
    first, second = policy.predict(obs), policy.predict(obs)
    policy.reset()
    assert policy.predict(obs) == first != second
    assert policy.predict(obs) == second


@cells
@given(starts=arrays(bool, st.tuples(st.integers(1, 5), st.integers(1, 12))))
@example(starts=np.array([[False] * 12, [True] * 12, [True] * 12]))  # too uneven for one batch
def test_sequences_give_the_outputs_and_gradients_of_single_steps(cell, starts):
    torch.manual_seed(0)
    memory, first = Memory(cell, 3, 4), torch.from_numpy(starts)
    features = torch.randn(*starts.shape, 3, requires_grad=True)
    state = start = torch.randn(len(starts), memory.state_size)
    stepped, weights = [], torch.randn(starts.size, 4)
    for step in range(starts.shape[1]):
        output, state = memory(features[:, step], state * ~first[:, step, None], None)
        stepped.append(output)
    found, expected = (
        [outputs, *torch.autograd.grad((outputs * weights).sum(), [features, *memory.parameters()])]
        for outputs in (
            memory(features.flatten(0, 1), start, first)[0],
            torch.stack(stepped, 1).flatten(0, 1),
        )
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
