"""Layers that only add, join, cut or move values."""

from dataclasses import replace
from itertools import accumulate, pairwise

from ppo_mpi.kernels.layers.dense import add_bias_gradient
from ppo_mpi.kernels.program import Matrix
from ppo_mpi.kernels.tape import Parameter, Tape


def add(tape: Tape, x: Matrix, other: Matrix) -> Matrix:
    def backward(dy: Matrix) -> None:
        tape.add_gradient(x, dy)
        tape.add_gradient(other, dy)

    return tape.record(tape.plus(x, other), backward)


def concatenate(tape: Tape, *parts: Matrix) -> Matrix:
    """torch.cat(parts, -1)."""
    if len(parts) == 1:
        return parts[0]
    spans = list(pairwise(accumulate((part.width for part in parts), initial=0)))
    y = tape.like(parts[0], spans[-1][1])
    for part, span in zip(parts, spans, strict=True):
        tape.copy(part, y.columns(*span))

    def backward(dy: Matrix) -> None:
        for part, span in zip(parts, spans, strict=True):
            tape.add_gradient(part, dy.columns(*span))

    return tape.record(y, backward) if any(map(tape.needs_gradient, parts)) else y


def columns(tape: Tape, x: Matrix, start: int, stop: int) -> Matrix:
    """x[:, start:stop]."""
    if stop - start == x.width:
        return x

    def backward(dy: Matrix) -> None:
        dx = tape.copy(tape.constant(0, x.width), tape.new_gradient(x))
        tape.copy(dy, dx.columns(start, stop))

    y = x.columns(start, stop)
    return tape.record(y, backward) if tape.needs_gradient(x) else y


def detach(tape: Tape, x: Matrix) -> Matrix:
    return replace(x)


def as_columns(tape: Tape, x: Matrix) -> Matrix:
    def backward(dy: Matrix) -> None:
        tape.copy(dy, tape.new_gradient(x))

    return tape.record(tape.copy(x, tape.columns(x.width)), backward)


def in_every_row(tape: Tape, parameter: Parameter) -> Matrix:
    """Tensor.expand, as a part for `concatenate`."""
    return tape.record(replace(parameter.value), lambda dy: add_bias_gradient(tape, dy, parameter))
