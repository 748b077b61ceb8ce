"""The step of `nets/soap.py`, restated in kernels. They work on that optimiser's own state."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ppo_mpi.kernels.adam import AT, STEP, clipping
from ppo_mpi.kernels.compiler import LANES, Kernel, inlined
from ppo_mpi.kernels.lanes import clamp, sqrt
from ppo_mpi.kernels.matrix import Rows, Scalars, matmul, transpose, transposed
from ppo_mpi.kernels.pointers import address_of, doubles, python_raises, words
from ppo_mpi.kernels.tape import Buffer, Matrix, Tape, aligned_rows, cache_friendly_stride
from ppo_mpi.nets import soap
from ppo_mpi.nets.soap import DECAY, LARGEST_STEP, SAMPLE_DECAY, Sides, Soap

_moves_at, _samples_at = inlined(soap.moves_at), inlined(soap.samples_at)


def add_soap_step(
    tape: Tape, optimizer: Soap, sides: Sides, given: tuple[Matrix, ...], square: Matrix
) -> None:
    """`given` is the summed gradient, the record and settings of `adam`, and the weights."""
    total, record, settings, weights = given
    flat, zeros = aligned_rows(1, total.width)[0], tape.constant(0, total.width)
    gradient, rotated = Matrix(flat, total.width, 0), []
    # Each basis and its transpose, with strides that suit the cache.
    copies = {key: [aligned_rows(*own[1].shape) for _ in "ab"] for key, own in sides.items()}

    def copy_bases() -> None:
        for key, (basis, flipped) in copies.items():
            basis[:], flipped[:] = sides[key][1], sides[key][1].T

    def turn() -> None:
        optimizer.turn(sides)
        copy_bases()

    def bases(key: tuple[int, int]) -> Sequence[Matrix | None]:
        return [*map(_whole, copies[key])] if key in copies else (None, None)

    def multiply(left: Matrix | None, x: Matrix, right: Matrix | None) -> None:
        product = _spare(x.repeat, x.width)
        tape.call(matmul, left, x, zeros, product) if left else tape.copy(x, product)
        tape.call(matmul, product, right, zeros, x) if right else tape.copy(product, x)

    copy_bases()
    tape.call(_clip, total, settings, gradient)
    for position, span, rows in optimizer.matrices:
        x, left, right = _whole(flat[span].reshape(rows, -1)), (position, 0), (position, 1)
        if left in sides:
            stride = (flipped := _spare(x.width, rows)).row_stride
            copy = replace(flipped, width=x.width, row_stride=1, column_stride=stride)
            tape.call(_sample_rows, x, record, settings, copy, _whole(sides[left][0]))
        if right in sides:
            tape.call(_sample_columns, x, record, settings, _whole(sides[right][0]))
        rotated.append((bases(left), x, bases(right)))
    tape.call(_turn, record, settings, tape.python(turn))
    for (_, u_transposed), x, (v, _) in rotated:
        multiply(u_transposed, x, v)
    tape.call(_scale, record, settings, gradient, square)
    for (u, _), x, (_, v_transposed) in rotated:
        multiply(u, x, v_transposed)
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
    if not (math.isfinite(settings[0, AT.norm]) and _samples_at(step)):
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
