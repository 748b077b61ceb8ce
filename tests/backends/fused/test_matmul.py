import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ppo_mpi.backends.fused.cache import load_kernels

GUARD = 32


@pytest.fixture(scope="module")
def compiled():
    load_kernels()
    from ppo_mpi.backends.fused import matmul

    return matmul


def guarded(values):
    """(memory, a view of `values` in it), with NaN on both sides to show a stray write."""
    memory = np.full(values.size + 2 * GUARD, np.nan, np.float32)
    memory[GUARD:-GUARD] = values.ravel()
    return memory, memory[GUARD:-GUARD].reshape(values.shape)


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 150), st.booleans(), st.booleans())
@example(64, 64, 64, False, False)
@example(9, 3, 129, True, True)
def test_matmul_equals_numpy_and_writes_only_its_result(
    compiled, rows, depth, width, transposed, accumulates
):
    rng = np.random.default_rng(0)
    a, b, bias, before = (
        rng.standard_normal(shape, np.float32)
        for shape in [(rows, depth), (depth, width), width, (rows, width)]
    )
    a = np.asfortranarray(a) if transposed else a
    memory, c = guarded(before)
    start = (c.ctypes.data, width) if accumulates else (bias.ctypes.data, 0)
    strides = [stride // 4 for stride in a.strides]
    compiled.matmul(
        a.ctypes.data, *strides, b.ctypes.data, *start, c.ctypes.data, rows, depth, width
    )
    expected = a.astype(np.float64) @ b + (before if accumulates else bias)
    np.testing.assert_allclose(c, expected, atol=2e-5)
    assert np.isnan(memory).sum() == 2 * GUARD


@given(st.integers(1, 70), st.integers(1, 70))
@example(16, 16)
@example(17, 33)
def test_transpose_equals_numpy_and_writes_only_its_result(compiled, rows, columns):
    source = np.arange(rows * columns, dtype=np.float32)
    memory, target = guarded(np.zeros(rows * columns))
    compiled.transpose(source, target, rows, columns)
    np.testing.assert_array_equal(target.reshape(columns, rows), source.reshape(rows, columns).T)
    assert np.isnan(memory).sum() == 2 * GUARD
