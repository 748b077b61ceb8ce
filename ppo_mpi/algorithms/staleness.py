"""Collect with the policy of N iterations ago."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ppo_mpi.algorithms.interface import Context
from ppo_mpi.backends.interface import use_moments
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
        present = (
            self._context.backend.vectors()["weights"].copy(),
            self._context.state.observations,
        )
        self.entries.append(present)
        self._become(*self.entries[0])
        self.entries = self.entries[-staleness:]
        try:
            yield
        finally:
            self._become(*present)

    def _become(self, weights: np.ndarray, observations: Any) -> None:
        self._context.backend.load_vectors({"weights": weights})
        if self._context.config.normalize_obs:
            use_moments(self._context.backend, Moments(*observations))
