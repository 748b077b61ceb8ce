"""Collect with the policy of N iterations ago."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ppo_mpi.algorithms.parts import Parts
from ppo_mpi.backends.interface import use_moments
from ppo_mpi.functional.moments import Moments


class PolicyHistory:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        # Weights and observation moments, oldest first.
        self.entries: list[tuple[np.ndarray, Any]] = []

    @contextmanager
    def behaviour_policy(self) -> Iterator[None]:
        """Within this, the backend is the old policy. Until one is that old, it is the first."""
        staleness = self._parts.config.staleness
        if not staleness:
            yield
            return
        present = self._parts.backend.vectors()["weights"].copy(), self._parts.state.observations
        self.entries.append(present)
        self._become(*self.entries[0])
        self.entries = self.entries[-staleness:]
        try:
            yield
        finally:
            self._become(*present)

    def _become(self, weights: np.ndarray, observations: Any) -> None:
        self._parts.backend.load_vectors({"weights": weights})
        if self._parts.config.normalize_obs:
            use_moments(self._parts.backend, Moments(*observations))
