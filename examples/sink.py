"""Send a run's rows to a tracker of your own: here, a CSV file in the run folder.

python examples/sink.py
python -m ppo_mpi.train --sinks examples.sink:CsvSink
"""

import csv
from pathlib import Path
from typing import Any

from ppo_mpi import Trainer

COLUMNS = ("env_steps", "episode_return", "batch_size")


class CsvSink:
    """Made on rank 0 only, when a run starts and again each time it resumes."""

    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self._seed = options["seed"]
        self._file = (folder / "progress.csv").open("a", newline="")
        self._writer = csv.writer(self._file)
        if self._file.tell() == 0:
            self._writer.writerow(["seed", *COLUMNS])

    def write(self, kind: str, row: dict[str, Any]) -> None:
        if kind == "metrics":  # once an iteration; the other kind is "epoch"
            self._writer.writerow([self._seed, *(row[name] for name in COLUMNS)])
            self._file.flush()

    def close(self) -> None:
        self._file.close()


if __name__ == "__main__":
    trainer = Trainer(env="CartPole-v1", total_steps=4096, sinks=[CsvSink], quiet=True)
    summary = trainer.fit()
    if trainer.rank == 0:
        print(Path(summary["out"], "progress.csv").read_text(), end="")
