"""Turn INT, TERM and USR1 into a request to stop at the next iteration boundary."""

import signal
import threading
import time
from types import FrameType
from typing import Any

# A terminal and a launcher can each deliver the same keypress.
_SAME_PRESS_SECONDS = 0.1


class StopSignals:
    """A context, which may be entered again while it is open. A second INT interrupts at once."""

    def __init__(self) -> None:
        self.received: str | None = None
        # Whether a second INT has come.
        self.insisted = False
        self._interrupted_at: float | None = None
        self._before: dict[int, Any] = {}
        self._depth = 0

    def __enter__(self) -> "StopSignals":
        self._depth += 1
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            if threading.current_thread() is threading.main_thread():
                for number, handler in self._before.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self.received, self._interrupted_at, self._before = None, None, {}
            self.insisted = False

    def reclaim(self) -> None:
        """Take the signals back from libraries that set their own handlers as they load."""
        if threading.current_thread() is threading.main_thread():
            for number in self._before:
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.received = signal.Signals(number).name
        if number == signal.SIGINT:
            if self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
            elif time.monotonic() - self._interrupted_at > _SAME_PRESS_SECONDS:
                self.insisted = True
                raise KeyboardInterrupt


# Handlers belong to the process, so there is one of these.
STOP_SIGNALS = StopSignals()
