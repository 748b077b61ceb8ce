"""The entry points that Python calls. Importing this module compiles them, or loads the cache.

`nets` is [2, layers, 4], the policy's layers and the value's. `vectors` holds the flat vectors
named in `VECTORS`. The log deviations are the last weights. An empty array stands for None.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from ppo_mpi.backends.fused import heads
from ppo_mpi.backends.fused.network import (
    backward,
    f32,
    flip_weights,
    forward,
    i64,
    inner,
    load_inputs,
    output_gradient,
)
from ppo_mpi.backends.interface import ADAM_BETAS
from ppo_mpi.spaces.actions import LOG_STD_BOUNDS

BLOCK = 64
VECTORS = ("weights", "flipped", "proximal", "proximal_flipped", "policy_mean", "policy_square")
_WEIGHTS, _PROXIMAL, _MEAN, _SQUARE = 0, 2, 4, 5
_MAX_LOG_IMPORTANCE = math.log(100.0)

# nets, sizes, vectors, work, normalizer, settings: (size, deviations, relu, observation limit)
_MODEL = "i8[:, :, ::1], i8[::1], f4[:, ::1], f4[:, ::1], f4[:, ::1], f8[::1]"
_OBS = "f4[:, ::1], b1[:, ::1]"
_F1, _F2 = "f4[::1]", "f4[:, ::1]"


def kernel(signature: str, *fastmath: str) -> Any:
    flags = {"contract", *fastmath}
    return njit(signature, cache=True, nogil=True, error_model="numpy", fastmath=flags)


@inner
def _log_std(vector: Any, settings: Any) -> Any:
    return vector[int(settings[0] - settings[1]) : int(settings[0])]


@inner
def _policy(
    nets: Any, sizes: Any, vectors: Any, which: int, work: Any, relu: bool, mask: Any, rows: int
) -> tuple[Any, Any]:
    """Log-probabilities and means; and the probabilities, where `backward` will read from."""
    outputs = forward(nets[0], vectors[which], vectors[which + 1], relu, work, rows)
    probabilities = output_gradient(nets[0], work, rows)
    heads.normalize_(outputs, sizes, mask, probabilities)
    return outputs, probabilities


@kernel(f"void({_MODEL}, {_OBS}, {_F2}, b1, {_F2}, {_F1}, {_F1})")
def act(
    nets: Any,
    sizes: Any,
    vectors: Any,
    work: Any,
    normalizer: Any,
    settings: Any,
    obs: Any,
    mask: Any,
    noise: Any,
    choose: bool,
    action: Any,
    logp: Any,
    value: Any,
) -> None:
    """TorchBackend.act if `choose`; otherwise TorchBackend.score of the given actions."""
    log_std, relu = _log_std(vectors[_WEIGHTS], settings), settings[2] > 0
    for start in range(0, len(obs), BLOCK):
        end = min(start + BLOCK, len(obs))
        rows, chosen = end - start, action[start:end]
        load_inputs(obs[start:end], normalizer, settings[3], work[0])
        outputs, p = _policy(nets, sizes, vectors, i64(0), work, relu, mask[start:end], rows)
        if choose:
            heads.sample(outputs, p, sizes, log_std, noise[start:end], chosen)
        heads.log_prob(outputs, sizes, log_std, chosen, logp[start:end])
        values = forward(nets[1], vectors[_WEIGHTS], vectors[_WEIGHTS + 1], relu, work, rows)
        for row in range(rows):
            value[start + row] = values[row, 0]


@inner
def _surrogate(
    logp: float, proximal: float, behaviour: float, advantage: float, objective: Any, sums: Any
) -> float:
    """d/dlogp of losses.decoupled_surrogate plus the KL penalty. Adds to the logged sums."""
    clip, kl_coef, log_ratio = f32(objective[0]), f32(objective[4]), logp - proximal
    ratio = np.exp(log_ratio)
    clipped = ratio > f32(1) + clip if advantage >= 0 else ratio < f32(1) - clip
    factor = (f32(1) + clip if advantage >= 0 else f32(1) - clip) if clipped else ratio
    if objective[5] > 0:
        behaviour = max(behaviour, logp - f32(_MAX_LOG_IMPORTANCE))
        factor = factor * np.exp(proximal - behaviour) if clipped else np.exp(logp - behaviour)
    sums[0] += f32(0.5) * kl_coef * log_ratio * log_ratio - advantage * factor
    sums[3] += max(ratio - f32(1) - log_ratio, f32(0))
    sums[4] += abs(ratio - f32(1)) > clip
    return kl_coef * log_ratio - (f32(0) if clipped else advantage * factor)


@inner
def _value_error(value: float, target: float, old: float, clip: float, sums: Any) -> float:
    """d/dvalue of losses.value_error. Adds to the logged sums."""
    error = value - target
    if clip > 0 and abs(value - old) > clip:
        held = old + (clip if value > old else -clip) - target
        if abs(held) > abs(error):
            sums[1] += held * held
            return f32(0)
    sums[1] += error * error
    return f32(2) * error


@kernel(f"UniTuple(f8, 5)({_MODEL}, {_OBS}, {_F2}, {', '.join([_F1] * 6)}, f8[::1], {_F1})")
def gradient(
    nets: Any,
    sizes: Any,
    vectors: Any,
    work: Any,
    normalizer: Any,
    settings: Any,
    obs: Any,
    mask: Any,
    action: Any,
    old_logp: Any,
    old_value: Any,
    advantage: Any,
    target: Any,
    stored_proximal: Any,
    importance: Any,
    objective: Any,
    out: Any,
) -> tuple[float, ...]:
    """TorchBackend.gradient. `objective` is clip, value_clip, vf_coef, ent_coef, kl_coef, and
    the proximal policy: 0 behaviour, 1 stored, 2 moving average. Returns the loss sums."""
    weights, relu = vectors[_WEIGHTS], settings[2] > 0
    log_std, sums, scratch = _log_std(weights, settings), np.zeros(5), np.empty((4, BLOCK), f32)
    out[:] = 0
    for start in range(0, len(obs), BLOCK):
        end = min(start + BLOCK, len(obs))
        rows, legal, chosen = end - start, mask[start:end], action[start:end]
        logp, d_logp, d_entropy = scratch[0][:rows], scratch[1], scratch[2]
        load_inputs(obs[start:end], normalizer, settings[3], work[0])

        proximal = stored_proximal[start:end] if objective[5] == 1 else old_logp[start:end]
        if objective[5] == 2:
            proximal = scratch[3][:rows]
            outputs, _ = _policy(nets, sizes, vectors, i64(_PROXIMAL), work, relu, legal, rows)
            heads.log_prob(outputs, sizes, _log_std(vectors[_PROXIMAL], settings), chosen, proximal)
        outputs, d_outputs = _policy(nets, sizes, vectors, i64(0), work, relu, legal, rows)
        heads.log_prob(outputs, sizes, log_std, chosen, logp)
        for row in range(rows):
            i = start + row
            weight = importance[i] if len(importance) else f32(1)
            slope = _surrogate(logp[row], proximal[row], old_logp[i], advantage[i], objective, sums)
            d_logp[row], d_entropy[row] = weight * slope, -weight * objective[3]
        sums[2] += heads.backward_(
            outputs, d_outputs, sizes, log_std, chosen, d_logp, d_entropy, _log_std(out, settings)
        )
        backward(nets[0], weights, relu, work, rows, out)

        values = forward(nets[1], weights, vectors[_WEIGHTS + 1], relu, work, rows)
        d_values = output_gradient(nets[1], work, rows)
        for row in range(rows):
            i = start + row
            weight = importance[i] if len(importance) else f32(1)
            slope = _value_error(values[row, 0], target[i], old_value[i], f32(objective[1]), sums)
            d_values[row, 0] = weight * slope * objective[2]
        backward(nets[1], weights, relu, work, rows, out)
    return sums[0], sums[1], sums[2], sums[3], sums[4]


@kernel("void(i8[:, :, ::1], f4[:, ::1], b1)")
def refresh(nets: Any, vectors: Any, proximal_too: bool) -> None:
    """Bring the transposed copies up to date."""
    for net in nets:
        flip_weights(net, vectors[_WEIGHTS], vectors[_WEIGHTS + 1])
    if proximal_too:
        flip_weights(nets[0], vectors[_PROXIMAL], vectors[_PROXIMAL + 1])


@kernel(f"f8({_F1})", "reassoc")
def _norm(vector: Any) -> float:
    """torch.linalg.vector_norm."""
    total = 0.0
    for i in range(len(vector)):
        total += np.float64(vector[i]) * np.float64(vector[i])
    return math.sqrt(total)


@kernel(f"f8(i8[:, :, ::1], {_F2}, f8[::1], {_F1}, f8, f4, f4, f8, f4)")
def apply(
    nets: Any,
    vectors: Any,
    settings: Any,
    total: Any,
    count: float,
    step_size: float,
    epsilon: float,
    max_norm: float,
    ewma_share: float,
) -> float:
    """TorchBackend.apply: clip_grad_norm_, then torch.optim.Adam, then the moving average."""
    norm = _norm(total) / count
    if not math.isfinite(norm):
        return norm
    scale = f32(min(1.0, max_norm / (norm + 1e-6)) / count)
    weights, mean, square = vectors[_WEIGHTS], vectors[_MEAN], vectors[_SQUARE]
    for i in range(len(total)):
        g = total[i] * scale
        mean[i] += f32(1 - ADAM_BETAS[0]) * (g - mean[i])
        square[i] += f32(1 - ADAM_BETAS[1]) * (g * g - square[i])
        weights[i] -= step_size * mean[i] / (np.sqrt(square[i]) + epsilon)
    log_std = _log_std(weights, settings)
    for i in range(len(log_std)):
        log_std[i] = min(max(log_std[i], LOG_STD_BOUNDS[0]), LOG_STD_BOUNDS[1])
    if ewma_share > 0:
        proximal = vectors[_PROXIMAL]
        for i in range(len(total)):
            proximal[i] += ewma_share * (weights[i] - proximal[i])
    refresh(nets, vectors, ewma_share > 0)
    return norm
