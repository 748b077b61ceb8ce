"""A policy's network, described without torch and with no environment at hand.

A `ModelSpec` is all that is needed to build it again. For vector observations, a `Graph` lists its
layers and where their tensors lie in the flat vector. Names and order there are those of
`ActorCritic`, so either backend reads the other's weights.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ppo_mpi.base.encoding import decode, encode
from ppo_mpi.base.streams import stream
from ppo_mpi.config.files import storable
from ppo_mpi.config.options import OPTIONS, Config
from ppo_mpi.config.sharing import revealed, shareable
from ppo_mpi.config.values import read_options
from ppo_mpi.nets.codecs import Codecs, ObservationCodec
from ppo_mpi.nets.spaces import space_from_json, space_to_json

_STORED = [name for name, option in OPTIONS.items() if option.builds]
HIDDEN_GAIN, POLICY_GAIN, VALUE_GAIN = math.sqrt(2), 0.01, 1.0
LAYER_NORM_EPSILON = 1e-5
CONVOLUTION_CHANNELS, _PATCH_SIDE = 16, 3
LOG_STD = "distribution.log_std"
LOG_STD_BOUNDS = (-10.0, 1.0)
_GAINS = {"policy_head": POLICY_GAIN, "value_head": VALUE_GAIN, "auxiliary_head": VALUE_GAIN}

Shapes = dict[str, tuple[int, ...]]
# An encoder's features, or the policy outputs and the value of a model with its own heads.
Encoded = tuple["Node", ...]


class Convolved(NamedTuple):
    """An image that lies in the vector."""

    span: tuple[int, int]
    # [patches, their values]: columns of the vector.
    patches: np.ndarray
    scale: float


class Torso(NamedTuple):
    """What the policy's trunk and the value's may differ in."""

    reads: ObservationCodec
    hidden: tuple[int, ...]
    # Of the small encoder. It takes these in place of their columns, and the dense layers follow.
    convolved: tuple[Convolved, ...] = ()

    @property
    def plain_columns(self) -> list[tuple[int, int]]:
        """The spans that reach the dense layers as they are."""
        edges = [0, *(edge for own in self.convolved for edge in own.span), self.reads.features]
        return [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]

    @property
    def dense_inputs(self) -> int:
        plain = sum(stop - start for start, stop in self.plain_columns)
        return plain + CONVOLUTION_CHANNELS * sum(len(own.patches) for own in self.convolved)


@dataclass(frozen=True)
class ModelSpec:
    config: Config
    codecs: Codecs
    masked: bool = False

    @property
    def sharing(self) -> str:
        """`networks`, never "auto". "detached" shares the trunk, but not the value's gradient."""
        config = self.config
        if config.networks != "auto":
            return config.networks
        sizes_critic = config.value_hidden is not None and not config.model
        has_own_critic = config.critic_keys or sizes_critic
        if (self.codecs.observation.has_images or config.model) and not has_own_critic:
            return "detached" if config.has_auxiliary_phase else "shared"
        return "dual"

    @cached_property
    def torsos(self) -> dict[str, Torso]:
        """By the name of their trunk. With only one, the value head reads the policy's."""
        config, observation = self.config, self.codecs.observation
        torsos = {"trunk": self._torso(observation.of_policy, config.hidden)}
        if self.sharing == "dual":
            hidden = config.hidden if config.value_hidden is None else config.value_hidden
            torsos["value_trunk"] = self._torso(observation, hidden)
        return torsos

    @property
    def pooled_columns(self) -> list[np.ndarray]:
        """Of each image in the vector, [pixels, channels]. A convolution needs all pixels alike."""
        images = self.codecs.observation.flat_images.items()
        return [image.columns(start).reshape(-1, image.shape[2]) for start, image in images]

    def _torso(self, reads: ObservationCodec, hidden: tuple[int, ...]) -> Torso:
        convolved = []
        for start, image in reads.flat_images.items():
            sides = tuple(min(_PATCH_SIDE, side) for side in image.shape[:2])
            squares = sliding_window_view(image.columns(start), sides, (0, 1))
            patches = squares.reshape(-1, squares[0, 0].size)
            scale = 1.0 if self.config.normalize_obs else image.scale
            convolved.append(Convolved((start, start + image.size), patches, scale))
        return Torso(reads, hidden, tuple(convolved))

    @property
    def has_bound_loss(self) -> bool:
        return bool(self.config.bound_coef) and self.codecs.action.is_clipped

    @property
    def has_user_code(self) -> bool:
        return bool(self.config.model) or self.config.has_user_distribution

    @cached_property
    def stored(self) -> dict[str, Any]:
        options = shareable(storable({name: getattr(self.config, name) for name in _STORED}))
        return {
            "options": encode(options, {}),
            "observation_space": space_to_json(self.codecs.observation.space),
            "action_space": space_to_json(self.codecs.action.space),
            "masked": self.masked,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any], **given: Any) -> "ModelSpec":
        config = replace(Config(), **read_options(revealed(decode(saved["options"], {})) | given))
        seen, actions = (
            space_from_json(saved[f"{role}_space"]) for role in ("observation", "action")
        )
        return cls(config, Codecs.of(seen, actions, config), saved["masked"])


@dataclass(frozen=True, eq=False)
class Node:
    """A layer's output, [rows, width]."""

    kind: str
    width: int
    inputs: tuple["Node", ...] = ()
    # The names of its trained tensors, with None for one that it does without.
    weights: tuple[str | None, ...] = ()
    settings: tuple[Any, ...] = ()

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
    values: Node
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
    config, action = spec.config, spec.codecs.action
    builder = _Builder(config, obs or observations(spec))
    ends = [
        builder.trunk(name, torso, encoded[name] if encoded else None)
        for name, torso in spec.torsos.items()
    ]
    is_beta = config.distribution == "beta"
    if len(ends[0]) == 2:
        outputs, auxiliary, value, features = *ends[0], ends[-1][1], None
    else:
        (features,), (value_features,), auxiliary = ends[0], ends[-1], None
        width = action.outputs + is_beta * action.continuous
        outputs = builder.linear("policy_head", features, width)
        if spec.sharing == "detached":
            value_features = Node("detach", features.width, (features,))
        value = builder.linear("value_head", value_features, config.value_outputs)
        if config.has_auxiliary_phase:
            head = "auxiliary_head" if spec.sharing == "dual" else "value_head"
            auxiliary = builder.linear(head, features, 1)
    shapes = builder.shapes | {LOG_STD: (0 if is_beta else action.continuous,)}
    return Graph(outputs, value, auxiliary, features, shapes, builder.memory_size)


class _Builder:
    def __init__(self, config: Config, obs: Node) -> None:
        self._config, self._obs, self.memory_size = config, obs, 0
        self.shapes: Shapes = {}

    def linear(self, name: str, x: Node, width: int) -> Node:
        tensors = {f"{name}.weight": (width, x.width), f"{name}.bias": (width,)}
        return Node("linear", width, (x,), self._declared(tensors))

    def trunk(self, name: str, torso: Torso, encoded: Encoded | None) -> Encoded:
        encoded = encoded or (self._encoder(f"{name}.encoder", torso),)
        if not (kind := self._config.recurrent):
            return encoded
        (x,), size, start = encoded, self._config.memory_size, self.memory_size
        gates = size * (4 if kind == "lstm" else 3)
        tensors = {"weight_ih": (gates, x.width), "weight_hh": (gates, size)}
        named = tensors | {"bias_ih": (gates,), "bias_hh": (gates,)}
        names = self._declared({f"{name}.memory.cell.{key}": named[key] for key in named})
        self.memory_size += size * (2 if kind == "lstm" else 1)
        driven = Node("linear", gates, (x,), names[::2])
        return (Node("cell", size, (driven,), names[1::2], (start, self.memory_size)),)

    def _encoder(self, name: str, torso: Torso) -> Node:
        parts = [self._obs.columns(*span) for span in torso.plain_columns]
        for index, (_, patches, scale) in enumerate(torso.convolved):
            layer, (count, size) = f"{name}.convolutions.{index}", patches.shape
            tensors = {"weight": (CONVOLUTION_CHANNELS, size), "bias": (CONVOLUTION_CHANNELS,)}
            names = self._declared({f"{layer}.{key}": shape for key, shape in tensors.items()})
            width = count * CONVOLUTION_CHANNELS
            x = Node("convolution", width, (self._obs,), names, (patches, scale))
            parts.append(Node("relu", width, (x,)))
        x = Node("concatenate", torso.dense_inputs, tuple(parts)) if parts[1:] else parts[0]
        return self._mlp(f"{name}.vector", x, torso.hidden)

    def _mlp(self, name: str, x: Node, hidden: tuple[int, ...]) -> Node:
        config = self._config
        for depth, width in enumerate(hidden):
            index = depth * (3 if config.layer_norm else 2)
            x = self.linear(f"{name}.{index}", x, width)
            if config.layer_norm:
                tensors: Shapes = {f"{name}.{index + 1}.{k}": (width,) for k in ("weight", "bias")}
                x = Node("layer_norm", width, (x,), self._declared(tensors), (LAYER_NORM_EPSILON,))
            x = Node(config.activation, width, (x,))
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
    for end in filter(None, [graph.outputs, graph.values, graph.auxiliary_value]):
        for node in (node for node in end.upstream(seen) if node.weights):
            name, (weight, bias) = str(node.weights[0]), (tensors[str(n)] for n in node.weights)
            gain = 1.0 if ".memory." in name else _GAINS.get(name.partition(".")[0], HIDDEN_GAIN)
            if not weight.any():  # the auxiliary value may share the value's head
                weight[:] = gain * _orthogonal(rng, *weight.shape) if weight.ndim == 2 else 1
            if node.kind == "cell":  # as in `Memory`
                bias[node.width : 2 * node.width] = 1
    return tensors


def uniform_layers(tensors: dict[str, np.ndarray], seed: int) -> dict[str, np.ndarray]:
    """Linear and convolutional layers as torch draws them: within ±1/√(inputs), biases too."""
    rng, drawn = stream(seed, "uniform weights"), {}
    for name in sorted(n for n in tensors if n.endswith(".weight") and tensors[n].ndim > 1):
        bound = 1 / math.sqrt(tensors[name][0].size)
        for part in name, f"{name.removesuffix('weight')}bias":
            drawn[part] = rng.uniform(-bound, bound, tensors[part].shape).astype(np.float32)
    return tensors | drawn


def _orthogonal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))
    return q if rows >= columns else q.T
