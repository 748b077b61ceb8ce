import numpy as np
import pytest
import torch

from ppo_mpi.config.options import Config
from ppo_mpi.nets.products import FastProducts
from ppo_mpi.parallel.world import Pulse
from ppo_mpi.tasks.text.backend import TextBackend
from ppo_mpi.tasks.text.collector import adapted_scale, token_rewards
from ppo_mpi.tasks.text.tokens import right_padded
from tests.support.text import tiny_model

PROMPTS = [np.array(p) for p in ([6], [7, 8, 9, 10, 11, 3], [12, 13], [14, 1, 6], [8])]


def moved_backend(**options):
    """A backend whose weights have left the start, and rows that it decoded."""
    rng = np.random.default_rng(0)
    backend = TextBackend(tiny_model(), [0, 5], Config(**options), torch.device("cpu"), Pulse())
    nudge = rng.normal(0, 0.03, backend.size).astype(np.float32)
    backend.load_vectors({"weights": backend.vectors()["weights"] + nudge})
    rows = backend.decode(PROMPTS, 1 - rng.random((5, 6), np.float32))._asdict()
    rows |= {name: rng.normal(size=(5, 6)).astype(np.float32) for name in ("advantage", "target")}
    assert not rows["valid"].all()
    return backend, rows | right_padded(PROMPTS)


def gradient(backend, rows):
    out = np.zeros(backend.size, np.float32)
    weight, sums = backend.gradient(backend.place(rows), Config(ent_coef=0.1), out, 0)
    return np.array([weight, *sums.values(), *out])


@pytest.mark.parametrize("micro_batch_size", [2, 16])
def test_padding_and_micro_batches_change_no_loss_and_no_gradient(micro_batch_size):
    backend, rows = moved_backend(micro_batch_size=micro_batch_size)
    expected = 0
    for row, prompt in enumerate(PROMPTS):
        length = rows["valid"][row].sum()
        bare = {k: v[row : row + 1, :length].copy() for k, v in rows.items() if v.ndim == 2}
        expected += gradient(backend, bare | right_padded([prompt]))
    rows["action"][~rows["valid"]] = 9
    rows["prompt"][0, 1:] = 7
    found = gradient(backend, rows)
    assert found[0] == rows["valid"].sum()
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-3)


def test_micro_batch_size_bounds_the_rows_of_every_pass():
    backend, rows = moved_backend(micro_batch_size=2, lora_rank=2)
    seen = []
    embeddings = backend.module.lm.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    gradient(backend, rows)
    backend.reference_logp(rows)
    assert seen == [2, 2, 1, 2, 2, 1]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_reference_stays_the_starting_model(lora_rank):
    backend, rows = moved_backend(lora_rank=lora_rank, temperature=0.8)
    reference, start = backend.reference_logp(rows), tiny_model()
    for row, prompt in enumerate(PROMPTS):
        taken = rows["action"][row, rows["valid"][row]]
        logits = start(torch.tensor([[*prompt, *taken]])).logits[0, len(prompt) - 1 : -1].detach()
        expected = (logits / 0.8).log_softmax(1)[range(len(taken)), taken]
        np.testing.assert_allclose(reference[row, : len(taken)], expected, atol=1e-4)
    assert np.abs(reference - rows["logp"]).max() > 0.01
    # The adapters are on again, and still learn.
    again = backend.module.assess(backend.place(rows))["logp"]
    np.testing.assert_allclose(again.detach(), rows["logp"], atol=1e-4)
    assert again.requires_grad


def test_each_token_pays_its_own_kl_and_the_last_gets_the_score():
    log_ratio, last = np.array([[1, -2, 0], [3, 0, 1]]), np.array([[0, 1, 0], [0, 0, 1]], bool)
    found = token_rewards(np.array([10.0, 20.0]), log_ratio, last, 0.5)
    assert found.tolist() == [[-0.5, 11, 0], [-1.5, 0, 19.5]]


def test_the_adaptive_coefficient_moves_by_completions_not_by_iterations():
    assert adapted_scale(1, kl=6.6, target=6, completions=128) == pytest.approx(np.exp(0.1))
    assert adapted_scale(2, kl=0, target=6, completions=10**6) == pytest.approx(2 * np.exp(-0.2))
    twice = adapted_scale(adapted_scale(1, 100, 6, 32), 100, 6, 32)
    assert twice == pytest.approx(adapted_scale(1, 100, 6, 64))


@pytest.mark.parametrize("kind", ["linear", "no bias", "addmm"])
def test_fast_products_equal_torchs_own_with_their_gradients(kind):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, requires_grad=True)
        for shape in ((2, 3, 200), (200, 400) if kind == "addmm" else (400, 200), (400,))
    )
    inputs = (x, weight) if kind == "no bias" else (x, weight, bias)

    def product():
        if kind == "addmm":
            return torch.addmm(bias, x.flatten(0, 1), weight)
        return torch.nn.functional.linear(*inputs)

    with FastProducts():
        fast = product()
    assert type(fast.grad_fn).__name__ == "_LinearBackward"
    found, expected = ([y, *torch.autograd.grad(y.sin().sum(), inputs)] for y in (fast, product()))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=1e-4)
