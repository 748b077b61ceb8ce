"""Per-sample loss terms, in torch. All tensors have the same shape."""

import math

import torch
from torch import Tensor

MAX_LOG_IMPORTANCE = math.log(100.0)


def clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """−min(r·A, clip(r, 1−ε, 1+ε)·A)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def decoupled_surrogate(
    logp: Tensor, logp_proximal: Tensor, logp_behaviour: Tensor, advantage: Tensor, clip: float
) -> Tensor:
    """(π_prox/π_behav) times the clipped surrogate of π/π_prox, with π/π_behav capped at 100."""
    behaviour = torch.maximum(logp_behaviour, logp.detach() - MAX_LOG_IMPORTANCE)
    # One exponential of summed logarithms: the two factors alone can overflow.
    log_ratio = logp - logp_proximal
    lowest = math.log(1 - clip) if clip < 1 else -math.inf
    bounded = torch.where(
        advantage >= 0, log_ratio.clamp(max=math.log(1 + clip)), log_ratio.clamp(min=lowest)
    )
    return -advantage * (logp_proximal - behaviour + bounded).exp()


def value_error(value: Tensor, target: Tensor, old_value: Tensor, clip: float | None) -> Tensor:
    """(V − target)². With `clip`, the larger of that and the error of V held near its old value."""
    error = (value - target).square()
    if clip is None:
        return error
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(error, (held - target).square())


def approximate_kl(log_ratio: Tensor) -> Tensor:
    """r − 1 − log r: unbiased, and never negative."""
    return log_ratio.expm1() - log_ratio
