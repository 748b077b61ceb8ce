"""After a failure: save the last finished iteration from the ranks' snapshots, and say so."""

import sys
import time
from contextlib import suppress
from typing import Any

from ppo_mpi.job.changes import DIVERGED
from ppo_mpi.job.failures import debugging_advice
from ppo_mpi.job.iteration import Run
from ppo_mpi.job.snapshots import Snapshot
from ppo_mpi.parallel.printing import show
from ppo_mpi.parallel.questions import Ask, NoAnswer
from ppo_mpi.parallel.watchdog import INTERRUPTED, Failure
from ppo_mpi.storage.folder import RunFolder

_WHAT_IS_HELD = "held"
_SECONDS_TO_CATCH_UP = 3.0


class Rescue:
    """It often runs on the watchdog's thread, while the main thread is stuck or still at work."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self._held: dict[int, Snapshot] = {}

    def answer(self, question: Any) -> Any:
        """On every rank, to rank 0."""
        run = self.run
        if not run:
            return set(), None
        if question == _WHAT_IS_HELD:
            self._held = run.checkpointer.snapshots.held
            return set(self._held), run.stage
        number, part = question
        return run.checkpointer.share(self._held[number], part)

    def report(self, failure: Failure, ask: Ask) -> None:
        """On rank 0."""
        if not (self.run and self.run.folder):
            return
        run, folder = self.run, self.run.folder
        stage = self._save(run, failure, ask)
        with suppress(OSError):  # a full disk may be what failed
            if failure.status == INTERRUPTED:
                run.end("stopped", "a second SIGINT")
            else:
                # Changes after this iteration may be to blame.
                before = run.context.state.iteration - 1
                if stage == DIVERGED:
                    before = run.checkpointer.saved_iteration or 0
                cause = f"rank {failure.rank} {failure.text}"
                run.end("failed", cause, failed_in=stage, suspect_after=before)
        with suppress(OSError):
            show(self._advice(run, folder, failure), sys.stderr)
        folder.release()  # an aborted job never closes it

    def _save(self, run: Run, failure: Failure, ask: Ask) -> str | None:
        """Returns the stage of the iteration at which the failure came."""
        snapshots, stage, common = run.checkpointer.snapshots, None, set[int]()
        self.answer(_WHAT_IS_HELD)
        if not failure.is_silence:
            with suppress(NoAnswer):
                held, stages = _once_level(ask, run.context.world.size)
                stage, common = stages[failure.rank], set.intersection(*held)
        if snapshots.has_diverged:
            stage = DIVERGED
        try:
            run.checkpointer.rescue(ask, self._held, common)
        except Exception as error:  # it must not hide the failure itself
            cause = error if isinstance(error, OSError) else repr(error)
            run.recorder.warn(f"Saving after the failure went wrong too. {cause}")
        return stage

    def _advice(self, run: Run, folder: RunFolder, failure: Failure) -> str:
        saved, config = run.checkpointer.saved_iteration, run.context.config
        if saved is None or folder.lacks_checkpoint():
            text = f"{folder.path} has no checkpoint, so --resume starts the run over."
        else:
            text = f"{folder.path} holds the run up to iteration {saved}. Go on with --resume."
        if failure.is_a_fault and not config.scratch:
            text += "\n" + debugging_advice(folder.path, config, failure.evidence)
        return text


def _once_level(ask: Ask, ranks: int) -> tuple[Any, Any]:
    """Each rank's snapshots and stage. One may still be taking what the failed rank has already."""
    deadline = time.monotonic() + _SECONDS_TO_CATCH_UP
    while True:
        held, stages = zip(*ask(range(ranks), _WHAT_IS_HELD), strict=True)
        if len({max(own, default=0) for own in held}) == 1 or time.monotonic() > deadline:
            return held, stages
        time.sleep(0.05)
