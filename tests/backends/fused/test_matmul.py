from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ppo_mpi.backends.fused import activations
from ppo_mpi.backends.fused.cache import load_kernels

GUARD = 32


FINISHES = {
    activations.PLAIN: lambda product, outputs: product,
    activations.TANH: lambda product, outputs: np.tanh(product),
    activations.RELU: lambda product, outputs: np.maximum(product, 0),
    activations.TANH_SLOPE: lambda product, outputs: product * (1 - outputs**2),
    activations.RELU_SLOPE: lambda product, outputs: product * (outputs > 0),
}


@pytest.fixture(scope="module")
def compiled():
    load_kernels()
    from ppo_mpi.backends.fused.matmul import matmul
    from ppo_mpi.backends.fused.transpose import transpose

    return SimpleNamespace(matmul=matmul.ctypes, transpose=transpose)


def guarded(values):
    """(memory, a view of `values` in it), with NaN on both sides to show a stray write."""
    memory = np.full(values.size + 2 * GUARD, np.nan, np.float32)
    memory[GUARD:-GUARD] = values.ravel()
    return memory, memory[GUARD:-GUARD].reshape(values.shape)


@pytest.mark.parametrize("finish", FINISHES)
@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 150), st.booleans(), st.booleans())
@example(64, 64, 64, False, False)
@example(9, 3, 129, True, True)
@example(11, 5, 127, False, True)
def test_matmul_equals_numpy_and_writes_only_its_result(
    compiled, finish, rows, depth, width, transposed, accumulates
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
    outputs = np.tanh(rng.standard_normal((rows, width), np.float32))
    operands = a.ctypes.data, *strides, b.ctypes.data, *start, c.ctypes.data
    compiled.matmul(*operands, rows, depth, width, finish, outputs.ctypes.data)
    expected = a.astype(np.float64) @ b + (before if accumulates else bias)
    np.testing.assert_allclose(c, FINISHES[finish](expected, outputs), atol=2e-5)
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
