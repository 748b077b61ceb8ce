"""Policy files: the weights and the normaliser, with what is needed to build the network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.errors import UsageError
from ppo_mpi.functional.moments import Moments
from ppo_mpi.storage.bundles import read_bundle, write_bundle
from ppo_mpi.storage.encoding import Arrays
from ppo_mpi.storage.names import BEST_POLICY, POLICY


@dataclass(frozen=True)
class StoredPolicy:
    tensors: Arrays
    spec: dict[str, Any]
    # A warm start goes on from these, so that its first rollout does not replace the normalisers.
    observations: Moments
    returns: Moments

    def write(self, path: Path) -> None:
        moments = {
            name: [np.asarray(part).tolist() for part in getattr(self, name)]
            for name in ("observations", "returns")
        }
        write_bundle(path, self.tensors, {"policy": self.spec} | moments)

    @classmethod
    def read(cls, path: Path, best: bool = False) -> "StoredPolicy":
        """`path` is a policy file or a run folder."""
        if path.is_dir():
            folder, path = path, path / (BEST_POLICY if best else POLICY)
            if not path.exists():
                raise UsageError(
                    f"{folder} holds no {path.name}. Name a run folder that has reached its first "
                    "checkpoint; the control command can ask a live run for one."
                )
        tensors, found = read_bundle(path, "policy")
        weight, mean, variance = found["observations"]
        observations = Moments(weight, np.array(mean), np.array(variance))
        return cls(tensors, found["policy"], observations, Moments(*found["returns"]))
