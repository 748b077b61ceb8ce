"""What the passes need of one part of the action distribution."""

from collections.abc import Callable
from typing import NamedTuple

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.program import Matrix

Layer = Callable[..., Matrix]


class Family(NamedTuple):
    """Each also takes what its part is `given`, after its first matrix: the choices' sizes."""

    # Kernels: sample(params, noise, action), and likeliest(params, action).
    sample: Kernel
    likeliest: Kernel
    # Layers with one column out: log_prob(params, action), entropy(params), kl(params, old params).
    log_prob: Layer
    entropy: Layer
    kl: Layer
