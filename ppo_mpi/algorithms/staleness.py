"""Collect with the policy of N iterations ago."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.functional.moments import Moments


class PolicyHistory:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Weights and observation moments, oldest first.
        self.entries: list[tuple[np.ndarray, Any]] = []

    @contextmanager
    def behaviour_policy(self) -> Iterator[None]:
        """Within this, the backend is the old policy. Until one is that old, it is the first."""
        staleness = self._context.config.staleness
        if not staleness:
            yield
            return
        policy = self._context.policy
        present = policy.backend.vectors()["weights"].copy(), policy.observations
        self.entries.append(present)
        self._become(*self.entries[0])
        self.entries = self.entries[-staleness:]
        try:
            yield
        finally:
            self._become(*present)

    def _become(self, weights: np.ndarray, observations: Any) -> None:
        self._context.backend.load_vectors({"weights": weights})
        self._context.policy.set_observations(Moments(*observations))
