"""What begins any optimiser's step, and Adam's."""

import math
from typing import Any, NamedTuple

from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.lanes import Lanes, lanes, sqrt, total
from ppo_mpi.kernels.matrix import Rows, Scalars, section
from ppo_mpi.kernels.pointers import address_of, doubles
from ppo_mpi.nets.backend import ADAM_BETAS

# The record of a step, in float64: its `Update`, its count of samples and the optimiser's betas.
LR, STEP, EPSILON, MAX_NORM, WEIGHT_DECAY, EWMA_SHARE, COUNT, BETA_1, BETA_2, RECORD = range(10)


class Settings(NamedTuple):
    """What `begin` makes of the record and the gradient, in float32."""

    # If this is not finite, the step changes nothing.
    norm: int
    samples: int
    max_norm: int
    step_size: int
    epsilon: int
    kept: int
    share: int


AT: Any = Settings._make(range(len(Settings._fields)))


@Kernel
def begin(rows: int, gradient: Rows, record: Scalars, settings: Scalars) -> None:
    """Update.bias_corrected, and the norm of the mean gradient. Short sums are added in float64."""
    given = doubles(address_of(record), 0)
    spread = math.sqrt(1 - given[BETA_2] ** given[STEP])
    settings[0, AT.step_size] = given[LR] * spread / (1 - given[BETA_1] ** given[STEP])
    settings[0, AT.epsilon] = given[EPSILON] * spread
    settings[0, AT.kept] = 1 - given[LR] * given[WEIGHT_DECAY]
    settings[0, AT.samples], settings[0, AT.share] = given[COUNT], given[EWMA_SHARE]
    settings[0, AT.max_norm] = given[MAX_NORM]
    squares = 0.0
    for start in range(0, gradient.width, 512):
        sums = others = lanes(0)  # in turn, so that neither waits for its last addition
        for i in range(start, min(start + 512, gradient.width), LANES):
            part = gradient[0, i]
            sums, others = others, sums + part * part
        squares += total(sums + others)
    settings[0, AT.norm] = math.sqrt(squares) / settings[0, AT.samples]


@inlined
def clipping(settings: Scalars) -> Lanes:
    """The factor that takes the summed gradient to its mean, after clip_grad_norm_."""
    share = min(1.0, settings[0, AT.max_norm] / (settings[0, AT.norm] + 1e-6))
    return lanes(share / settings[0, AT.samples])


@Kernel
def adam(
    rows: int, gradient: Rows, settings: Scalars, weights: Rows, mean: Rows, square: Rows
) -> None:
    """torch.optim.AdamW."""
    step_size, epsilon = settings[0, AT.step_size], settings[0, AT.epsilon]
    scale, kept = clipping(settings), settings[0, AT.kept]
    # With one width in common, the compiler tests it once for all four.
    size = weights.width
    gradient, mean, square = (
        section(gradient, 0, size),
        section(mean, 0, size),
        section(square, 0, size),
    )
    for i in range(0, size if math.isfinite(settings[0, AT.norm]) else 0, LANES):
        g, first, second = gradient[0, i] * scale, mean[0, i], square[0, i]
        mean[0, i] = first = first + (1 - ADAM_BETAS[0]) * (g - first)
        square[0, i] = second = second + (1 - ADAM_BETAS[1]) * (g * g - second)
        change = step_size * first / (sqrt(second) + epsilon)
        weights[0, i] = kept * weights[0, i] - change
