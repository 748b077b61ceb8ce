"""One step of Adam on flat tensors. Its bias corrections are in the step size and epsilon."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ppo_mpi.backends.interface import ADAM_BETAS

Step = Callable[[Tensor, Tensor, Tensor, Tensor, float, float], None]


def adam_for(device: torch.device) -> Step:
    """The one-pass kernel is private to torch, so it must first pass a trial step."""
    # At this step the kernel's own bias corrections are 1.
    fused: Callable[..., None] = partial(_fused_step, torch.tensor(1e9, device=device))
    start = torch.linspace(0.1, 2, 4 * 19, device=device).view(4, 19)
    expected, found = start.clone(), start.clone()
    plain_step(*expected, 0.5, 0.1)  # type: ignore[call-arg]
    try:
        fused(*found, 0.5, 0.1)
    except (AttributeError, TypeError, RuntimeError):
        return plain_step
    return fused if torch.allclose(found, expected, rtol=1e-4, atol=1e-6) else plain_step


def plain_step(
    weights: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, size: float, epsilon: float
) -> None:
    mean.lerp_(gradient, 1 - ADAM_BETAS[0])
    square.lerp_(gradient.square(), 1 - ADAM_BETAS[1])
    weights.addcdiv_(mean, square.sqrt().add_(epsilon), value=-size)


def _fused_step(
    late: Tensor,
    weights: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    size: float,
    epsilon: float,
) -> None:
    # What torch.optim.Adam(fused=True) calls. Constructing that takes seconds.
    torch._fused_adam_(
        *([weights], [gradient], [mean], [square], [], [late]),
        lr=size,
        beta1=ADAM_BETAS[0],
        beta2=ADAM_BETAS[1],
        weight_decay=0.0,
        eps=epsilon,
        amsgrad=False,
        maximize=False,
    )
