"""The action distribution of `models/distribution.py`, and the loss's derivative through it.

`outputs` is [logits + means, padded rows], so that inner loops run along the rows and vectorise.
`sizes` lists the categorical choices. `spare` has two rows to work in.
"""

import math
from typing import Any

from ppo_mpi.backends.fused.compiler import f32, inner, u64
from ppo_mpi.backends.fused.elementary import exp, log, total

_ILLEGAL = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@inner
def normalize_(
    outputs: Any, sizes: Any, mask: Any, probabilities: Any, rows: int, spare: Any
) -> None:
    """masked_fill and log_softmax on each choice, in place; also writes their exponentials."""
    top, mass, end = spare[0][:rows], spare[1][:rows], 0
    for size in sizes:
        start, end = end, end + size
        top[:], mass[:] = _ILLEGAL, 0
        for i in range(start, end):
            logit = outputs[i]
            for row in range(len(mask)):
                logit[row] = logit[row] if mask[row, i] else f32(_ILLEGAL)
            for row in range(rows):
                top[row] = logit[row] if logit[row] > top[row] else top[row]
        for i in range(start, end):
            logit, p = outputs[i], probabilities[i]
            for row in range(rows):
                logit[row] -= top[row]
                p[row] = exp(logit[row])
                mass[row] += p[row]
        log_mass = top
        for row in range(rows):
            log_mass[row] = log(mass[row])
        for i in range(start, end):
            logit, p = outputs[i], probabilities[i]
            for row in range(rows):
                logit[row] -= log_mass[row]
                p[row] /= mass[row]


@inner
def sample(
    outputs: Any, probabilities: Any, sizes: Any, log_std: Any, noise: Any, action: Any
) -> None:
    """Distribution.sample. With no rows of noise, the most likely action."""
    end = 0
    for choice, size in enumerate(sizes):
        start, end = end, end + size
        for row in range(len(action)):
            best, passed = start, f32(0)
            for i in range(start, end):
                if len(noise) == 0:
                    best = i if outputs[i, row] > outputs[best, row] else best
                else:
                    reached = (probabilities[i, row] > 0) & (passed <= noise[row, choice])
                    best = i if reached else best
                passed += probabilities[i, row]
            action[row, choice] = best - start
    for i in range(len(log_std)):
        mean, deviation, column = outputs[end + i], exp(log_std[i]), u64(len(sizes) + i)
        for row in range(len(action)):
            shift = deviation * noise[row, column] if len(noise) else f32(0)
            action[row, column] = mean[row] + shift


@inner
def log_prob(outputs: Any, sizes: Any, log_std: Any, action: Any, logp: Any) -> None:
    """Distribution.log_prob."""
    logp[:] = 0
    start = 0
    for choice, size in enumerate(sizes):
        for row in range(len(action)):
            logp[row] += outputs[u64(start + int(action[row, choice])), row]
        start += size
    for i in range(len(log_std)):
        mean, column = outputs[start + i], u64(len(sizes) + i)
        inverse, constant = exp(-log_std[i]), log_std[i] + f32(_HALF_LOG_TWO_PI)
        for row in range(len(action)):
            z = (action[row, column] - mean[row]) * inverse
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
    spare: Any,
) -> float:
    """Autograd through log_prob and entropy. Returns the sum of Distribution.entropy.

    `d_outputs` comes in holding the probabilities, and leaves holding the gradient.
    """
    rows, entropies, end = len(action), 0.0, 0
    entropy, terms = spare[0][:rows], spare[1][:rows]
    for choice, size in enumerate(sizes):
        start, end = end, end + size
        entropy[:] = 0
        for i in range(start, end):
            logit, p = outputs[i], d_outputs[i]
            for row in range(rows):
                entropy[row] -= p[row] * logit[row]
        for i in range(start, end):
            logit, p = outputs[i], d_outputs[i]
            for row in range(rows):
                p[row] = -p[row] * (d_logp[row] + (logit[row] + entropy[row]) * d_entropy[row])
        for row in range(rows):
            d_outputs[u64(start + int(action[row, choice])), row] += d_logp[row]
        entropies += total(entropy)
    for i in range(len(log_std)):
        mean, d_mean, column = outputs[end + i], d_outputs[end + i], u64(len(sizes) + i)
        inverse = exp(-log_std[i])
        for row in range(rows):
            z = (action[row, column] - mean[row]) * inverse
            d_mean[row] = d_logp[row] * z * inverse
            terms[row] = d_logp[row] * (z * z - f32(1)) + d_entropy[row]
        d_log_std[i] += total(terms)
        entropies += rows * (log_std[i] + 0.5 + _HALF_LOG_TWO_PI)
    return entropies
