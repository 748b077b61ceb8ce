"""The automatic controller: follow the gradient noise scale, between bounds."""

import math

from ppo_mpi.config import Config
from ppo_mpi.functional.noise import NoiseEstimate

# A doubling overshoots unless the target is √2 away; the rest of the margin is hysteresis.
MARGIN = 1.8
# Fresh noise measurements needed between two moves, since a move shifts the estimate.
PATIENCE = 10


def next_batch_size(config: Config, noise: NoiseEstimate) -> int:
    """Double or halve toward √(r × noise scale) (McCandlish et al., arXiv 1812.06162)."""
    size = config.batch_size
    if noise.variance > 0:
        # A gradient that is lost in the noise has no scale to log, but calls for a larger batch.
        target = math.sqrt(config.batch_overhead * (noise.scale or math.inf))
        if target > size * MARGIN:
            size *= 2
        elif target < size / MARGIN:
            size //= 2
    return min(max(size, config.batch_min), config.batch_max)
