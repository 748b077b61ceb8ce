"""The program of a rank that a caller started: an ordinary Trainer, run on the caller's behalf."""

import io
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout, suppress
from typing import Any

from ppo_mpi.base.messages import Console
from ppo_mpi.errors import UsageError
from ppo_mpi.launch.channel import Channel, Parcels
from ppo_mpi.parallel.process import (
    end_now,
    keep_freed_memory,
    launcher_rank,
    start_without_thread_pools,
)
from ppo_mpi.parallel.signals import STOP_SIGNALS

_SECONDS_BETWEEN_REPORTS = 0.1


class Rank:
    def __init__(self, channel: Channel, caller_pid: int) -> None:
        self.channel, self._parcels = channel, Parcels()
        self._inbox: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
        self._has_sent_config = False
        threading.Thread(target=self._listen, args=[caller_pid], daemon=True).start()

    @property
    def _trainer(self) -> Any:
        return self._parcels.trainer

    def run(self) -> None:
        from ppo_mpi.parallel.watchdog import Watchdog

        Watchdog.hand_over = lambda failure: self.report_failure(
            failure.rank, failure.text, failure.stack
        )
        self.channel.send("hello", launcher_rank())
        _, (interpreter, job, in_step) = self._inbox.get()
        interpreter.adopt()
        trainer, base, options, callback, attributes, definitions, edits = self._parcels.unpack(job)
        definitions.adopt()
        # The caller has read the same options, and has said what there is to say about them.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            base.__init__(trainer, **options)
        vars(trainer).update(attributes)
        if trainer.rank == 0:
            trainer._console, trainer._from_caller.edits = _Relay(self), edits
        self._obey(wait=True)
        epochs = base.fitter(trainer, callback)
        for epoch, row in epochs:
            if in_step and trainer.rank == 0:
                self.report_state()
                self.channel.send("epoch", epoch, row)
            if not self._obey(wait=in_step):
                epochs.close()
        if trainer.rank == 0:
            self.report_state()
            self.channel.send("summary", trainer._summary)

    def report_state(self) -> None:
        trainer, user_state, config = self._trainer, {}, {}
        for key, value in list(trainer.user_state.items()):
            with suppress(Exception):  # the checkpoint names what cannot be kept
                user_state[key] = self._parcels.pack(value)
        if trainer._task and not self._has_sent_config:
            self._has_sent_config = True
            config = {k: v for k, v in vars(trainer._config).items() if type(v) in (str, int)}
        counters = {name: getattr(trainer, name) for name in ("metrics", "env_steps", "grad_steps")}
        self.channel.send(
            "state", counters, trainer._pending.asked, user_state, config, trainer.out
        )

    def report_failure(self, rank: int, text: str, stack: str) -> None:
        parcel = None
        with suppress(Exception):
            parcel = self._parcels.pack(error) if (error := sys.exception()) else None
        self.channel.send("failure", f"rank {rank} {text}", stack, parcel)

    def _obey(self, wait: bool) -> bool:
        """Do what the caller has asked. False if it has left its loop."""
        trainer = self._trainer
        while wait or not self._inbox.empty():
            with trainer._world.pulse:  # a caller may take as long as it likes
                kind, content = self._inbox.get()
            if kind == "ask":
                self._answer(*content)
                continue
            self._apply(*content)
            if wait:
                return kind != "leave"
        return True

    def _apply(self, requests: Any, calls: Any, logged: Any, stop: bool, user_state: Any) -> None:
        trainer = self._trainer
        for values in requests:
            trainer._pending.set_params(values)
        trainer._pending.calls += calls
        trainer._pending.logged |= logged
        trainer._pending.stop |= stop
        for key, parcel in user_state.items():
            if parcel is None:
                trainer.user_state.pop(key, None)
            else:
                trainer.user_state[key] = self._parcels.unpack(parcel)

    def _answer(self, name: str, arguments: tuple[Any, ...] | None) -> None:
        try:
            member = getattr(self._trainer, name)
            answer = self._parcels.pack(member if arguments is None else member(*arguments))
        except Exception as error:
            cause = (
                error if isinstance(error, UsageError) else f"{name} failed on rank 0: {error!r}"
            )
            answer = self._parcels.pack(UsageError(str(cause)))
        self.channel.send("answer", answer)

    def _listen(self, caller_pid: int) -> None:
        while True:
            while not self.channel.connection.poll(1):
                try:
                    os.kill(caller_pid, 0)  # a process that the caller forked holds its socket too
                except OSError:
                    end_now()
            kind, content = self.channel.receive()
            if kind == "closed":
                end_now()
            elif kind == "signal":
                signal.pthread_kill(threading.main_thread().ident or 0, *content)
            else:
                self._inbox.put((kind, content))


class _Relay(Console):
    """Rank 0 speaks through the caller's console."""

    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self._rank, self._send = rank, rank.channel.send

    def say(self, text: str) -> None:
        self._send("console", "say", text)

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._send("console", "warn", text)

    def progress(self, row: dict[str, Any], total_steps: int | None) -> None:
        self._unprinted = row, total_steps
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            self._print_line()

    def end_progress(self) -> None:
        self._print_line()
        self._send("console", "end_progress")

    def _print_line(self) -> None:
        self._rank.report_state()
        if self._unprinted:
            self._send("console", "progress", *self._unprinted)
            self._unprinted = None


def main(address: str, caller_pid: str) -> None:
    start_without_thread_pools()
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, encoding="utf-8", errors="backslashreplace")
    with STOP_SIGNALS:
        try:
            (connected := socket.socket(socket.AF_UNIX)).connect(address)
        except OSError:  # the caller died as the ranks were starting
            with suppress(OSError):
                os.unlink(address)
                os.rmdir(os.path.dirname(address))
            end_now()
        rank = Rank(Channel(connected), int(caller_pid))
        try:
            rank.run()
        except BaseException as error:
            text = f"failed: {type(error).__name__}: {error}"
            rank.report_failure(launcher_rank(), text, traceback.format_exc())
            if not isinstance(error, UsageError):  # which all ranks raise alike
                rank.channel.send("abandoned")
                threading.Event().wait()  # the caller ends the job, with no word from the launcher


if __name__ == "__main__":
    main(*sys.argv[1:])
