"""What the program prints. Any module, on any rank, calls `log.info` or `log.warning`."""

import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, TextIO

from ppo_mpi.base.secrets import hidden
from ppo_mpi.errors import worded

_SECONDS_BETWEEN_LINES = 2.0
_CONSOLES: list["Console"] = []


class _ToConsole(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console = _CONSOLES[-1] if _CONSOLES else Console()
        tell = console.warn if record.levelno >= logging.WARNING else console.say
        tell(worded(record.getMessage()))


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = hidden(record.getMessage()), ()
    return True


log = logging.getLogger("ppo_mpi")
log.addHandler(_ToConsole())
log.addFilter(_hide_secrets)
log.setLevel(logging.INFO)
log.propagate = False  # a script's own handlers would repeat each line, once for every rank


class Console:
    """While it is entered, it prints for `log`: on rank 0 alone, and each warning once."""

    def __init__(self, is_root: bool = True, may_draw: bool = False) -> None:
        self.quiet = False
        self._is_root, self._may_draw = is_root, may_draw
        self._warned: set[str] = set()
        self._for_root: list[str] = []
        self._bar: Any = None
        self._next_line = 0.0
        self._unprinted: tuple[dict[str, Any], int | None] | None = None

    def __enter__(self) -> "Console":
        log.disabled = False  # a script's dictConfig disables every logger that it does not name
        _CONSOLES.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _CONSOLES.remove(self)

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
        if self._may_draw and (sys.stdout.isatty() or "ipykernel" in type(sys.stdout).__module__):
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
                f"{' | '.join(_figures(row))} | "
                f"{rate:,.{0 if rate >= 10 else 2}f} steps/s{left}"
            )

    def _draw_bar(self, row: dict[str, Any], total_steps: int | None) -> None:
        if self._bar is None:
            self._bar = _new_bar(row["env_steps"], total_steps)
        self._bar.total = total_steps
        self._bar.set_postfix_str(", ".join(_figures(row)), refresh=False)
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


def _figures(row: dict[str, Any]) -> list[str]:
    def shown(name: str, form: str) -> str:
        return "-" if row.get(name) is None else format(row[name], form)

    return [
        f"return {shown('episode_return', '.5g')}",
        f"batch {row['batch_size']}",
        f"KL {shown('approx_kl', '.2g')}",
        f"explained {shown('explained_variance', '.2f')}",
    ]


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}"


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


def inert(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal only shows them."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def show(text: str, stream: TextIO) -> None:
    """Print a flushed line that no encoding, and no reader that has left, can make fail."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    line = inert(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(line, file=stream, flush=True)
    except OSError:
        # Ctrl-C ends `| tee` at once, and a terminal can close or a log's disk fill, while the run
        # still has its checkpoint to save.
        discard_output(stream)


def discard_output(stream: TextIO) -> None:
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
