"""What a tracker gets of an iteration: its metrics, and the losses of its last epoch."""

import heapq
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ppo_mpi.storage.files import read_rows
from ppo_mpi.storage.names import EPOCHS, METRICS


class IterationSink:
    def __init__(self) -> None:
        self._epochs: dict[str, Any] = {}

    def write(self, kind: str, row: dict[str, Any]) -> None:
        if kind == "epoch":
            self._epochs |= row
            return
        row, self._epochs = self._epochs | row, {}
        self.write_figures({k: v for k, v in row.items() if isinstance(v, (int, float))})

    def write_figures(self, figures: dict[str, float]) -> None:
        raise NotImplementedError

    def catch_up(self, folder: Path) -> None:
        """Write what the run has logged so far."""
        logs = _rows(folder / EPOCHS, "epoch"), _rows(folder / METRICS, "metrics")
        for kind, row in heapq.merge(*logs, key=lambda item: item[1]["iteration"]):
            self.write(kind, row)


def _rows(path: Path, kind: str) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((kind, row) for row, _ in read_rows(path))
