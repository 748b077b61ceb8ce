"""Hold an ONNX file, run in onnxruntime, to `Policy.predict`."""

import copy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from ppo_mpi.base.moments import Moments
from ppo_mpi.base.streams import stream
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.nets.observations import MASK_KEY
from ppo_mpi.nets.spaces import leaves, nest, pick
from ppo_mpi.policy import Policy
from ppo_mpi.tools.onnx_graph import NEXT_STATE, STATE, Ports

# Neither is the size that the graph is traced with.
_BATCH_SIZES, _STEPS = (1, 33), 3
# As a share of the action's scale plus its size.
_TOLERANCE = 1e-3
# Rounding may settle a tie between two choices the other way.
_TIE_SHARE = 0.01


class Agreement(NamedTuple):
    observations: int
    differing_choices: int
    largest_difference: float


class Samples:
    """Random inputs, spread like those of training where the policy knows their moments."""

    def __init__(self, spec: ModelSpec, ports: Ports, moments: Moments) -> None:
        self._spec, self._ports, self._rng = spec, ports, stream(0, "export")
        codec = spec.codecs.observation.of_policy
        self._spaces = dict(leaves(copy.deepcopy(codec.space), "observation"))
        for space in self._spaces.values():
            space.seed(int(self._rng.integers(2**31)))
        known = codec.vectors if moments.weight else []
        self._moments = {
            x.path: (moments.mean[x.columns], moments.deviation[x.columns]) for x in known
        }

    def draw(self, count: int) -> dict[str, np.ndarray]:
        ports = self._ports
        inputs = {name: self._leaf(path, count) for name, path in ports.observations.items()}
        if ports.takes_mask:
            inputs[MASK_KEY] = self._mask(count)
        elif self._spec.codecs.observation.has_mask:
            mask, stack = self._mask(count), self._spec.config.frame_stack
            for name in (n for n, path in ports.observations.items() if path[0] == MASK_KEY):
                frames = inputs[name].reshape(count, stack, -1)
                frames[:, -1], mask = np.split(mask, [frames.shape[2]], axis=1)
        if ports.state_size:
            inputs[STATE] = np.zeros((count, ports.state_size), np.float32)
        return inputs

    def _leaf(self, path: Any, count: int) -> np.ndarray:
        space = self._spaces[path]
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            return np.array([space.sample() for _ in range(count)], space.dtype)
        mean, deviation = self._moments.get(path, (0, 1))
        values = mean + deviation * self._rng.standard_normal((count, space.low.size))
        return values.reshape(count, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def _mask(self, count: int) -> np.ndarray:
        draws = [self._rng.random((count, size)) for size in self._spec.codecs.action.sizes]
        return np.concatenate([(d > 0.5) | (d == d.max(1, keepdims=True)) for d in draws], axis=1)


def check_export(
    session: Any, policy: Policy, spec: ModelSpec, ports: Ports, samples: Samples
) -> Agreement:
    """Several steps in a row, so that a recurrent policy's state is checked too."""
    choices = differing = 0
    largest = worst_share = 0.0
    for count in _BATCH_SIZES:
        policy.reset()
        carried: dict[str, np.ndarray] = {}
        for _ in range(_STEPS):
            inputs = samples.draw(count) | carried
            outputs = dict(zip(ports.outputs, session.run(ports.outputs, inputs), strict=True))
            carried = {STATE: outputs[NEXT_STATE]} if ports.state_size else {}
            by_path = {path: inputs[name] for name, path in ports.observations.items()}
            observation = nest(policy.observation_space, by_path.__getitem__)
            expected = policy.predict(observation, action_mask=inputs.get(MASK_KEY))
            for name, path in ports.actions.items():
                found, wanted = outputs[name], pick(expected, path)
                if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
                    raise _disagrees(f"{name} is {found.dtype} of shape {found.shape}")
                scale = spec.codecs.action.leaves[path].scale
                if scale is None:
                    choices += found.size
                    differing += int((found != wanted).sum())
                    continue
                gap = np.nan_to_num(np.abs(found.astype(float) - wanted), nan=np.inf)
                size = scale.reshape(wanted.shape[1:]) + np.abs(wanted) + 1e-30
                largest = max(largest, float(gap.max(initial=0)))
                worst_share = max(worst_share, float((gap / size).max(initial=0)))
    if differing > _TIE_SHARE * choices:
        raise _disagrees(f"{differing} of {choices} discrete choices differ")
    if worst_share > _TOLERANCE:
        raise _disagrees(f"actions differ by up to {largest:.3g}")
    return Agreement(_STEPS * sum(_BATCH_SIZES), differing, largest)


def _disagrees(how: str) -> UsageError:
    return UsageError(
        f"In onnxruntime the graph disagrees with load_policy: {how}. Nothing was written. A model "
        "that draws random numbers, or keeps state of its own, cannot be exported."
    )
