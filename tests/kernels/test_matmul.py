from dataclasses import replace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from ppo_mpi.kernels.matrix import matmul, transpose
from tests.support.kernels import call, operand

GUARD = 20


def guarded(values):
    """(memory, a view of `values` in it), with NaN all around to show a stray write."""
    memory = np.pad(values.astype(np.float32), GUARD, constant_values=np.nan)
    return memory, memory[GUARD:-GUARD, GUARD:-GUARD]


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 150), st.booleans(), st.booleans())
@example(64, 64, 64, False, False)
@example(9, 3, 129, True, True)
@example(11, 5, 127, False, True)
def test_matmul_equals_numpy_and_writes_only_its_result(
    rows, depth, width, transposed, accumulates
):
    rng = np.random.default_rng(0)
    a, b, bias, before = (
        rng.standard_normal(shape, np.float32)
        for shape in [(rows, depth), (depth, width), (1, width), (rows, width)]
    )
    memory, c = guarded(before)
    start = operand(c) if accumulates else replace(operand(bias), row_stride=0)
    call(matmul, operand(np.asfortranarray(a) if transposed else a), operand(b), start, operand(c))
    expected = a.astype(np.float64) @ b + (before if accumulates else bias)
    np.testing.assert_allclose(c, expected, atol=2e-5)
    assert np.isnan(memory).sum() == memory.size - c.size


@given(st.integers(1, 70), st.integers(1, 70))
@example(16, 16)
@example(17, 33)
def test_transpose_equals_numpy_and_writes_only_its_result(rows, columns):
    source = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)
    memory, target = guarded(np.zeros((columns, rows)))
    call(transpose, operand(source), operand(target.T))
    np.testing.assert_array_equal(target, source.T)
    assert np.isnan(memory).sum() == memory.size - target.size
