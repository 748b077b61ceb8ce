"""Data-parallel PPO on MPI."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ppo_mpi.config.options import VERSION

if TYPE_CHECKING:
    from ppo_mpi.errors import UsageError
    from ppo_mpi.minibatch import minibatch_gen, minibatch_optimize, reduce_gradients
    from ppo_mpi.policy import load_policy
    from ppo_mpi.tasks.compiled.env import CompiledEnv, CompiledMujocoEnv
    from ppo_mpi.tools.scoring import evaluate_policy
    from ppo_mpi.trainer import Trainer

__version__ = VERSION
__all__ = [
    "CompiledEnv",
    "CompiledMujocoEnv",
    "Trainer",
    "UsageError",
    "evaluate_policy",
    "load_policy",
    "minibatch_gen",
    "minibatch_optimize",
    "reduce_gradients",
]

# Imported on first use, so that `--help` and the control command answer at once.
_HOMES = {
    "CompiledEnv": "tasks.compiled.env",
    "CompiledMujocoEnv": "tasks.compiled.env",
    "Trainer": "trainer",
    "UsageError": "errors",
    "evaluate_policy": "tools.scoring",
    "load_policy": "policy",
    "minibatch_gen": "minibatch",
    "minibatch_optimize": "minibatch",
    "reduce_gradients": "minibatch",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ppo_mpi' has no attribute {name!r}")
    return getattr(import_module(f"ppo_mpi.{_HOMES[name]}"), name)
