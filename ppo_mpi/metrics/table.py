"""Print rows of figures as a table that grows line by line."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from ppo_mpi.parallel.printing import show


class LossTable:
    def __init__(self, write: Callable[[str], None] = lambda line: show(line, sys.stdout)) -> None:
        self._write = write
        self._names: list[str] = []

    def print_row(self, row: Mapping[str, Any]) -> None:
        widths = [max(len(str(name)), 10) for name in row]
        if list(row) != self._names:
            self._names = list(row)
            self._line(self._names, widths)
        self._line([f"{v:.4g}" if isinstance(v, float) else v for v in row.values()], widths)

    def _line(self, cells: list[Any], widths: list[int]) -> None:
        padded = (str(cell).rjust(width) for cell, width in zip(cells, widths, strict=True))
        self._write(" | ".join(padded))
