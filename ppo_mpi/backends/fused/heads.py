"""The action distribution of `models/distribution.py`, and the loss's derivative through it.

`outputs` is [rows, logits + means]; `sizes` lists the categorical choices.
"""

import math
from typing import Any

import numpy as np

from ppo_mpi.backends.fused.network import f32, inner

_ILLEGAL = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@inner
def normalize_(outputs: Any, sizes: Any, mask: Any, probabilities: Any) -> None:
    """masked_fill and log_softmax on each choice, in place; also writes their exponentials."""
    for row in range(len(outputs)):
        end = 0
        for size in sizes:
            start, end = end, end + size
            top, total = f32(_ILLEGAL), f32(0)
            for i in range(start, end):
                if len(mask) and not mask[row, i]:
                    outputs[row, i] = _ILLEGAL
                top = max(top, outputs[row, i])
            for i in range(start, end):
                outputs[row, i] -= top
                probabilities[row, i] = np.exp(outputs[row, i])
                total += probabilities[row, i]
            log_total = np.log(total)
            for i in range(start, end):
                outputs[row, i] -= log_total
                probabilities[row, i] /= total


@inner
def sample(
    outputs: Any, probabilities: Any, sizes: Any, log_std: Any, noise: Any, action: Any
) -> None:
    """Distribution.sample. With no rows of noise, the most likely action."""
    end = 0
    for choice, size in enumerate(sizes):
        start, end = end, end + size
        for row in range(len(outputs)):
            best, passed = start, f32(0)
            for i in range(start, end):
                if len(noise) == 0:
                    best = i if outputs[row, i] > outputs[row, best] else best
                elif probabilities[row, i] > 0 and passed <= noise[row, choice]:
                    best = i
                passed += probabilities[row, i]
            action[row, choice] = best - start
    for i in range(len(log_std)):
        deviation, column = np.exp(log_std[i]), len(sizes) + i
        for row in range(len(outputs)):
            shift = deviation * noise[row, column] if len(noise) else f32(0)
            action[row, column] = outputs[row, end + i] + shift


@inner
def log_prob(outputs: Any, sizes: Any, log_std: Any, action: Any, logp: Any) -> None:
    """Distribution.log_prob."""
    logp[:] = 0
    start = 0
    for choice, size in enumerate(sizes):
        for row in range(len(outputs)):
            logp[row] += outputs[row, start + int(action[row, choice])]
        start += size
    for i in range(len(log_std)):
        inverse, constant = np.exp(-log_std[i]), log_std[i] + f32(_HALF_LOG_TWO_PI)
        for row in range(len(outputs)):
            z = (action[row, len(sizes) + i] - outputs[row, start + i]) * inverse
            logp[row] -= f32(0.5) * z * z + constant


@inner
def backward_(
    outputs: Any,
    d_outputs: Any,
    sizes: Any,
    log_std: Any,
    action: Any,
    d_logp: Any,
    d_entropy: Any,
    d_log_std: Any,
) -> float:
    """Autograd through log_prob and entropy. Returns the sum of Distribution.entropy.

    `d_outputs` comes in holding the probabilities, and leaves holding the gradient.
    """
    entropies, end = 0.0, 0
    for choice, size in enumerate(sizes):
        start, end = end, end + size
        for row in range(len(outputs)):
            entropy = f32(0)
            for i in range(start, end):
                entropy -= d_outputs[row, i] * outputs[row, i]
            for i in range(start, end):
                p = d_outputs[row, i]
                d_outputs[row, i] = (
                    -p * d_logp[row] - p * (outputs[row, i] + entropy) * d_entropy[row]
                )
            d_outputs[row, start + int(action[row, choice])] += d_logp[row]
            entropies += entropy
    for i in range(len(log_std)):
        inverse, total = np.exp(-log_std[i]), f32(0)
        for row in range(len(outputs)):
            z = (action[row, len(sizes) + i] - outputs[row, end + i]) * inverse
            d_outputs[row, end + i] = d_logp[row] * z * inverse
            total += d_logp[row] * (z * z - f32(1)) + d_entropy[row]
        d_log_std[i] += total
        entropies += len(outputs) * (log_std[i] + 0.5 + _HALF_LOG_TWO_PI)
    return entropies
