"""Turn INT, TERM, USR1 and their like into a request to stop at the next iteration boundary."""

import os
import signal
import threading
import time
from types import FrameType
from typing import Any

# A terminal and a launcher can each deliver the same keypress.
_SAME_PRESS_SECONDS = 0.1
# A closed terminal and schedulers' warnings. What `nohup` or a script has set for them stays.
_IF_FATAL = signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU


class StopSignals:
    """A context, which may be entered again while it is open. A second INT interrupts at once."""

    def __init__(self) -> None:
        self.received: str | None = None
        # Whether a second INT has come.
        self.insisted = False
        self._interrupted_at: float | None = None
        self._before: dict[int, Any] = {}
        self._depth = 0
        self._forking = threading.local()

    def __enter__(self) -> "StopSignals":
        self._depth += 1
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
                self._before[number] = signal.signal(number, self._handle)
            for number in _IF_FATAL:
                if signal.getsignal(number) is signal.SIG_DFL:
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

    def hold_off_interrupts(self, seconds: float) -> None:
        """While an ending run saves its work or its report, which a keypress must not cost."""
        if self._depth:
            self._interrupted_at = time.monotonic() + seconds

    def hold_term(self) -> None:
        """Before a fork. A TERM that reached the child while it had our handler would be lost."""
        if self._before:
            self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release_term(self, in_child: bool) -> None:
        """A child must die of TERM, by which `multiprocessing` ends it before it waits for it.

        It goes on surviving INT and USR1, which reach a whole job and ask it to finish a rollout.
        """
        if (mask := vars(self._forking).pop("mask", None)) is not None:
            if in_child:
                signal.signal(signal.SIGTERM, self._before.get(signal.SIGTERM) or signal.SIG_DFL)
                self._before, self._depth, self.received = {}, 0, None
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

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
os.register_at_fork(
    before=STOP_SIGNALS.hold_term,
    after_in_parent=lambda: STOP_SIGNALS.release_term(in_child=False),
    after_in_child=lambda: STOP_SIGNALS.release_term(in_child=True),
)
