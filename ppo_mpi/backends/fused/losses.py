"""The losses of `functional/losses.py` on a block of rows, with their derivatives.

`spare` has three rows to work in.
"""

import math
from typing import Any

from ppo_mpi.backends.fused.compiler import f32, inner
from ppo_mpi.backends.fused.elementary import exp, total
from ppo_mpi.backends.fused.settings import (
    BEHAVIOUR,
    CLIP,
    KL_COEF,
    PROXIMAL,
    VALUE_CLIP,
)

_MAX_LOG_IMPORTANCE = math.log(100.0)


@inner
def surrogate(
    logp: Any, proximal: Any, behaviour: Any, advantage: Any, objective: Any, slope: Any, spare: Any
) -> tuple[float, float, float]:
    """decoupled_surrogate plus the KL penalty. Writes d/dlogp to `slope`.

    Returns the sums of the loss, the KL estimate, and the ratios beyond the clip range.
    """
    rows, clip, kl_coef = len(logp), f32(objective[CLIP]), f32(objective[KL_COEF])
    loss, kl, beyond = spare[0][:rows], spare[1][:rows], spare[2][:rows]
    ratios, decoupled = slope, objective[PROXIMAL] != BEHAVIOUR
    for row in range(rows):
        log_ratio = logp[row] - proximal[row]
        ratios[row] = ratio = exp(log_ratio)
        kl[row] = max(ratio - f32(1) - log_ratio, f32(0))
        beyond[row] = abs(ratio - f32(1)) > clip
    for row in range(rows):
        ratio, gain, log_ratio = ratios[row], advantage[row], logp[row] - proximal[row]
        bound = f32(1) + clip if gain >= 0 else f32(1) - clip
        clipped = ((gain >= 0) & (ratio > bound)) | ((gain < 0) & (ratio < bound))
        factor = bound if clipped else ratio
        if decoupled:
            older = max(behaviour[row], logp[row] - f32(_MAX_LOG_IMPORTANCE))
            importance = exp((proximal[row] if clipped else logp[row]) - older)
            factor = bound * importance if clipped else importance
        loss[row] = f32(0.5) * kl_coef * log_ratio * log_ratio - gain * factor
        slope[row] = kl_coef * log_ratio - (f32(0) if clipped else gain * factor)
    return total(loss), total(kl), total(beyond)


@inner
def value_error(value: Any, target: Any, old: Any, objective: Any, slope: Any, spare: Any) -> float:
    """Returns the sum of value_error, and writes its d/dvalue to `slope`."""
    clip, loss = f32(objective[VALUE_CLIP]), spare[0][: len(target)]
    for row in range(len(target)):
        error, change = value[row] - target[row], value[row] - old[row]
        held = old[row] + (clip if change > 0 else -clip) - target[row]
        clipped = (clip > 0) & (abs(change) > clip) & (abs(held) > abs(error))
        loss[row] = held * held if clipped else error * error
        slope[row] = f32(0) if clipped else f32(2) * error
    return total(loss)
