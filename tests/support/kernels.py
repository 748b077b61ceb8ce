"""Call one kernel on NumPy arrays."""

import numpy as np

from ppo_mpi.kernels.program import Matrix, Program


def operand(array):
    strides = (stride // 4 for stride in array.strides)
    return Matrix(array, array.shape[1], *strides, repeat=len(array))


def call(kernel, *operands):
    program = Program()
    program.array("one item", 1)
    program.call(kernel, *operands)
    program.link().run([np.zeros(1, np.float32)])
