"""Preallocated columns that keep the newest rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_mpi.errors import UsageError


class Ring:
    """Rows are numbered as they arrive, and row `id` lives in slot `id % capacity`."""

    def __init__(self, capacity: int, next_id: int = 0) -> None:
        self.capacity = capacity
        self.first_id = self.next_id = next_id
        self.columns: dict[Any, np.ndarray] = {}

    def __len__(self) -> int:
        return self.next_id - self.first_id

    def ids(self) -> np.ndarray:
        return np.arange(self.first_id, self.next_id, dtype=np.int64)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return ids % self.capacity

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        return self.first_id + (slots - self.first_id) % self.capacity

    def oldest(self, key: Any, count: int) -> np.ndarray:
        """A copy of one column's first `count` rows."""
        ids = np.arange(self.first_id, self.first_id + count)
        return self.columns[key].take(self.slots(ids), axis=0)

    def append(self, rows: Mapping[Any, np.ndarray]) -> np.ndarray:
        """Store the rows over the oldest ones, and return the slots written."""
        if not self.columns:
            self.columns = self._allocate(rows)
        count = len(next(iter(rows.values())))
        kept = min(count, self.capacity)
        slots = self.slots(np.arange(self.next_id + count - kept, self.next_id + count))
        for key, column in self.columns.items():
            column[slots] = rows[key][count - kept :]
        self.next_id += count
        self.first_id = max(self.first_id, self.next_id - self.capacity)
        return slots

    def _allocate(self, rows: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        try:
            return {
                key: np.zeros((self.capacity, *column.shape[1:]), column.dtype.name)
                for key, column in rows.items()
            }
        except MemoryError as error:
            raise UsageError(
                f"capacity={self.capacity} does not fit in memory ({error}). "
                "Lower it, or store smaller dtypes."
            ) from error
