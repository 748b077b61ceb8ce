"""The automatic controller: follow the gradient noise scale, between bounds.

The target is from McCandlish et al., arXiv 1812.06162.
"""

import math

from ppo_mpi.config import Config
from ppo_mpi.functional.noise import NoiseEstimate

# A doubling overshoots unless the target is √2 away; the rest of the margin is hysteresis.
MARGIN = 1.8
# Fresh noise measurements needed between two moves, since a move shifts the estimate.
PATIENCE = 10
# A longer step does not make up for too few of them.
FEWEST_STEPS = 16
# A run whose first iterations had only that many stays behind one that reached the same size later.
FEWEST_FIRST_STEPS = 128


def bounded(size: int, config: Config, steps: int = FEWEST_STEPS) -> int:
    """Invariant scaling resizes the rollout too, so there the size sets no count of steps."""
    largest = config.batch_max
    if config.batch_scaling == "none":
        rollout = config.epoch_steps
        largest = min(largest, max(config.batch_min, rollout * config.epochs // steps))
        largest = min(largest, max(1, rollout // (2 if config.epochs == 1 else 1)))
    return min(max(size, config.batch_min), largest)


def next_batch_size(config: Config, noise: NoiseEstimate) -> int:
    """Double, or halve as often as needed, toward √(r × noise scale)."""
    size = config.batch_size
    if noise.variance > 0:
        # A gradient that is lost in the noise has no scale to log, but calls for a larger batch.
        target = math.sqrt(config.batch_overhead * noise.scale) if noise.scale else 2 * size
        if not size / MARGIN <= target <= size * MARGIN:
            # A signal near zero makes the scale too large by any factor, so it only ever doubles.
            size = int(size * 2 ** min(1, round(math.log2(max(1, target) / size))))
    return bounded(size, config)
