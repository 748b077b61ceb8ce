"""Large float32 matrix products through oneDNN.

Torch sends them to MKL, which leaves half of an AMD core's vector width unused.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# With fewer rows a product is bound by memory, and with fewer weights by the call itself.
_LEAST_ROWS, _LEAST_WEIGHTS = 4, 2**16
_FEW_ROWS = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch.nn.functional.linear. An exported graph gets the plain operator."""
    if not torch.compiler.is_compiling() and _suits(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


class FastProducts(TorchFunctionMode):
    """Within this context, linear layers of both kinds that transformers uses go to oneDNN."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not kwargs and _suits(*args):
            return _Linear.apply(*(*args, None)[:3])
        if function is torch.addmm and not kwargs and _suits(args[1], args[2], args[0]):
            return _Linear.apply(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


class _Linear(torch.autograd.Function):
    """Equals torch.nn.functional.linear."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        if x.numel() > _FEW_ROWS * x.shape[-1] or not weight.is_contiguous():
            return _product(x, weight, bias)
        # oneDNN repacks its second operand at every call, so that had better be the smaller one.
        y = x.new_empty(*x.shape[:-1], len(weight))
        y.view(-1, len(weight)).copy_(_product(weight, x.flatten(0, -2).contiguous()).T)
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            _product(gradient, weight.T) if needed[0] else None,
            _product(rows.T, x.flatten(0, -2).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # On a view with gaps oneDNN falls back on a loop that is hundreds of times slower.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and weight.ndim == 2
        and weight.is_contiguous()
        and weight.numel() >= _LEAST_WEIGHTS
        and x.numel() >= _LEAST_ROWS * x.shape[-1]
        and (bias is None or bias.ndim == 1)
        and _operator_works()
    )


@cache
def _operator_works() -> bool:
    """It is private to torch. Should it go or change, products take the usual way."""
    with torch.no_grad():
        x, square = (
            torch.arange(56, dtype=torch.float32, device="cpu").sin().view(7, 8).split([3, 4])
        )
        weights, bias = (square, square.T.contiguous().T), square[:, 0].contiguous()
        try:
            found = [_product(x, weight, bias) for weight in weights]
            return all(torch.allclose(y, x @ square.T + bias, atol=1e-5) for y in found)
        except (AttributeError, TypeError, RuntimeError):
            return False
