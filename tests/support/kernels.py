"""Call one kernel on NumPy arrays."""

import numpy as np

from ppo_mpi.kernels.tape import Matrix, Tape


def operand(array):
    strides = (stride // 4 for stride in array.strides)
    return Matrix(array, array.shape[1], *strides, repeat=len(array))


def call(kernel, *operands):
    tape = Tape()
    tape.array("one item", 1)
    tape.call(kernel, *operands)
    tape.link().run([np.zeros(1, np.float32)])
