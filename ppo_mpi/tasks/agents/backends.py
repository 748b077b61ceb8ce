"""Make the backends of several policies, each with weights of its own."""

from typing import Any

from ppo_mpi.config.naming import name_of
from ppo_mpi.errors import UsageError
from ppo_mpi.nets.backend import Backend
from ppo_mpi.nets.network import ModelSpec
from ppo_mpi.tasks.backends import make_backend


class Backends:
    """A backend moves its module's parameters into one vector, so two cannot share any."""

    def __init__(self, host_rank: int = 0) -> None:
        self._host_rank = host_rank
        self._taken: set[Any] = set()

    def make(self, name: str, spec: ModelSpec) -> Backend:
        backend = make_backend(name, spec, self._host_rank)
        if spec.config.model:
            own = {weight for weight in backend.module.parameters() if weight.requires_grad}
            if own & self._taken:
                raise UsageError(
                    f"model={name_of(spec.config.model)} returned the same trained weights twice, "
                    "but each policy and each opponent needs its own. Build or deep-copy the "
                    "module on each call, or freeze the shared part."
                )
            self._taken |= own
        return backend
