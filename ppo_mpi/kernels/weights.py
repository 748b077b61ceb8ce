"""A network as the kernels hold it, in flat vectors, and the optimiser's step on those."""

import math
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from ppo_mpi.kernels.adam import AT, COUNT, RECORD, adam, begin
from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.lanes import clamp, lanes, total
from ppo_mpi.kernels.matrix import Rows, Scalars, transpose
from ppo_mpi.kernels.meeting import Meeting
from ppo_mpi.kernels.pointers import address_of, doubles
from ppo_mpi.kernels.soap import Sharing, add_soap_step
from ppo_mpi.kernels.tape import Matrix, Parameter, Tape, aligned_rows
from ppo_mpi.nets.backend import ADAM_BETAS, Update, Vector
from ppo_mpi.nets.network import LOG_STD, LOG_STD_BOUNDS, Graph, ModelSpec
from ppo_mpi.nets.soap import DECAY, Soap

# A layer whose outputs are Columns reads its weight as it lies.
_NEVER_FLIPPED = "policy_head.weight", "value_head.weight", "auxiliary_head.weight"
_NAMES = "weights", "proximal", "policy_mean", "policy_square", "auxiliary_mean", "auxiliary_square"


class Model:
    def __init__(self, spec: ModelSpec, graph: Graph) -> None:
        self.spec, self.graph, self.size = spec, graph, graph.size
        features = spec.codecs.observation.features
        # The observations' mean and scale.
        self.normalizer = np.array([[0] * features, [1] * features], np.float32)
        stack = aligned_rows(len(_NAMES) + 2, self.size)
        self.vectors = dict(zip(_NAMES, stack, strict=False))
        # Each weight's transpose, at the same place.
        self._flipped = {"weights": stack[-2], "proximal": stack[-1]}
        self.record, self.settings = np.zeros(RECORD), np.zeros(len(AT), np.float32)
        # Without it, the steps are Adam's.
        self.soap: Soap | None = None
        self._sharing: Sharing | None = None
        self._steppings: dict[tuple[str, bool], tuple[object, Tape]] = {}
        self._flipping = cache(self._flips)
        # For `variance`: the weights of its two gradient sums, and its result.
        self.halves = np.zeros(3)

    def parameter(self, name: str, vector: str = "weights") -> Parameter:
        start, shape = self.graph.starts[name], self.graph.shapes[name]
        value = Matrix(self.vectors[vector], shape[-1], shape[-1] * (len(shape) - 1), offset=start)
        return Parameter(value, Matrix(self._flipped[vector], shape[0], shape[0], offset=start))

    def tape(self, steps: int, masked: bool) -> Tape:
        """For a pass of the network. Its first two arrays are the observations and the mask."""
        tape, codecs = Tape(steps, self.size), self.spec.codecs
        tape.array("obs", codecs.observation.features)
        tape.array("mask", masked * codecs.action.logits, itemsize=1)
        return tape

    def refresh(self, vector: str) -> None:
        """After a write to the weights or to their average."""
        self._flipping(vector).run([self.settings])

    def share_steps(self, meeting: Meeting) -> None:
        """Collective. From here on, the ranks of a host divide SOAP's products."""
        if self.soap and meeting.shared:
            self._sharing = Sharing(meeting, self.soap)
            self._steppings.clear()

    def step(self, gradient: Vector, count: float, update: Update) -> float:
        tape, self.record[COUNT] = self.stepping(update), count
        tape.run([gradient])
        if self._sharing:
            self._sharing.meeting.report()
        return self.settings.item(AT.norm)

    def stepping(self, update: Update) -> Tape:
        """The tape that takes this step, once the record has its count."""
        betas = (0.0, DECAY) if self.soap else ADAM_BETAS
        self.record[:] = *update[:2], *update[3:], 0, *betas
        sides, key = (
            self.soap and self.soap.sides(update.phase),
            (update.phase, update.ewma_share > 0),
        )
        # Loading its state gives the optimiser other arrays.
        if key not in self._steppings or self._steppings[key][0] is not sides:
            self._steppings[key] = sides, self._stepping(*key)
        return self._steppings[key][1]

    @cached_property
    def variance(self) -> Tape:
        tape = Tape()
        sums = tape.array("first", self.size), tape.array("whole", self.size)
        tape.call(_variance_from_halves, *sums, Matrix(self.halves, 0, 0))
        return tape.link()

    def _stepping(self, phase: str, has_average: bool) -> Tape:
        tape, settings, record = (
            Tape(),
            Matrix(self.settings, len(AT), 0),
            Matrix(self.record, 0, 0),
        )
        whole = {name: Matrix(vector, self.size, 0) for name, vector in self.vectors.items()}
        gradient, weights = tape.array("total", self.size), whole["weights"]
        mean, square = whole[f"{phase}_mean"], whole[f"{phase}_square"]
        tape.call(begin, gradient, record, settings)
        if self.soap:
            given = gradient, record, settings, weights
            add_soap_step(tape, self.soap, self.soap.sides(phase), given, square, self._sharing)
        else:
            tape.call(adam, gradient, settings, weights, mean, square)
        if self.graph.shapes[LOG_STD][0]:
            tape.call(_constrain, settings, self.parameter(LOG_STD).value)
        if has_average:
            tape.call(_average, settings, weights, whole["proximal"])
            self._add_flips(tape, "proximal")
        return self._add_flips(tape, "weights").link()

    def _flips(self, vector: str) -> Tape:
        tape = Tape()
        tape.array("one item", len(self.settings))
        return self._add_flips(tape, vector).link()

    def _add_flips(self, tape: Tape, vector: str) -> Tape:
        for name, shape in self.graph.shapes.items():
            if len(shape) == 2 and all(shape) and name not in _NEVER_FLIPPED:
                value, flipped = self.parameter(name, vector)
                target = replace(flipped, width=shape[1], row_stride=1, column_stride=shape[0])
                tape.call(transpose, replace(value, repeat=shape[0]), target)
        return tape


@Kernel
def _variance_from_halves(rows: int, first: Rows, whole: Rows, halves: Scalars) -> None:
    counts, squares = doubles(address_of(halves), 0), 0.0
    for start in range(0, first.width, 512):
        sums = lanes(0)
        for i in range(start, min(start + 512, first.width), LANES):
            gap = first[0, i] * (1 / counts[0]) - whole[0, i] * (1 / counts[1])
            sums += gap * gap
        squares += total(sums)
    counts[2] = counts[0] * counts[1] / (counts[1] - counts[0]) * squares


@Kernel
def _constrain(rows: int, settings: Scalars, log_std: Rows) -> None:
    """Distribution.constrain."""
    for i in range(0, log_std.width if math.isfinite(settings[0, AT.norm]) else 0, LANES):
        log_std[0, i] = clamp(log_std[0, i], LOG_STD_BOUNDS[0], LOG_STD_BOUNDS[1])


@Kernel
def _average(rows: int, settings: Scalars, weights: Rows, average: Rows) -> None:
    """Tensor.lerp_."""
    for i in range(0, weights.width if math.isfinite(settings[0, AT.norm]) else 0, LANES):
        average[0, i] += settings[0, AT.share] * (weights[0, i] - average[0, i])
