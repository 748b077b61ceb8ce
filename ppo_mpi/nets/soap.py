"""SOAP: Adam in the eigenbases of each weight matrix's gradients (Vyas et al., arXiv 2409.11321).

A layer's inputs are strongly correlated, and so are its outputs' gradients. Adam, which scales each
weight alone, then crawls along most directions. With U and V the eigenvectors of E[G Gᵀ] and
E[Gᵀ G], a step here is W −= lr · U · adam(Uᵀ G V) · Vᵀ.

It works on the flat vectors, as arrays or as a GPU's tensors. Every rank takes the same step.
`kernels/soap.py` restates it.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppo_mpi.base.trees import on_host, tree_map
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Update

# A policy's data changes every few steps. So there is no momentum, and this forgets soon.
DECAY = 0.99
# A longer side is not rotated: that would cost several times as much as the gradient.
LONGEST_SIDE = 384
STEPS_A_SAMPLE, SAMPLE_DECAY, STEPS_A_BASIS = 4, 0.95, 80
# When a basis turns, a direction's second moment can be far too small for its new gradients.
LARGEST_STEP = 2.0

# Each trained tensor's start in the flat vectors, and its shape.
Layout = Sequence[tuple[int, tuple[int, ...]]]
# By a tensor's position and side, 0 or 1: [E[G Gᵀ], its eigenvectors].
Sides = dict[tuple[int, int], list[Any]]


class Soap:
    """`place` takes an array to where the vectors are."""

    notices: Sequence[str] = ()

    def __init__(self, layout: Layout, place: Callable[[np.ndarray], Any] = np.array) -> None:
        self._place = place
        self._sides: dict[str, Sides] = {}  # by phase
        self.refit(layout, ())

    def refit(self, layout: Layout, places: Sequence[int | None]) -> None:
        """For other parameters. Each keeps the bases of its old place, as it keeps its moments."""
        self.matrices = [
            (position, slice(start, start + math.prod(shape)), (shape[0], math.prod(shape[1:])))
            for position, (start, shape) in enumerate(layout)
            if len(shape) > 1 and all(shape)
        ]
        moved = {old: new for new, old in enumerate(places)}
        for phase, sides in self._sides.items():
            self._sides[phase] = {(moved[p], s): own for (p, s), own in sides.items() if p in moved}
            self._fill(self._sides[phase])

    def sides(self, phase: str) -> Sides:
        if phase not in self._sides:
            self._sides[phase] = self._fill({})
        return self._sides[phase]

    def step(
        self, update: Update, gradient: Any, weights: Any, square: Any, *, skips: Any = 0.0
    ) -> None:
        """`square` is the second moment of the rotated gradient. `gradient` is overwritten.

        On a GPU, `skips` is 1 beside a gradient of zeros where only the device knows of a bad step.
        """
        step, sides, rotated = update.step, self.sides(update.phase), []
        matrices = {at: gradient[span].reshape(shape) for at, span, shape in self.matrices}
        if step % STEPS_A_SAMPLE == 0 or moves_at(step):
            for (position, side), (moment, _) in sides.items():
                vectors = matrices[position].T if side else matrices[position]
                moment *= SAMPLE_DECAY + (1 - SAMPLE_DECAY) * skips
                moment += vectors @ vectors.T
        if moves_at(step):
            self.turn(sides)
        for position, matrix in matrices.items():
            left, right = sides.get((position, 0)), sides.get((position, 1))
            _multiply(matrix, left and left[1].T, right and right[1])
            rotated.append((matrix, left and left[1], right and right[1].T))

        square *= DECAY + (1 - DECAY) * skips
        square += (1 - DECAY) * gradient * gradient
        spread = math.sqrt(1 - DECAY**step)
        gradient /= square**0.5 + update.epsilon * spread
        gradient[:] = gradient.clip(-LARGEST_STEP / spread, LARGEST_STEP / spread)

        for operands in rotated:
            _multiply(*operands)
        if update.weight_decay:
            weights *= 1 - update.lr * update.weight_decay * (1 - skips)
        gradient *= update.lr * spread
        weights -= gradient

    def turn(self, sides: Sides) -> None:
        for side in sides.values():
            side[1][...] = turned(*side)

    def state_dict(self) -> dict[str, Any]:
        return {
            phase: [[*key, *on_host(own)] for key, own in sides.items()]
            for phase, sides in self._sides.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sides = {}
        for phase, saved in state.items():
            sides = self.sides(phase)
            for position, side, *own in saved:
                if (position, side) not in sides or sides[position, side][0].shape != own[0].shape:
                    raise UsageError(
                        "The checkpoint's optimiser is for layers of other shapes, or in another "
                        "order. Resume with the run's own model, hooks and environment."
                    )
                sides[position, side] = tree_map(self._place, own)

    def _fill(self, sides: Sides) -> Sides:
        for position, _, shape in self.matrices:
            for side, length in enumerate(shape):
                if is_rotated(length) and (position, side) not in sides:
                    identity = np.eye(length, dtype=np.float32)
                    sides[position, side] = [self._place(0 * identity), self._place(identity)]
        return sides


def is_rotated(length: int) -> bool:
    return 1 < length <= LONGEST_SIDE


def moves_at(step: int) -> bool:
    """At first the bases are far off, so they also move at steps 1, 2, 4, 8 and so on."""
    return step % STEPS_A_BASIS == 0 or (step < STEPS_A_BASIS and step & (step - 1) == 0)


def turned(moment: Any, basis: Any) -> Any:
    """One step of orthogonal iteration toward the eigenvectors of `moment`.

    Unlike a full decomposition, it keeps each vector's place and sign, and so its second moments.
    The small shift holds a vector still where no gradient has ever been.
    """
    library = np if isinstance(moment, np.ndarray) else sys.modules["torch"]
    moment, wide = (library.asarray(x, dtype=library.float64) for x in (moment, basis))
    q, r = library.linalg.qr(moment @ wide / (moment.trace() + 1e-30) + 1e-6 * basis)
    return q * library.copysign(library.ones_like(q[0]), r.diagonal())


def _multiply(matrix: Any, left: Any, right: Any) -> None:
    """matrix ← left · matrix · right, where None is the identity."""
    product = matrix if left is None else left @ matrix
    matrix[...] = product if right is None else product @ right
