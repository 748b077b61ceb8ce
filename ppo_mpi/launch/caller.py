"""Trainer(ranks=N) in the process that made it, which trains nothing itself.

Its state is a copy of rank 0's, and what it is asked for goes on to the ranks. In `fitter()` the
ranks wait for it after each epoch, so a change takes hold where it would in a script under mpirun.
"""

import os
import signal
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ppo_mpi.base.messages import inert
from ppo_mpi.config.values import read_count
from ppo_mpi.errors import TrainingError, UsageError
from ppo_mpi.launch.channel import Channel, Definitions, Interpreter, Parcels
from ppo_mpi.launch.mpirun import Mpirun, find_mpirun
from ppo_mpi.parallel.signals import STOP_SIGNALS
from ppo_mpi.parallel.world import World
from ppo_mpi.run.failures import DEBUG_VARIABLE
from ppo_mpi.tasks.policy_file import StoredPolicy

# After a failure, the ranks have this long to report it and to end by themselves.
_SECONDS_TO_REPORT = 60.0


class RankTraceback(Exception):
    """The cause of an exception that was raised on a rank."""


def ranks_to_start(ranks: Any, comm: Any, world: World) -> int:
    """0 if this process is to be a rank itself."""
    count = world.size if ranks is None else read_count("ranks", ranks)
    if ranks is not None and comm is not None:
        raise UsageError("ranks starts a job, and comm names one that runs. Give one of them.")
    if count != world.size > 1:
        raise UsageError(
            f"ranks={count} starts ranks itself, but a launcher has started {world.size}. "
            "Leave out ranks, or the launcher."
        )
    if count == world.size or os.environ.get(DEBUG_VARIABLE):
        return 0
    find_mpirun()
    return count


class Caller:
    def __init__(self, trainer: Any, base: type, ranks: int, options: dict[str, Any]) -> None:
        self._trainer, self._base, self.ranks, self._options = trainer, base, ranks, options
        self._parcels = Parcels(trainer)
        # Whether the ranks wait for the body of a loop over `fitter()`.
        self.in_step = True
        self._channels: dict[int, Channel] = {}
        self._events: Iterator[tuple[Any, str, tuple[Any, ...]]] | None = None
        self._user_state = self._packed_user_state()
        self._failure: tuple[str, str, bytes | None] | None = None
        self._signalled = self.has_begun = False

    def train(self, callback: Any) -> Generator[tuple[int, dict[str, Any]], None, None]:
        job = self._job(callback)
        self._trainer._has_started = True
        self._trainer._start.checkpoint = None  # rank 0 reads its own
        with STOP_SIGNALS, Mpirun(self.ranks, "ppo_mpi.launch.rank") as mpirun:
            self._events = mpirun.events()
            try:
                yield from self._follow(job)
            except (KeyboardInterrupt, GeneratorExit):
                self._interrupt(mpirun)
                raise
            finally:
                self._events = None
                self._trainer._console.end_progress()
        if self._failure:
            raise self._error(*self._failure)
        if not self._trainer._summary:
            said = " ".join(word for word in mpirun.complaint.split() if word.strip("-="))
            raise TrainingError(
                f"The ranks ended before the run did, with status {mpirun.process.returncode}. "
                f"{inert(said) or 'One may have been killed, as for lack of memory.'}"
            )

    def model(self) -> Any:
        if self._events:
            return self._ask("model", None)
        modules = self._final_modules
        return modules if len(modules) > 1 else next(iter(modules.values()))

    def save_policy(self, path: Path) -> None:
        if self._events:
            self._ask("save_policy", (path.absolute(),))
            return
        tensors = {
            f"{policy}/{name}" if policy else name: tensor.numpy(force=True)
            for policy, module in self._final_modules.items()
            for name, tensor in module.state_dict().items()
        }
        replace(StoredPolicy.read(self._trainer.out), tensors=tensors).write_for_user(path, 0)

    @cached_property
    def _final_modules(self) -> dict[str | None, Any]:
        """Kept, so that what the caller does to them after the run is what it saves."""
        from ppo_mpi.policy import load_policy

        config = self._trainer._config
        own: dict[str, Any] = {"model": config.model, "distribution": config.distribution}
        names = dict.fromkeys(StoredPolicy.read(self._trainer.out).agents.values()) or [None]
        return {name: load_policy(self._trainer.out, agent=name, **own).module for name in names}

    def _job(self, callback: Any) -> tuple[Interpreter, bytes, bool]:
        """Packed only now, so that functions find the globals that were set after Trainer(...)."""
        attributes = {k: v for k, v in vars(self._trainer).items() if not k.startswith("_")}
        definitions = Definitions.here(self._options, self._parcels)
        edits = self._trainer._handover().edits
        job = self._trainer, self._base, self._options, callback, attributes, definitions, edits
        try:
            return Interpreter.here(), self._parcels.pack(job), self.in_step
        except Exception:
            self._trainer._summary, self.in_step = None, True  # so that it may be tried again
            parts = self._options | {"The callback": callback} | attributes | definitions.main
            for name, part in parts.items():
                try:
                    self._parcels.pack(part)
                except Exception as error:
                    raise UsageError(
                        f"{name} cannot be sent to the ranks: {error}. Make that object inside "
                        "the function or class that uses it, or move them into a module."
                    ) from None
            raise

    def _follow(self, job: Any) -> Generator[tuple[int, dict[str, Any]], None, None]:
        assert self._events
        deadline = float("inf")
        for channel, kind, content in self._events:
            if kind == "hello":
                self._channels[content[0]] = channel
                if len(self._channels) == self.ranks:
                    self._send("job", *job)
                    self._send("go", *self._requests())
            elif kind == "epoch":
                try:
                    yield content
                    reply = "go"
                except GeneratorExit:  # the ranks finish the iteration unseen, and stop
                    if STOP_SIGNALS.insisted:
                        raise
                    reply = "leave"
                STOP_SIGNALS.reclaim()  # a notebook sets its own handler for each cell
                self._pass_on_signal()
                self._send(reply, *self._requests())
            elif kind == "failure":
                # Rank 0 repeats another rank's failure, without its exception.
                if not self._failure or (content[2] and content[0] == self._failure[0]):
                    self._failure = content
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_REPORT)
            elif kind == "abandoned" or time.monotonic() > deadline:
                return
            else:
                self._hear(kind, content)

    def _hear(self, kind: str, content: tuple[Any, ...]) -> None:
        trainer = self._trainer
        if kind == "state":
            self._copy_state(*content)
        elif kind == "console":
            getattr(trainer._console, content[0])(*content[1:])
        elif kind == "summary":
            trainer._summary = content[0]
        elif len(self._channels) == self.ranks:
            self._pass_on_signal()
            # During fit(), only another thread can ask for anything.
            if not self.in_step and any(requests := self._requests(with_user_state=False)):
                self._channels[0].send("go", *requests)

    def _copy_state(
        self, counters: Any, asked: Any, user_state: Any, config: Any, out: Any
    ) -> None:
        trainer = self._trainer
        vars(trainer._state).update(counters)
        trainer._pending.asked, trainer._start.out = asked, out
        self.has_begun |= bool(config)
        if config:
            trainer._config, trainer._preview = replace(trainer._config, **config), None
        trainer.user_state.clear()
        trainer.user_state.update({k: self._parcels.unpack(v) for k, v in user_state.items()})
        self._user_state = self._packed_user_state()

    def _requests(self, with_user_state: bool = True) -> tuple[Any, ...]:
        pending, before = self._trainer._pending, self._user_state
        now = self._user_state = self._packed_user_state() if with_user_state else before
        changed = {key: now.get(key) for key in now | before if now.get(key) != before.get(key)}
        taken = pending.requests, pending.calls, pending.logged, pending.stop, changed
        pending.requests, pending.calls, pending.logged, pending.stop = [], [], {}, False
        return taken

    def _packed_user_state(self) -> dict[Any, bytes]:
        return {key: self._parcels.pack(value) for key, value in self._trainer.user_state.items()}

    def _send(self, kind: str, *content: Any) -> None:
        for channel in self._channels.values():
            channel.send(kind, *content)

    def _pass_on_signal(self) -> None:
        if STOP_SIGNALS.received and not self._signalled:
            self._signalled = True
            self._send("signal", signal.Signals[STOP_SIGNALS.received])

    def _interrupt(self, mpirun: Mpirun) -> None:
        """A second INT. The ranks get it too, so that the summary says how the run ended."""
        deadline, pressed = time.monotonic() + _SECONDS_TO_REPORT / 2, 0.0
        for _ in mpirun.events() if len(self._channels) == self.ranks else ():
            if time.monotonic() > deadline:
                break
            if time.monotonic() > pressed + 1:
                pressed = time.monotonic()
                self._channels[0].send("signal", signal.SIGINT)

    def _ask(self, name: str, arguments: tuple[Any, ...] | None) -> Any:
        if not (self.in_step and self._events):
            raise UsageError(f"During fit() with ranks, only a callback can use {name}.")
        self._channels[0].send("ask", name, arguments)
        for _, kind, content in self._events:
            if kind == "answer":
                if isinstance(answer := self._parcels.unpack(content[0]), UsageError):
                    raise answer
                return answer
        raise TrainingError("The ranks have ended. Continue with Trainer(resume=trainer.out).")

    def _error(self, text: str, stack: str, parcel: bytes | None) -> Exception:
        error: Any = None
        with suppress(Exception):  # not every exception can be made again from its arguments
            error = self._parcels.unpack(parcel) if parcel else None
        if isinstance(error, UsageError):
            return UsageError(str(error))
        error = error if isinstance(error, Exception) else TrainingError(text)
        if stack:
            error.__cause__ = RankTraceback(inert(f"{text.partition(':')[0]}:\n{stack.rstrip()}"))
        return error
