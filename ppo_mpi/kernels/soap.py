"""The step of `nets/soap.py`, restated in kernels. They work on that optimiser's own state."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ppo_mpi.base.trees import spans_of
from ppo_mpi.kernels.adam import AT, STEP, clipping
from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.lanes import clamp, sqrt
from ppo_mpi.kernels.matrix import Rows, Scalars, matmul, transpose, transposed
from ppo_mpi.kernels.meeting import M, Meeting, meet
from ppo_mpi.kernels.pointers import address_of, doubles, python_raises, words
from ppo_mpi.kernels.tape import Buffer, Matrix, Tape, aligned_rows, cache_friendly_stride
from ppo_mpi.nets import soap
from ppo_mpi.nets.soap import DECAY, LARGEST_STEP, SAMPLE_DECAY, STEPS_A_SAMPLE, Sides, Soap

# Multiply-adds from which a product pays for a wait; and 8 MiB a policy, of a container's 64.
_LEAST_SHARED_WORK, _MOST_SHARED_FLOATS = 2**17, 2**21
K = TypeVar("K")
_moves_at = inlined(soap.moves_at)


class Sharing:
    """Each rank of a host finds some rows of the large products, and turns some of the bases.

    A row's bits do not depend on who finds it, and every rank goes on from the whole results.
    """

    def __init__(self, meeting: Meeting, optimizer: Soap) -> None:
        """Collective."""
        self.meeting = meeting
        # By a tensor's position: for the way into the bases, and for the way back.
        self.products: dict[int, np.ndarray] = {}
        # By its position and side.
        self.bases: dict[tuple[int, int], np.ndarray] = {}
        shapes = {at: shape for at, _, shape in optimizer.matrices}
        lengths = {(at, side): n for at in shapes for side, n in enumerate(shapes[at])}
        bases = {key: (n, n) for key, n in lengths.items() if soap.is_rotated(n)}
        products = {
            at: (2, *shape)
            for at, shape in shapes.items()
            if math.prod(shape) * sum(filter(soap.is_rotated, shape)) >= _LEAST_SHARED_WORK
        }
        if 0 < sum(map(math.prod, [*bases.values(), *products.values()])) <= _MOST_SHARED_FLOATS:
            self.bases, self.products = self._shared(bases), self._shared(products)

    @staticmethod
    def compile() -> int:
        return _meet_or_drop_step.address

    def _shared(self, shapes: Mapping[K, tuple[int, ...]]) -> dict[K, np.ndarray]:
        assert self.meeting.shared
        sizes = list(map(math.prod, shapes.values()))
        memory = self.meeting.shared.allocate(4 * sum(sizes)).view(np.float32)
        each = zip(shapes.items(), spans_of(sizes), strict=True)
        return {key: memory[span].reshape(shape) for (key, shape), span in each}

    def own_rows(self, rows: int) -> slice:
        rank, ranks = self.meeting.rank, self.meeting.ranks
        return slice(rank * rows // ranks, (rank + 1) * rows // ranks)

    def turn(self, sides: Sides) -> None:
        """The longest go to different ranks."""
        order = sorted(sides, key=lambda key: (-len(sides[key][1]), key))
        for key in order[self.meeting.rank :: self.meeting.ranks]:
            self.bases[key][:] = soap.turned(*sides[key])
        self.meeting.meet()
        for key, side in sides.items():
            side[1][:] = self.bases[key]


def add_soap_step(
    tape: Tape,
    optimizer: Soap,
    sides: Sides,
    given: tuple[Matrix, ...],
    square: Matrix,
    sharing: Sharing | None,
) -> None:
    """`given` is the summed gradient, the record and settings of `adam`, and the weights."""
    total, record, settings, weights = given
    flat, zeros = aligned_rows(1, total.width)[0], tape.constant(0, total.width)
    gradient = Matrix(flat, total.width, 0)
    matrices = {at: flat[span].reshape(shape) for at, span, shape in optimizer.matrices}
    # Each basis and its transpose, with strides that suit the cache.
    copies = {key: [aligned_rows(*own[1].shape) for _ in "ab"] for key, own in sides.items()}

    def copy_bases() -> None:
        for key, (basis, flipped) in copies.items():
            basis[:], flipped[:] = sides[key][1], sides[key][1].T

    def turn() -> None:
        (sharing if sharing and sharing.bases else optimizer).turn(sides)
        copy_bases()

    def multiply(at: int, back: int, rows: slice, out: np.ndarray) -> None:
        """Those rows of Uᵀ x V; or on the way back, of U x Vᵀ."""
        x, left, right = matrices[at], copies.get((at, 0)), copies.get((at, 1))
        product, result = _spare(*x[rows].shape), _whole(out[rows])
        if left:
            tape.call(matmul, _whole(left[1 - back][rows]), _whole(x), zeros, product)
        else:
            tape.copy(_whole(x[rows]), product)
        if right:
            tape.call(matmul, product, _whole(right[back]), zeros, result)
        else:
            tape.copy(product, result)

    def rotate(back: int) -> None:
        shared = sharing.products if sharing else {}
        for at, x in matrices.items():
            if not (sharing and at in shared):
                multiply(at, back, slice(None), x)
            elif len(x[rows := sharing.own_rows(len(x))]):
                multiply(at, back, rows, shared[at][back])
        if sharing and shared:
            tape.call(_meet_or_drop_step, sharing.meeting.place, settings)
        for at, products in shared.items():
            tape.copy(_whole(products[back]), _whole(matrices[at]))

    copy_bases()
    tape.call(_clip, total, settings, gradient)
    for at, matrix in matrices.items():
        x, left, right = _whole(matrix), (at, 0), (at, 1)
        if left in sides:
            stride = (flipped := _spare(x.width, len(matrix))).row_stride
            copy = replace(flipped, width=x.width, row_stride=1, column_stride=stride)
            tape.call(_sample_rows, x, record, settings, copy, _whole(sides[left][0]))
        if right in sides:
            tape.call(_sample_columns, x, record, settings, _whole(sides[right][0]))
    tape.call(_turn, record, settings, tape.python(turn))
    rotate(back=0)
    tape.call(_scale, record, settings, gradient, square)
    rotate(back=1)
    tape.call(_descend, gradient, settings, weights)


def _whole(array: np.ndarray) -> Matrix:
    return Matrix(array, array.shape[1], array.strides[0] // 4, repeat=len(array))


def _spare(rows: int, width: int) -> Matrix:
    stride = cache_friendly_stride(width)
    return Matrix(Buffer(rows * stride), width, stride, repeat=rows)


@Kernel
def _clip(rows: int, total: Rows, settings: Scalars, gradient: Rows) -> None:
    scale = clipping(settings)
    for i in range(0, gradient.width, LANES):
        gradient[0, i] = total[0, i] * scale


@inlined
def _begin_sample(record: Scalars, settings: Scalars, moment: Rows) -> bool:
    step = int(doubles(address_of(record), 0)[STEP])
    is_due = step % STEPS_A_SAMPLE == 0 or _moves_at(step)
    if not (is_due and math.isfinite(settings[0, AT.norm])):
        return False
    for row in range(moment.width):
        for i in range(0, moment.width, LANES):
            moment[row, i] = SAMPLE_DECAY * moment[row, i]
    return True


@Kernel
def _sample_rows(
    rows: int, x: Scalars, record: Scalars, settings: Scalars, copy: Scalars, moment: Rows
) -> None:
    """Adds x xᵀ. `copy` has its columns contiguous."""
    if _begin_sample(record, settings, moment):
        transpose(rows, x, copy)
        matmul(rows, x, transposed(copy, rows), moment, moment)


@Kernel
def _sample_columns(rows: int, x: Rows, record: Scalars, settings: Scalars, moment: Rows) -> None:
    """Adds xᵀ x."""
    if _begin_sample(record, settings, moment):
        matmul(x.width, transposed(x, rows), x, moment, moment)


@Kernel
def _turn(rows: int, record: Scalars, settings: Scalars, turn: Scalars) -> None:
    """LAPACK does this rare part. If that is interrupted, the weights stay as they are."""
    step = int(doubles(address_of(record), 0)[STEP])
    is_due = math.isfinite(settings[0, AT.norm]) and _moves_at(step)
    if is_due and python_raises(words(address_of(turn), 0)[0]):
        settings[0, AT.norm] = math.nan


@Kernel
def _meet_or_drop_step(rows: int, meeting: Scalars, settings: Scalars) -> None:
    if math.isfinite(settings[0, AT.norm]):
        meet(rows, meeting)
    if words(address_of(meeting), 0)[M.has_raised]:
        settings[0, AT.norm] = math.nan


@Kernel
def _scale(rows: int, record: Scalars, settings: Scalars, gradient: Rows, square: Rows) -> None:
    limit = LARGEST_STEP / math.sqrt(1 - DECAY ** doubles(address_of(record), 0)[STEP])
    epsilon = settings[0, AT.epsilon]
    for i in range(0, square.width if math.isfinite(settings[0, AT.norm]) else 0, LANES):
        g = gradient[0, i]
        square[0, i] = second = DECAY * square[0, i] + (1 - DECAY) * g * g
        gradient[0, i] = clamp(g / (sqrt(second) + epsilon), -limit, limit)


@Kernel
def _descend(rows: int, direction: Rows, settings: Scalars, weights: Rows) -> None:
    kept, step_size = settings[0, AT.kept], settings[0, AT.step_size]
    for i in range(0, weights.width if math.isfinite(settings[0, AT.norm]) else 0, LANES):
        weights[0, i] = kept * weights[0, i] - step_size * direction[0, i]
