"""Where the two-MLP policy's tensors lie in the flat weight vector, and how they start.

Names and order are those of `ActorCritic`, so either backend reads the other's weights.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ppo_mpi.functional.streams import stream
from ppo_mpi.models.network import Network
from ppo_mpi.models.spec import ModelSpec

HIDDEN_GAIN, POLICY_GAIN, VALUE_GAIN = math.sqrt(2), 0.01, 1.0


def is_two_mlps(network: Network) -> bool:
    return network.parts().keys() <= {"dual", "tanh", "relu", "gaussian head"}


class Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int
    gain: float
    start: int  # of the [outputs, inputs] weight; the bias follows it

    @property
    def bias_start(self) -> int:
        return self.start + self.inputs * self.outputs


class MlpLayout:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self.size = spec, 0
        network = spec.network
        torsos = {"trunk": network.policy, "value_trunk": network.value or network.policy}
        widths = {name: [torso.reads.features, *torso.hidden] for name, torso in torsos.items()}
        self.policy, self.value = (
            [
                self._layer(f"{trunk}.encoder.vector.{2 * depth}", inputs, outputs, HIDDEN_GAIN)
                for depth, (inputs, outputs) in enumerate(pairwise(widths[trunk]))
            ]
            for trunk in torsos
        )
        action = spec.codecs.action
        *_, policy_width = widths["trunk"]
        self.policy.append(self._layer("policy_head", policy_width, action.outputs, POLICY_GAIN))
        self.value.append(self._layer("value_head", widths["value_trunk"][-1], 1, VALUE_GAIN))
        self.log_std = slice(self.size, self.size + action.continuous)
        self.size += action.continuous

    def views(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        views = {}
        for layer in self.policy + self.value:
            weight = flat[layer.start : layer.bias_start].reshape(layer.outputs, layer.inputs)
            views[f"{layer.name}.weight"] = weight
            views[f"{layer.name}.bias"] = flat[layer.bias_start :][: layer.outputs]
        return views | {"distribution.log_std": flat[self.log_std]}

    def initial_weights(self) -> np.ndarray:
        flat, rng = np.zeros(self.size, np.float32), stream(self._spec.config.seed, "weights")
        for layer in self.policy + self.value:
            weight = layer.gain * _orthogonal(rng, layer.outputs, layer.inputs)
            flat[layer.start : layer.bias_start] = weight.ravel()
        flat[self.log_std] = self._spec.config.log_std
        return flat

    def _layer(self, name: str, inputs: int, outputs: int, gain: float) -> Layer:
        layer = Layer(name, inputs, outputs, gain, self.size)
        self.size = layer.bias_start + outputs
        return layer


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
