"""`ActorCritic.assess` written onto a Tape, and the tapes that act and infer.

Each output costs only if it is asked for. `losses` writes the tape that finds a gradient.
"""

from collections.abc import Collection, Iterator
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.kernels import heads, layers
from ppo_mpi.kernels.beta import BETA, concentrations
from ppo_mpi.kernels.recurrent import cell
from ppo_mpi.kernels.tape import Matrix, Parameter, Tape
from ppo_mpi.kernels.weights import Model
from ppo_mpi.nets.network import LOG_STD, Node

FAMILIES = {"gaussian": heads.GAUSSIAN, "tanh": heads.TANH_GAUSSIAN, "beta": BETA}
# What the kernels cover of the options that name a part of the network. Any other takes torch.
CHOICES: dict[str, Collection[str | None]] = {
    "activation": layers.ACTIVATIONS,
    "distribution": FAMILIES,
    "recurrent": (None, "gru", "lstm"),
}


class _Part(NamedTuple):
    family: heads.Family
    params: Matrix
    given: tuple[Matrix, ...]
    # Its columns of the whole action, and of the whole params.
    in_action: tuple[int, int]
    in_params: tuple[int, int]


class Forward:
    def __init__(
        self, model: Model, tape: Tape, vector: str = "weights", acts: bool = False
    ) -> None:
        """If it `acts`, the memory moves on. If not, sequences come with `first`."""
        self._model, self._tape, self._acts = model, tape, acts
        self._graph, self._codec = model.graph, model.spec.codecs.action
        self._parameter = partial(model.parameter, vector=vector)
        self._values: dict[Node, Matrix] = {}
        self._seen: set[Node] = set()

    @cached_property
    def value(self) -> Matrix:
        return layers.columns(self._tape, self.values, 0, 1)

    @cached_property
    def values(self) -> Matrix:
        return self._by_columns(self._graph.values)

    @cached_property
    def auxiliary_value(self) -> Matrix:
        assert self._graph.auxiliary_value
        return self._by_columns(self._graph.auxiliary_value)

    @cached_property
    def features(self) -> Matrix:
        assert self._graph.features
        return self._by_rows(self._graph.features)

    @cached_property
    def params(self) -> Matrix:
        return layers.concatenate(self._tape, *(part.params for part in self._parts))

    @cached_property
    def means(self) -> Matrix:
        """Of Gaussian actions."""
        return layers.columns(self._tape, self._parts[-1].params, 0, self._codec.continuous)

    @cached_property
    def action(self) -> Matrix:
        return self._tape.load("action", self._codec.width)

    @cached_property
    def logp(self) -> Matrix:
        return self._sum(
            p.family.log_prob(self._tape, p.params, *p.given, self.action.columns(*p.in_action))
            for p in self._parts
        )

    @cached_property
    def entropy(self) -> Matrix:
        return self._sum(p.family.entropy(self._tape, p.params, *p.given) for p in self._parts)

    @cached_property
    def clone_kl(self) -> Matrix:
        old = self._tape.load("old_params", self._parts[-1].in_params[1])
        return self._sum(
            p.family.kl(self._tape, p.params, *p.given, old.columns(*p.in_params))
            for p in self._parts
        )

    def choose(self, explores: bool) -> None:
        """Sets `action`: from the noise, or else the most likely one."""
        self.action = self._tape.columns(self._codec.width)
        for family, params, given, span, _ in self._parts:
            if explores:
                given = (*given, self._tape.load("noise", self._codec.width).columns(*span))
            kernel = family.sample if explores else family.likeliest
            self._tape.call(kernel, params, *given, self.action.columns(*span))

    @cached_property
    def _parts(self) -> list[_Part]:
        """Distribution.forward."""
        tape, codec, parts = self._tape, self._codec, []
        outputs, choices = self._by_columns(self._graph.outputs), len(codec.sizes)
        if codec.logits:
            x = layers.columns(tape, outputs, 0, codec.logits)
            if tape.arrays["mask"].item_bytes:
                x = heads.masked(tape, x, tape.load("mask", codec.logits, itemsize=1))
            sizes = Matrix(np.array(codec.sizes, np.float32), choices, 0)
            x, spans = heads.log_softmax(tape, x, sizes), ((0, choices), (0, codec.logits))
            parts.append(_Part(heads.CATEGORICAL, x, (sizes,), *spans))
        if codec.continuous:
            family = FAMILIES[str(self._model.spec.config.distribution)]
            x = layers.columns(tape, outputs, codec.logits, outputs.width)
            if family is BETA:
                x = concentrations(tape, x)
            else:
                x = layers.concatenate(tape, x, layers.in_every_row(tape, self._parameter(LOG_STD)))
            spans = (choices, codec.width), (codec.logits, codec.logits + x.width)
            parts.append(_Part(family, x, (), *spans))
        return parts

    def _sum(self, terms: Iterator[Matrix]) -> Matrix:
        return reduce(partial(layers.add, self._tape), terms)

    def _by_columns(self, node: Node) -> Matrix:
        if node.kind != "linear":
            return layers.as_columns(self._tape, self._by_rows(node))
        self._by_rows(node.inputs[0])
        x, weight, bias = self._operands(node)
        return layers.linear(self._tape, x, weight, bias, by_columns=True)

    def _by_rows(self, end: Node) -> Matrix:
        for node in end.upstream(self._seen):
            if node.kind == "observations":
                self._values[node] = self._observations
            elif node.kind == "cell":
                self._values[node] = self._cell(*self._operands(node))
            else:
                self._values[node] = layers.LAYERS[node.kind](self._tape, *self._operands(node))
        return self._values[end]

    def _operands(self, node: Node) -> list[Any]:
        weights = [name and self._parameter(name) for name in node.weights]
        return [*(self._values[x] for x in node.inputs), *weights, *node.settings]

    @cached_property
    def _observations(self) -> Matrix:
        tape, spec = self._tape, self._model.spec
        width = spec.codecs.observation.features
        limit = tape.constant(spec.config.clip_obs if spec.config.normalize_obs else np.inf)
        mean, scale = (Matrix(row, width, 0) for row in self._model.normalizer)
        x = tape.rows(width)
        tape.call(layers.standardize, tape.array("obs", width), mean, scale, limit, x)
        return x

    def _cell(
        self, driven: Matrix, weight: Parameter, bias: Parameter, start: int, stop: int
    ) -> Matrix:
        tape = self._tape
        memory = tape.array("memory", self._graph.memory_size, per_item=True).columns(start, stop)
        state = tape.copy(memory, tape.rows(memory.width, per_item=True))
        first = (
            tape.constant(0) if self._acts else tape.array("first", tape.steps, 1, per_item=True)
        )
        first = tape.copy(first, tape.rows(tape.steps, per_item=True))
        y = cell(tape, driven, weight, bias, first, state)
        if self._acts:
            tape.copy(state, memory)
        return y


def acting(model: Model, masked: bool, explores: bool) -> Tape:
    """Its arrays are in the order of `blocks.act`. Those that it does not need are empty."""
    tape, width = model.tape(1, masked), model.spec.codecs.action.width
    tape.array("noise", explores * width)
    tape.array("memory", model.graph.memory_size, per_item=True)
    forward = Forward(model, tape, acts=True)
    forward.choose(explores)
    for name in "action", "logp", "value":
        found = getattr(forward, name)
        tape.copy(found, tape.array(name, found.width))
    return tape.link()


def inferring(
    model: Model, steps: int, masked: bool, vector: str, names: tuple[str, ...]
) -> tuple[Tape, list[int]]:
    """Its last arrays receive the named outputs, whose widths come with it."""
    tape = model.tape(steps, masked)
    forward = Forward(model, tape, vector)
    outputs = [getattr(forward, name) for name in names]
    for name, found in zip(names, outputs, strict=True):
        tape.copy(found, tape.array(f"new {name}", found.width))
    return tape.link(), [found.width for found in outputs]
