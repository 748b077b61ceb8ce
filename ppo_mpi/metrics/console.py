"""What a job prints. Only rank 0 speaks, and each warning comes once."""

import shutil
import sys
import threading
import time
from typing import Any

from ppo_mpi.parallel.launcher import launcher_size
from ppo_mpi.parallel.printing import show

_SECONDS_BETWEEN_LINES = 2.0


class Console:
    def __init__(self, is_root: bool, ranks: int) -> None:
        self.quiet = False
        # Open MPI gives its ranks a terminal even when the job's own output is a file.
        self._is_root, self._alone = is_root, ranks == 1 and not launcher_size()
        self._warned: set[str] = set()
        self._for_root: list[str] = []
        self._bar: Any = None
        self._next_line = 0.0
        self._unprinted: tuple[dict[str, Any], int | None] | None = None

    def say(self, text: str) -> None:
        if self._is_root and not self.quiet:
            self._print(text, sys.stdout)

    def warn(self, text: str) -> None:
        """On any rank."""
        if text in self._warned:
            return
        self._warned.add(text)
        if self._is_root:
            self._print(f"warning: {text}", sys.stderr)
        else:
            self._for_root.append(text)

    def take_warnings(self) -> list[str]:
        """Those that this rank must pass on to rank 0."""
        warnings, self._for_root = self._for_root, []
        return warnings

    def progress(self, row: dict[str, Any], total_steps: int | None) -> None:
        """A bar on a terminal; otherwise a plain line every few seconds."""
        if not self._is_root or self.quiet:
            return
        # A notebook's cell is no terminal, but it redraws a line as one does.
        if self._alone and (sys.stdout.isatty() or "ipykernel" in type(sys.stdout).__module__):
            self._draw_bar(row, total_steps)
        else:
            self._unprinted = row, total_steps
            if time.monotonic() >= self._next_line:
                self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
                self._print_line()

    def end_progress(self) -> None:
        self._print_line()
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def _print_line(self) -> None:
        if self._unprinted:
            (row, total), self._unprinted = self._unprinted, None
            steps, rate = row["env_steps"], row["steps_per_second"]
            left = f" | {_clock((total - steps) / rate)} left" if total and rate else ""
            self.say(
                f"iteration {row['iteration']} | steps {steps:,}{f'/{total:,}' if total else ''} | "
                f"{_return_text(row)} | batch {row['batch_size']} | "
                f"{rate:,.{0 if rate >= 10 else 2}f} steps/s{left}"
            )

    def _draw_bar(self, row: dict[str, Any], total_steps: int | None) -> None:
        if self._bar is None:
            self._bar = _new_bar(row["env_steps"], total_steps)
        self._bar.total = total_steps
        self._bar.set_postfix_str(f"{_return_text(row)}, batch {row['batch_size']}", refresh=False)
        self._bar.update(row["env_steps"] - self._bar.n)

    def _print(self, text: str, stream: Any) -> None:
        if self._bar is not None:
            self._bar.clear()
        show(text, stream)


def _new_bar(steps: int, total: int | None) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # its monitor thread would outlive the run
        _lock = threading.RLock()

    layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left, {rate_fmt}{postfix}"
    # tqdm's own measure hides the bar on a terminal that reports no size, as `docker -t` can.
    screen = shutil.get_terminal_size()
    return Bar(
        ncols=screen.columns - 1,
        nrows=screen.lines,
        total=total,
        initial=steps,
        unit=" steps",
        unit_scale=True,
        file=sys.stdout,
        bar_format=layout if total else None,
    )


def _return_text(row: dict[str, Any]) -> str:
    value = row["episode_return"]
    return "return -" if value is None else f"return {value:.5g}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"
