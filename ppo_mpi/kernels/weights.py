"""A network as the kernels hold it, in flat vectors, and the optimiser's step on those."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from ppo_mpi.kernels.compiler import LANES, Kernel
from ppo_mpi.kernels.lanes import clamp, lanes, sqrt, total
from ppo_mpi.kernels.matrix import Rows, Scalars, section, transpose
from ppo_mpi.kernels.tape import Matrix, Parameter, Tape, aligned_rows
from ppo_mpi.nets.backend import ADAM_BETAS, Update, Vector
from ppo_mpi.nets.network import LOG_STD, LOG_STD_BOUNDS, Graph, ModelSpec
from ppo_mpi.nets.soap import Soap

_NORM, _COUNT, _MAX_NORM, _STEP_SIZE, _EPSILON, _KEPT, _SHARE = range(7)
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
        self._settings = np.zeros(7, np.float32)
        self.stepping, self._flipping = cache(self._stepping), cache(self._flips)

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
        self._flipping(vector).run([self._settings])

    def step(self, gradient: Vector, count: float, update: Update) -> float:
        kept, share = 1 - update.lr * update.weight_decay, update.ewma_share
        self._settings[1:] = count, update.max_norm, *update.bias_corrected(), kept, share
        self.stepping(update.phase, share > 0).run([gradient])
        return self._settings.item(_NORM)

    def step_by(self, soap: Soap, gradient: Vector, count: float, update: Update) -> float:
        if not math.isfinite(norm := float(np.linalg.norm(gradient)) / count):
            return norm
        clipped = gradient * (min(1.0, update.max_norm / (norm + 1e-6)) / count)
        soap.step(update, clipped, self.vectors["weights"], self.vectors[f"{update.phase}_square"])
        self._settings[_NORM], self._settings[_SHARE] = norm, update.ewma_share
        self.stepping(None, update.ewma_share > 0).run([gradient])
        return norm

    def _stepping(self, phase: str | None, has_average: bool) -> Tape:
        """Adam's step in that phase, if there is one, and all that follows any step."""
        tape, settings = Tape(), Matrix(self._settings, 7, 0)
        whole = {name: Matrix(vector, self.size, 0) for name, vector in self.vectors.items()}
        gradient, moments = tape.array("total", self.size), (f"{phase}_mean", f"{phase}_square")
        if phase:
            tape.call(_norm, gradient, settings)
            tape.call(_adam, gradient, settings, whole["weights"], *(whole[m] for m in moments))
        if self.graph.shapes[LOG_STD][0]:
            tape.call(_constrain, settings, self.parameter(LOG_STD).value)
        if has_average:
            tape.call(_average, settings, whole["weights"], whole["proximal"])
            self._add_flips(tape, "proximal")
        return self._add_flips(tape, "weights").link()

    def _flips(self, vector: str) -> Tape:
        tape = Tape()
        tape.array("one item", len(self._settings))
        return self._add_flips(tape, vector).link()

    def _add_flips(self, tape: Tape, vector: str) -> Tape:
        for name, shape in self.graph.shapes.items():
            if len(shape) == 2 and all(shape) and name not in _NEVER_FLIPPED:
                value, flipped = self.parameter(name, vector)
                target = replace(flipped, width=shape[1], row_stride=1, column_stride=shape[0])
                tape.call(transpose, replace(value, repeat=shape[0]), target)
        return tape


@Kernel
def _norm(rows: int, gradient: Rows, settings: Scalars) -> None:
    """torch.linalg.vector_norm of the mean gradient. Short sums are added up in float64."""
    squares = 0.0
    for start in range(0, gradient.width, 512):
        sums = others = lanes(0)  # in turn, so that neither waits for its last addition
        for i in range(start, min(start + 512, gradient.width), LANES):
            part = gradient[0, i]
            sums, others = others, sums + part * part
        squares += total(sums + others)
    settings[0, _NORM] = math.sqrt(squares) / settings[0, _COUNT]


@Kernel
def _adam(
    rows: int, gradient: Rows, settings: Scalars, weights: Rows, mean: Rows, square: Rows
) -> None:
    """clip_grad_norm_, then torch.optim.AdamW."""
    norm, step_size, epsilon = settings[0, _NORM], settings[0, _STEP_SIZE], settings[0, _EPSILON]
    scale = lanes(min(1.0, settings[0, _MAX_NORM] / (norm + 1e-6)) / settings[0, _COUNT])
    # With one width in common, the compiler tests it once for all four.
    size, kept = weights.width, settings[0, _KEPT]
    gradient, mean, square = (
        section(gradient, 0, size),
        section(mean, 0, size),
        section(square, 0, size),
    )
    for i in range(0, size if math.isfinite(norm) else 0, LANES):
        g, first, second = gradient[0, i] * scale, mean[0, i], square[0, i]
        mean[0, i] = first = first + (1 - ADAM_BETAS[0]) * (g - first)
        square[0, i] = second = second + (1 - ADAM_BETAS[1]) * (g * g - second)
        change = step_size * first / (sqrt(second) + epsilon)
        weights[0, i] = kept * weights[0, i] - change


@Kernel
def _constrain(rows: int, settings: Scalars, log_std: Rows) -> None:
    """Distribution.constrain."""
    for i in range(0, log_std.width if math.isfinite(settings[0, _NORM]) else 0, LANES):
        log_std[0, i] = clamp(log_std[0, i], LOG_STD_BOUNDS[0], LOG_STD_BOUNDS[1])


@Kernel
def _average(rows: int, settings: Scalars, weights: Rows, average: Rows) -> None:
    """Tensor.lerp_."""
    for i in range(0, weights.width if math.isfinite(settings[0, _NORM]) else 0, LANES):
        average[0, i] += settings[0, _SHARE] * (weights[0, i] - average[0, i])
