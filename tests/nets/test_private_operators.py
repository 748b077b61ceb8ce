"""What happens when a later torch drops or changes an operator that it never promised."""

import numpy as np
import pytest
import torch

from ppo_mpi.nets import products
from ppo_mpi.nets.torch_backend import adam_for, plain_step
from tests.support.runs import tiny

FATES = {
    "gone": None,
    "other arguments": lambda: None,
    "another result": lambda first, *rest, **keywords: torch.ones(()),
}


def trained_weights(out):
    trainer = tiny(out, backend="torch", total_steps=128, lr=0.01)
    trainer.fit()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


@pytest.mark.parametrize("fate", FATES)
def test_a_run_takes_the_same_steps_without_the_fused_adam_kernel(fate, monkeypatch):
    assert adam_for(torch.device("cpu")) is not plain_step
    expected = trained_weights("fused")
    monkeypatch.setattr(torch, "_fused_adam_", FATES[fate])
    if fate == "gone":
        monkeypatch.delattr(torch, "_fused_adam_")
    np.testing.assert_allclose(trained_weights("plain"), expected, atol=1e-5)


@pytest.mark.parametrize("fate", FATES)
def test_a_large_product_is_right_without_the_onednn_operator(fate, monkeypatch):
    x, weight = torch.randn(32, 256), torch.randn(256, 256, requires_grad=True)
    is_ours = type(products.linear(x, weight).grad_fn).__name__ == "_LinearBackward"
    assert is_ours == torch.backends.mkldnn.is_available()
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", FATES[fate], raising=False)
    monkeypatch.setattr(products, "_operator_works", products._operator_works.__wrapped__)
    found = products.linear(x, weight)
    found.sum().backward()
    np.testing.assert_allclose(found.detach(), x.numpy() @ weight.detach().numpy().T, atol=1e-3)
    np.testing.assert_allclose(weight.grad, np.tile(x.numpy().sum(0), (256, 1)), atol=1e-4)


def test_onednn_never_gets_a_view_with_gaps(monkeypatch):
    dense = []

    def product(x, weight, bias, *rest):
        dense.append(x.is_contiguous() and (weight.is_contiguous() or weight.T.is_contiguous()))
        return torch.nn.functional.linear(x, weight, bias)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", product)
    weight, last = torch.randn(512, 128, requires_grad=True), torch.randn(4, 3, 128)[:, -1]
    products._Linear.apply(last, weight, None).sum().backward()
    assert dense == [True, True]
    torch.testing.assert_close(weight.grad, last.sum(0).expand(512, -1))
