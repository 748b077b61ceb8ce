"""A Stable-Baselines3 model as a policy of this run, which gives the same outputs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.base.encoding import Arrays, encode
from ppo_mpi.base.messages import log
from ppo_mpi.base.moments import Moments
from ppo_mpi.config.options import Config
from ppo_mpi.config.sb3_model import Input, Sb3Model
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.codecs import ActionCodec, ObservationCodec, VectorLeaf
from ppo_mpi.nets.network import LOG_STD, LOG_STD_BOUNDS, ModelSpec
from ppo_mpi.tasks.policy_file import StoredPolicy


def with_its_frames(config: Config, model: Sb3Model, seen: ObservationCodec) -> Config:
    """Stack frames as VecFrameStack did, if the model's observation space shows that it did."""
    if not (pairs := _paired(model, seen)):
        return config
    frames = [leaf.space.shape[config.frame_stack > 1 :] for _, leaf in pairs]
    counts = {_frames_in(theirs, frame) for (theirs, _), frame in zip(pairs, frames, strict=True)}
    if len(counts) > 1 or (count := counts.pop()) == 1 or config.frame_stack not in (1, count):
        return config
    padding: tuple[float, ...] = (0.0,)
    first = pairs[0][0]
    if first.moments.weight and first.moments.mean.shape == frames[0]:
        # VecNormalize came first, so the zeros were standardised ones.
        means = {leaf.path: theirs.moments.mean.ravel().tolist() for theirs, leaf in pairs}
        padding = tuple(mean for leaf in seen.vectors for mean in means[leaf.path])
    log.info(f"The model reads {count} frames, which are stacked and padded as by VecFrameStack.")
    return replace(config, frame_stack=count, frame_padding=config.frame_padding or padding)


def _frames_in(theirs: Input, frame: tuple[int, ...]) -> int:
    """VecFrameStack joins frames along one axis, and repeats each of the bounds along it."""
    if theirs.bounds is None or theirs.bounds.ndim != len(frame) + 1 or not frame:
        return 1
    count = theirs.bounds[0].size // np.prod(frame)
    for bounds in [theirs.bounds, *[np.moveaxis(theirs.bounds, 1, -1)] * theirs.is_pixels]:
        for axis in (-1, 1) if count else ():
            one = bounds.take(range(0, bounds.shape[axis], count), axis)
            if one.shape[1:] == frame and np.array_equal(one.repeat(count, axis), bounds):
                return int(count)
    return 1


def as_stored_policy(model: Sb3Model, spec: ModelSpec, drawn: Arrays) -> StoredPolicy:
    """What the model lacks, such as a gSDE model's deviation, stays as this run has `drawn` it."""
    seen, path = spec.codecs.observation, Path(str(spec.config.warm_start))
    order, scale = _columns(model, seen)
    policy, value = (
        [((layers[0][0] * scale)[:, order], layers[0][1]), *layers[1:]]
        for layers in (model.policy, model.value)
    )
    tensors = drawn | _policy_head(model, *policy[-1], spec.codecs.action, path)
    for trunk, layers in ("trunk", policy), ("value_trunk", value):
        for depth, layer in enumerate(layers[:-1]):
            tensors |= layer_tensors(f"{trunk}.encoder.vector.{2 * depth}", *layer)
    tensors |= layer_tensors("value_head", *value[-1])
    moments = model.observations
    if moments.weight:
        moments = Moments(moments.weight, moments.mean[order], moments.variance[order])
        log.info(f"The statistics of its VecNormalize are taken from {model.statistics_file}.")
    options = spec.stored["options"] | encode(model.options, {})
    return StoredPolicy(tensors, spec.stored | {"options": options}, moments, model.returns)


def _paired(model: Sb3Model, seen: ObservationCodec) -> list[tuple[Input, VectorLeaf]]:
    """In the model's order. Empty if the parts are not the same, as when one side is flattened."""
    ours = {"/".join(map(str, leaf.path)): leaf for leaf in seen.vectors}
    if ours.keys() != model.inputs.keys():
        return []
    return [(theirs, ours[key]) for key, theirs in model.inputs.items()]


def _columns(model: Sb3Model, seen: ObservationCodec) -> tuple[Any, Any]:
    """Which of the model's inputs each of our features is; and the factor on each of its inputs."""
    pairs = _paired(model, seen)
    if not pairs or seen.features != model.policy[0][0].shape[1]:
        return slice(None), 1
    parts = [_as_laid_out(theirs, leaf) for theirs, leaf in pairs]
    factors = [1 / 255 if theirs.is_pixels else 1 for theirs, _ in pairs]
    return np.argsort(np.concatenate(parts)), np.repeat(factors, list(map(len, parts)))


def _as_laid_out(theirs: Input, leaf: VectorLeaf) -> np.ndarray:
    """The leaf's columns in the model's order. We stack frames along a new first axis."""
    columns = np.arange(leaf.columns.start, leaf.columns.stop)
    if theirs.bounds is None or leaf.shift is not None:
        return columns
    layouts = [ours := columns.reshape(leaf.space.shape)]
    if ours.ndim > 1:
        layouts += [np.concatenate(ours, axis) for axis in (-1, 0)]
    if theirs.is_pixels:  # VecTransposeImage moves the channels to the front
        layouts += [np.moveaxis(layout, -1, 0) for layout in layouts]
    return next((it for it in layouts if it.shape == theirs.bounds.shape[1:]), columns).ravel()


def _policy_head(
    model: Sb3Model, weight: np.ndarray, bias: np.ndarray, action: ActionCodec, path: Path
) -> Arrays:
    if model.actions == "MultiBinary":  # one logit for each bit there, and one for each value here
        weight, bias = (np.insert(part, range(len(part)), 0, axis=0) for part in (weight, bias))
    if model.actions != type(action.space).__name__ or len(bias) != action.outputs:
        raise UsageError(
            f"warm_start={path} has a {model.actions} action space with {len(bias)} outputs, and "
            f"this environment has {action.space}. Name the model's own with --env."
        )
    if not action.continuous:
        return layer_tensors("policy_head", weight, bias)
    # There an action is in the environment's units. Here ±1 means the bounds.
    leaf = action.leaves[()]
    scale = np.where(np.asarray(leaf.scale) > 0, np.asarray(leaf.scale), 1)
    tensors = layer_tensors("policy_head", weight / scale[:, None], (bias - leaf.offset) / scale)
    if model.log_std is None:
        log.warning(f"{path} explored by gSDE, which has no counterpart. Its noise starts anew.")
        return tensors
    log_std = (model.log_std - np.log(scale)).astype(np.float32)
    tensors[LOG_STD] = log_std.clip(*LOG_STD_BOUNDS)
    if (log_std > tensors[LOG_STD]).any():
        log.warning(f"The noise of {path} is far wider than its actions' range, and is narrowed.")
    return tensors


def layer_tensors(layer: str, weight: np.ndarray, bias: np.ndarray) -> Arrays:
    return {f"{layer}.weight": weight.astype(np.float32), f"{layer}.bias": bias.astype(np.float32)}
