"""Recognise a user's model as a Graph, by watching the torch functions that it calls.

It is the calls that count and not the classes, so a subclass with another `forward` is seen for
what it does. Whatever might not repeat in just that way is an Obstacle.
"""

import inspect
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ppo_mpi.base.generators import Generators
from ppo_mpi.nets.backend import Obstacle
from ppo_mpi.nets.network import Encoded, Node

_QUERIES = {"shape", "size", "ndim", "dim", "len", "numel", "dtype", "device", "is_cuda"}
# These only select or rearrange values. What they do is found by calling them on indices.
_VIEWS = {"getitem", "narrow", "select", "chunk", "split", "unbind", "contiguous", "clone"}
_VIEWS |= {"reshape", "view", "flatten", "unflatten", "squeeze", "unsqueeze", "float", "to"}
_HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"


def check_no_hooks(module: nn.Module) -> None:
    for name, layer in module.named_modules():
        owners: list[tuple[Any, str]] = [(layer, "_"), (nn.modules.module, "_global_")]
        owners += [(parameter, "_") for parameter in layer.parameters(recurse=False)]
        if any(
            getattr(owner, prefix + hooks, None) for owner, prefix in owners for hooks in _HOOKS
        ):
            raise Obstacle(f"{_title(name, layer)} has a hook")


def trace(encoder: nn.Module, obs: Node, names: dict[int, str]) -> Encoded:
    """`names` has the trained tensors, by id. Acting and learning must call the same functions."""
    layers = {id(layer): _title(name, layer) for name, layer in encoder.named_modules()}
    check_no_hooks(encoder)
    found = []
    for rows, learns in (1, False), (257, True):
        watched = [(layer, _contents(layer)) for layer in encoder.modules()]
        recorder = _Recorder(rows, learns, names, layers)
        with torch.set_grad_enabled(learns):
            found.append(recorder.watch(encoder, obs))
        for layer, before in watched:
            if list(map(id, before)) != list(map(id, _contents(layer))):
                raise Obstacle(f"{layers[id(layer)]} changes its attributes as it runs")
        if recorder.keeps_a_tensor():
            raise Obstacle("forward keeps a tensor for later")
    if structure(found[0]) != structure(found[1]):
        raise Obstacle("forward takes another path for another batch")
    return found[1]


def structure(ends: Encoded) -> list[Any]:
    """Equal for graphs that compute the same."""
    seen: set[Node] = set()
    order = {node: i for i, node in enumerate(n for end in ends for n in end.upstream(seen))}
    layers = [(n.kind, n.weights, n.settings, [order[x] for x in n.inputs]) for n in order]
    return [layers, [order[end] for end in ends]]


def _contents(layer: nn.Module) -> list[Any]:
    """Its attributes, and what they hold, such as its hooks and children."""
    own = vars(layer)
    holders = [own, *(v for v in own.values() if isinstance(v, (dict, list, set, deque)))]
    return [item for h in holders for item in (h.values() if isinstance(h, dict) else h)]


def _title(name: str, layer: nn.Module) -> str:
    kind, path = type(layer).__name__, name.rpartition("network")[2].removeprefix(".")
    return f"layer {path} ({kind})" if path else kind


class _Recorder(TorchFunctionMode):
    def __init__(
        self, rows: int, learns: bool, names: dict[int, str], layers: dict[int, str]
    ) -> None:
        super().__init__()
        self._rows, self._learns, self._names, self._layers = rows, learns, names, layers
        # By id. The version tells whether another view has since changed the tensor in place.
        self._known: dict[int, tuple[Node, int, weakref.ref[Tensor]]] = {}
        self._obstacle: str | None = None

    def watch(self, encoder: nn.Module, obs: Node) -> Encoded:
        vector = torch.randn(self._rows, obs.width, generator=torch.Generator())
        self._remember(vector, obs)
        generators = Generators(0)
        try:
            with generators, self:
                output = encoder({"vector": vector})
        except Exception as error:  # the run itself may never have a batch of this size
            raise Obstacle(f"a batch of {self._rows} raises {error!r}") from error
        if self._obstacle:
            raise Obstacle(self._obstacle)
        if not generators.is_untouched:
            raise Obstacle("forward draws random numbers")
        try:
            return tuple(map(self._node, _each(output)))
        except Obstacle:
            raise Obstacle("forward returns what no traced function made") from None

    def keeps_a_tensor(self) -> bool:
        return any(tensor() is not None for *_, tensor in self._known.values())

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "a function").strip("_"), kwargs or {}
        name = function.__self__.__name__ if name == "get" else name  # type: ignore[attr-defined]
        if self._obstacle or name in _QUERIES:
            return function(*args, **kwargs)
        nodes: list[Node] = []
        try:  # first, since the call may change its input
            nodes = list(self._nodes(name, function, args, kwargs))
        except Obstacle as obstacle:
            self._obstacle = f"{self._running_layer()} calls {name}{obstacle}"
        result = function(*args, **kwargs)
        for tensor, node in zip(_each(result), nodes, strict=False):
            self._remember(tensor, node)
        return result

    def _nodes(self, name: str, function: Any, args: Any, kwargs: Any) -> Iterator[Node]:
        if torch.is_grad_enabled() != self._learns or torch.is_autocast_enabled("cpu"):
            raise Obstacle(" with a gradient or a precision of its own")
        if name in _VIEWS and args:
            yield from self._views(function, args[0], args[1:], kwargs)
        elif name in ("tanh", "relu", "silu", "detach") and args:
            yield self._elementwise(name, args[0])
        elif rule := _RULES.get(name):
            try:
                inspect.signature(rule).bind(self, *args, **kwargs)
            except TypeError:
                raise Obstacle(" in another form") from None
            yield rule(self, *args, **kwargs)
        else:
            raise Obstacle("")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Node:
        _require(weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]))
        return Node("linear", len(weight), (self._matrix(x),), self._weights(weight, bias))

    def layer_norm(
        self,
        x: Tensor,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
    ) -> Node:
        node = self._matrix(x)
        _require(tuple(normalized_shape) == (node.width,))
        return Node("layer_norm", node.width, (node,), self._weights(weight, bias), (eps,))

    def elu(self, x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Node:
        _require(alpha == 1, f" with alpha={alpha}")
        return self._elementwise("elu", x)

    def gelu(self, x: Tensor, approximate: str = "none") -> Node:
        _require(approximate == "none", f" with approximate={approximate}")
        return self._elementwise("gelu", x)

    def dropout(self, x: Tensor, p: float, training: bool = True, inplace: bool = False) -> Node:
        _require(not training, " in training mode")
        return self._node(x)

    def add(self, x: Tensor, other: Any) -> Node:
        if isinstance(other, int) and other == 0:  # as `sum` begins
            return self._node(x)
        both = self._node(x), self._node(other)
        _require(x.shape == other.shape)
        return Node("add", both[0].width, both)

    def cat(self, tensors: Any, dim: int = 0) -> Node:
        _require(dim in (1, -1))
        parts = tuple(map(self._matrix, tensors))
        return Node("concatenate", sum(part.width for part in parts), parts)

    def _elementwise(self, kind: str, x: Tensor) -> Node:
        return Node(kind, self._node(x).width, (self._node(x),))

    def _views(self, function: Any, x: Tensor, args: Any, kwargs: Any) -> Iterator[Node]:
        node, indices = self._node(x), torch.arange(x.numel(), dtype=torch.float32)
        whole = indices.view(self._rows, -1)
        result = function(indices.view(x.shape), *args, **kwargs)
        for part in _each(result):
            _require(part.dtype == torch.float32 and part.is_cpu and part.numel() >= self._rows)
            start = int(part.flatten()[0])
            stop = start + part.numel() // self._rows
            _require(torch.equal(part.flatten(), whole[:, start:stop].flatten()))
            yield node.columns(start, stop)

    def _remember(self, tensor: Tensor, node: Node) -> None:
        self._known[id(tensor)] = node, tensor._version, weakref.ref(tensor)

    def _node(self, x: Any) -> Node:
        _require(
            id(x) in self._known and self._known[id(x)][2]() is x, " on a weight or a constant"
        )
        node, version, _ = self._known[id(x)]
        _require(version == x._version, " on a tensor that was changed through another")
        return node

    def _matrix(self, x: Tensor) -> Node:
        node = self._node(x)
        _require(x.shape == (self._rows, node.width), f" on a tensor of {x.ndim} axes")
        return node

    def _weights(self, *tensors: Tensor | None) -> tuple[str | None, ...]:
        trained = all(tensor is None or id(tensor) in self._names for tensor in tensors)
        _require(trained, " with a weight that is frozen, or is no parameter")
        return tuple(None if tensor is None else self._names[id(tensor)] for tensor in tensors)

    def _running_layer(self) -> str:
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self._layers:
            frame = frame.f_back
        return self._layers[id(frame.f_locals["self"])] if frame else "forward"


_RULES: dict[str, Callable[..., Node]] = {
    "linear": _Recorder.linear,
    "layer_norm": _Recorder.layer_norm,
    "elu": _Recorder.elu,
    "gelu": _Recorder.gelu,
    "dropout": _Recorder.dropout,
    **dict.fromkeys(("add", "radd"), _Recorder.add),
    **dict.fromkeys(("cat", "concat", "concatenate"), _Recorder.cat),
}


def _each(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (tuple, list)) else [result]


def _require(holds: object, otherwise: str = " in another form") -> None:
    if not holds:
        raise Obstacle(otherwise)
