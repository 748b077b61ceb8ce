"""The entry points that Python calls. Importing this module compiles them, or loads the cache.

`nets` is [2, layers, 4], the policy's layers and the value's. `vectors` holds the flat vectors
named in `VECTORS`. The log deviations are the last weights. An empty array stands for None.
"""

import math
from typing import Any

import numpy as np

from ppo_mpi.backends.fused import heads, losses
from ppo_mpi.backends.fused.compiler import f32, i64, inner, kernel
from ppo_mpi.backends.fused.elementary import clamp, norm
from ppo_mpi.backends.fused.network import (
    backward,
    finish_backward,
    flip_weights,
    forward,
    load_inputs,
    output_gradient,
)
from ppo_mpi.backends.fused.settings import (
    AVERAGE,
    DEVIATIONS,
    ENT_COEF,
    INPUTS,
    IS_RELU,
    OBS_LIMIT,
    PROXIMAL,
    SIZE,
    STORED,
    VF_COEF,
)
from ppo_mpi.backends.interface import ADAM_BETAS
from ppo_mpi.spaces.actions import LOG_STD_BOUNDS

BLOCK = 64  # rows; a multiple of LANES, so that the padded rows fit
# Each of `lines` has a figure for each row of a block. The first three are `spare` to the heads and
# the losses; the others hold the log-probabilities and their gradients.
LINES = 7
VECTORS = (
    *("weights", "flipped", "proximal", "proximal_flipped"),
    *("policy_mean", "policy_square", "gradient_flipped"),
)
_WEIGHTS, _PROXIMAL, _MEAN, _SQUARE, _GRADIENT = 0, 2, 4, 5, 6

_F1, _F2 = "f4[::1]", "f4[:, ::1]"
# nets, sizes, vectors, work, lines, normalizer, settings
_MODEL = f"i8[:, :, ::1], i8[::1], {_F2}, {_F2}, {_F2}, {_F2}, f8[::1]"
_OBS = f"{_F2}, b1[:, ::1]"


@inner
def _log_std(vector: Any, settings: Any) -> Any:
    return vector[int(settings[SIZE] - settings[DEVIATIONS]) : int(settings[SIZE])]


@inner
def _policy(
    nets: Any,
    sizes: Any,
    vectors: Any,
    which: int,
    work: Any,
    lines: Any,
    relu: bool,
    mask: Any,
    rows: int,
) -> Any:
    """Log-probabilities and means. The probabilities are left in `output_gradient`."""
    outputs = forward(nets[0], vectors[which], vectors[which + 1], relu, work, rows)
    heads.normalize_(outputs, sizes, mask, output_gradient(nets[0], work, rows), rows, lines)
    return outputs


@inner
def _scale_(slope: Any, coefficient: float, importance: Any) -> None:
    for row in range(len(slope)):
        slope[row] *= coefficient * importance[row] if len(importance) else coefficient


@kernel(f"void({_MODEL}, {_OBS}, {_F2}, b1, {_F2}, {_F1}, {_F1})")
def act(
    nets: Any,
    sizes: Any,
    vectors: Any,
    work: Any,
    lines: Any,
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
    log_std, relu = _log_std(vectors[_WEIGHTS], settings), settings[IS_RELU] > 0
    for start in range(0, len(obs), BLOCK):
        end = min(start + BLOCK, len(obs))
        rows, chosen = end - start, action[start:end]
        load_inputs(nets[0], obs[start:end], normalizer, settings[OBS_LIMIT], work[0])
        outputs = _policy(nets, sizes, vectors, i64(0), work, lines, relu, mask[start:end], rows)
        if choose:
            p = output_gradient(nets[0], work, rows)
            heads.sample(outputs, p, sizes, log_std, noise[start:end], chosen)
        heads.log_prob(outputs, sizes, log_std, chosen, logp[start:end])
        if nets[1, 0, INPUTS] > nets[0, 0, INPUTS]:
            load_inputs(nets[1], obs[start:end], normalizer, settings[OBS_LIMIT], work[0])
        values = forward(nets[1], vectors[_WEIGHTS], vectors[_WEIGHTS + 1], relu, work, rows)
        for row in range(rows):
            value[start + row] = values[0, row]


@kernel(f"UniTuple(f8, 5)({_MODEL}, {_OBS}, {_F2}, {', '.join([_F1] * 6)}, f8[::1], {_F1})")
def gradient(
    nets: Any,
    sizes: Any,
    vectors: Any,
    work: Any,
    lines: Any,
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
    """TorchBackend.gradient, with the `objective` of `losses`. Returns the loss sums."""
    weights, d_flipped, relu = vectors[_WEIGHTS], vectors[_GRADIENT], settings[IS_RELU] > 0
    log_std, d_log_std = _log_std(weights, settings), _log_std(out, settings)
    policy_loss = value_loss = entropy = kl = beyond = 0.0
    out[:] = 0
    for start in range(0, len(obs), BLOCK):
        block = slice(start, min(start + BLOCK, len(obs)))
        legal, chosen, behaviour = mask[block], action[block], old_logp[block]
        rows, weight = len(chosen), importance[block]
        logp, d_logp, d_entropy = lines[3][:rows], lines[4][:rows], lines[5][:rows]
        load_inputs(nets[0], obs[block], normalizer, settings[OBS_LIMIT], work[0])

        proximal = stored_proximal[block] if objective[PROXIMAL] == STORED else behaviour
        if objective[PROXIMAL] == AVERAGE:
            proximal = lines[6][:rows]
            outputs = _policy(nets, sizes, vectors, i64(_PROXIMAL), work, lines, relu, legal, rows)
            heads.log_prob(outputs, sizes, _log_std(vectors[_PROXIMAL], settings), chosen, proximal)
        outputs = _policy(nets, sizes, vectors, i64(_WEIGHTS), work, lines, relu, legal, rows)
        heads.log_prob(outputs, sizes, log_std, chosen, logp)
        sums = losses.surrogate(
            logp, proximal, behaviour, advantage[block], objective, d_logp, lines
        )
        policy_loss, kl, beyond = policy_loss + sums[0], kl + sums[1], beyond + sums[2]
        d_entropy[:] = 1
        _scale_(d_logp, f32(1), weight)
        _scale_(d_entropy, f32(-objective[ENT_COEF]), weight)
        d_outputs = output_gradient(nets[0], work, rows)
        entropy += heads.backward_(
            outputs, d_outputs, sizes, log_std, chosen, d_logp, d_entropy, d_log_std, lines
        )
        backward(nets[0], weights, relu, work, rows, out, d_flipped)

        if nets[1, 0, INPUTS] > nets[0, 0, INPUTS]:
            load_inputs(nets[1], obs[block], normalizer, settings[OBS_LIMIT], work[0])
        value = forward(nets[1], weights, vectors[_WEIGHTS + 1], relu, work, rows)[0]
        d_value = output_gradient(nets[1], work, rows)[0][:rows]
        value_loss += losses.value_error(
            value, target[block], old_value[block], objective, d_value, lines
        )
        _scale_(d_value, f32(objective[VF_COEF]), weight)
        backward(nets[1], weights, relu, work, rows, out, d_flipped)
    for net in nets:
        finish_backward(net, out, d_flipped)
    return policy_loss, value_loss, entropy, kl, beyond


@kernel("void(i8[:, :, ::1], f4[:, ::1], b1)")
def refresh(nets: Any, vectors: Any, proximal_too: bool) -> None:
    """Bring the transposed copies up to date."""
    for net in nets:
        flip_weights(net, vectors[_WEIGHTS], vectors[_WEIGHTS + 1])
    if proximal_too:
        flip_weights(nets[0], vectors[_PROXIMAL], vectors[_PROXIMAL + 1])


@kernel(f"f8(i8[:, :, ::1], {_F2}, f8[::1], {_F1}, f8, f4, f4, f8, f4, f4)")
def apply(
    nets: Any,
    vectors: Any,
    settings: Any,
    total: Any,
    count: float,
    step_size: float,
    epsilon: float,
    max_norm: float,
    kept: float,
    ewma_share: float,
) -> float:
    """TorchBackend.apply: clip_grad_norm_, then torch.optim.AdamW, then the moving average."""
    length = norm(total) / count
    if not math.isfinite(length):
        return length
    scale = f32(min(1.0, max_norm / (length + 1e-6)) / count)
    weights, mean, square = vectors[_WEIGHTS], vectors[_MEAN], vectors[_SQUARE]
    for i in range(len(total)):
        g = total[i] * scale
        mean[i] += f32(1 - ADAM_BETAS[0]) * (g - mean[i])
        square[i] += f32(1 - ADAM_BETAS[1]) * (g * g - square[i])
        weights[i] = kept * weights[i] - step_size * mean[i] / (np.sqrt(square[i]) + epsilon)
    log_std = _log_std(weights, settings)
    for i in range(len(log_std)):
        log_std[i] = clamp(log_std[i], LOG_STD_BOUNDS[0], LOG_STD_BOUNDS[1])
    if ewma_share > 0:
        proximal = vectors[_PROXIMAL]
        for i in range(len(total)):
            proximal[i] += ewma_share * (weights[i] - proximal[i])
    refresh(nets, vectors, ewma_share > 0)
    return length
