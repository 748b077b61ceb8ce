"""A network on vectors as a graph of layers, and where its tensors lie in the flat vector.

It needs no torch. Names and order are those of `ActorCritic`, so either backend reads the other's
weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from ppo_mpi.base.streams import stream
from ppo_mpi.nets.network import ModelSpec, Torso

HIDDEN_GAIN, POLICY_GAIN, VALUE_GAIN = math.sqrt(2), 0.01, 1.0
LAYER_NORM_EPSILON = 1e-5
LOG_STD = "distribution.log_std"
_GAINS = {"policy_head": POLICY_GAIN, "value_head": VALUE_GAIN, "auxiliary_head": VALUE_GAIN}

Shapes = dict[str, tuple[int, ...]]
# A torso's features, or the policy outputs and the value of a model with its own heads.
Encoded = tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Node:
    """A layer's output, [rows, width]."""

    kind: str
    width: int
    inputs: tuple["Node", ...] = ()
    # The names of its trained tensors, with None for one that it does without.
    weights: tuple[str | None, ...] = ()
    settings: tuple[float, ...] = ()

    def columns(self, start: int, stop: int) -> "Node":
        if stop - start == self.width:
            return self
        return Node("columns", stop - start, (self,), settings=(start, stop))

    def upstream(self, seen: set["Node"]) -> Iterator["Node"]:
        """Those that it depends on and then itself, but for any that were `seen`."""
        waiting = [self]
        while waiting:
            if unseen := [node for node in waiting[-1].inputs if node not in seen]:
                waiting.append(unseen[0])
            elif (node := waiting.pop()) not in seen:
                seen.add(node)
                yield node


@dataclass(frozen=True)
class Graph:
    outputs: Node
    value: Node
    # As in `actor_critic.Outputs`.
    auxiliary_value: Node | None
    features: Node | None
    # Of every trained tensor, in the order of the flat vector.
    shapes: Shapes
    memory_size: int

    @cached_property
    def starts(self) -> dict[str, int]:
        sizes = map(math.prod, self.shapes.values())
        return dict(zip(self.shapes, accumulate(sizes, initial=0), strict=False))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def views(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        return {
            name: flat[self.starts[name] :][: math.prod(shape)].reshape(shape)
            for name, shape in self.shapes.items()
        }


def observations(spec: ModelSpec) -> Node:
    return Node("observations", spec.codecs.observation.features)


def graph_of(
    spec: ModelSpec, encoded: dict[str, Encoded] | None = None, obs: Node | None = None
) -> Graph:
    """`encoded` is what a user's model makes of `obs`, by trunk. `shapes` lacks its tensors."""
    network, action, builder = spec.network, spec.codecs.action, _Builder(obs or observations(spec))
    torsos = {"trunk": network.policy, "value_trunk": network.value}
    ends = [
        builder.trunk(name, torso, encoded[name] if encoded else None)
        for name, torso in torsos.items()
        if torso
    ]
    is_beta = network.distribution == "beta"
    if len(ends[0]) == 2:
        outputs, auxiliary, value, features = *ends[0], ends[-1][1], None
    else:
        (features,), (value_features,), auxiliary = ends[0], ends[-1], None
        outputs = builder.linear(
            "policy_head", features, action.outputs + is_beta * action.continuous
        )
        if network.sharing == "detached":
            value_features = Node("detach", features.width, (features,))
        value = builder.linear("value_head", value_features, 1)
        if network.auxiliary_value:
            auxiliary = builder.linear(
                "auxiliary_head" if network.value else "value_head", features, 1
            )
    shapes = builder.shapes | {LOG_STD: (0 if is_beta else action.continuous,)}
    return Graph(outputs, value, auxiliary, features, shapes, builder.memory_size)


class _Builder:
    def __init__(self, obs: Node) -> None:
        self._obs, self.memory_size = obs, 0
        self.shapes: Shapes = {}

    def linear(self, name: str, x: Node, width: int) -> Node:
        tensors = {f"{name}.weight": (width, x.width), f"{name}.bias": (width,)}
        return Node("linear", width, (x,), self._declared(tensors))

    def trunk(self, name: str, torso: Torso, encoded: Encoded | None) -> Encoded:
        encoded = encoded or (self._mlp(f"{name}.encoder.vector", torso),)
        if not torso.cell:
            return encoded
        (x,), (kind, size), start = encoded, torso.cell, self.memory_size
        gates = size * (4 if kind == "lstm" else 3)
        tensors = {"weight_ih": (gates, x.width), "weight_hh": (gates, size)}
        named = tensors | {"bias_ih": (gates,), "bias_hh": (gates,)}
        names = self._declared({f"{name}.memory.cell.{key}": named[key] for key in named})
        self.memory_size += size * (2 if kind == "lstm" else 1)
        driven = Node("linear", gates, (x,), names[::2])
        return (Node("cell", size, (driven,), names[1::2], (start, self.memory_size)),)

    def _mlp(self, name: str, torso: Torso) -> Node:
        x = self._obs.columns(0, torso.reads.features)
        for depth, width in enumerate(torso.hidden):
            index = depth * (3 if torso.layer_norm else 2)
            x = self.linear(f"{name}.{index}", x, width)
            if torso.layer_norm:
                names = self._declared(
                    {f"{name}.{index + 1}.{k}": (width,) for k in ("weight", "bias")}
                )
                x = Node("layer_norm", width, (x,), names, (LAYER_NORM_EPSILON,))
            x = Node(torso.activation, width, (x,))
        return x

    def _declared(self, shapes: Shapes) -> tuple[str, ...]:
        self.shapes |= shapes
        return tuple(shapes)


def initial_tensors(spec: ModelSpec) -> dict[str, np.ndarray]:
    """Of the built-in network on vectors, drawn without torch so that both backends have them."""
    graph, rng = graph_of(spec), stream(spec.config.seed, "weights")
    tensors = graph.views(np.zeros(graph.size, np.float32))
    tensors[LOG_STD][:] = spec.config.log_std
    seen: set[Node] = set()
    for end in filter(None, [graph.outputs, graph.value, graph.auxiliary_value]):
        for node in (node for node in end.upstream(seen) if node.weights):
            name, (weight, bias) = str(node.weights[0]), (tensors[str(n)] for n in node.weights)
            gain = 1.0 if ".memory." in name else _GAINS.get(name.partition(".")[0], HIDDEN_GAIN)
            if not weight.any():  # the auxiliary value may share the value's head
                weight[:] = gain * _orthogonal(rng, *weight.shape) if weight.ndim == 2 else 1
            if node.kind == "cell":  # as in `Memory`
                bias[node.width : 2 * node.width] = 1
    return tensors


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
