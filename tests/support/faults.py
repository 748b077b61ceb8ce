"""Kill a random rank or the launcher at random moments, and resume with the same command line.

Every run must end with the bits and the logs of one that was never disturbed.
"""

import argparse
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.jobs import command, started
from tests.support.processes import all_gone, ranks_of, shared_memory_of, wait_until
from tests.support.runs import assert_same_run, summary, tiny_flags

ITERATIONS = 100
# Start-up includes creating the folder, and rewinding its logs on a resume.
MOMENTS = {"start-up": 1, "training": 5, "save": 4}


class Trial:
    def __init__(self, folder, seed, max_ranks):
        self.folder, self.rng, self.max_ranks = Path(folder), random.Random(seed), max_ranks
        self.tally = Counter(kills=0)
        steps = 2 * max_ranks * 32
        self.flags = tiny_flags(
            seed=seed,
            algo="ppo-ewma",
            shards=max_ranks,
            num_envs=2 * max_ranks,
            rollout_steps=32,
            total_steps=ITERATIONS * steps,
            checkpoint_every=steps,
            batch_schedule=f"0:32,{3 * steps}:48,{40 * steps}:64",
            lr_schedule="linear",
            normalize_obs=True,
            normalize_reward=True,
        )

    @property
    def run(self):
        return self.folder / f"run-{self.tally['runs that matched']}"

    def play(self, rounds, say=print):
        command("train", "--out", self.folder / "reference", *self.flags)
        while self.tally["kills"] < rounds:
            if account := self._kill_one_job():
                say(f"{self.tally['kills']:3}: {account}")
            else:
                self._compare()
        command("train", "--resume", self.run, *self.flags)
        self._compare()
        return self.tally

    def _compare(self):
        assert summary(self.run)["status"] == "finished"
        assert_same_run(self.folder / "reference", self.run)
        self.tally["runs that matched"] += 1

    def _kill_one_job(self):
        """What was done; or None if the run finished first."""
        rng = self.rng
        ranks, of_launcher = rng.randint(1, self.max_ranks), rng.random() < 0.3
        (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
        saves, fraction, pick = rng.randint(1, 6), rng.random(), rng.randrange(ranks)
        words = "-m", "ppo_mpi.train", "--resume", self.run, *self.flags
        began, first = time.time_ns(), self._newest()
        with started(*words, ranks=ranks) as job:

            def wait(condition, pause):
                wait_until(lambda: job.poll() is not None or condition(), pause=pause)

            wait(lambda: len(ranks_of(job)) == ranks, 0.1)
            pids = ranks_of(job)
            if moment == "start-up":
                deadline = time.monotonic() + 3 * fraction
                wait(lambda: time.monotonic() > deadline or self._newest() > first, 0.002)
            else:
                wait(lambda: self._newest() >= first + saves, 0.004)
            litter = shared_memory_of(pids)
            if moment == "save":
                wait(lambda: self._half_written(began), 0.0002)
            time.sleep(fraction * (0.03 if moment == "training" else 0.001))
            in_save = self._half_written(began)
            if running := job.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(job.pid if of_launcher else pids[pick % len(pids)], signal.SIGKILL)
            errors = job.communicate(timeout=60)[1]
            wait_until(lambda: all_gone(pids), 60, pause=0.1)
        for path in litter:
            path.unlink(missing_ok=True)
        # A kill must never cost a checkpoint, nor make a resume inexact.
        assert "warning:" not in errors, errors
        if job.returncode == 0:
            return None
        assert running, f"The job failed by itself:\n{errors}"
        self.tally["kills"] += 1
        self.tally["of the launcher" if of_launcher else "of a rank"] += 1
        self.tally["during a save"] += in_save
        self.tally["that left a save half written"] += self._half_written(began)
        victim = "the launcher" if of_launcher else "a rank"
        return f"{ranks} ranks, killed {victim} ({moment}) after checkpoint {self._newest()}"

    def _newest(self):
        with suppress(FileNotFoundError):
            names = os.listdir(self.run / "checkpoints")
            return max((int(name) for name in names if name.isdecimal()), default=0)
        return 0

    def _half_written(self, since):
        for name in "checkpoints/.partial", ".policy.safetensors.partial":
            with suppress(FileNotFoundError):
                if (self.run / name).stat().st_mtime_ns > since:
                    return True
        return False


def main():
    parser = argparse.ArgumentParser("scripts/faults", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="how many kills [100]")
    parser.add_argument("--seed", type=int, default=0, help="of the runs and of the kills [0]")
    parser.add_argument("--max-ranks", type=int, default=3, help="a job has 1 to this many [3]")
    flags = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="ppo_mpi-faults-")
    print(f"The runs are in {folder}", flush=True)
    trial = Trial(folder, flags.seed, flags.max_ranks)
    tally = trial.play(flags.rounds, lambda line: print(line, flush=True))
    shutil.rmtree(folder)  # after a failure it stays, to be looked at
    print(", ".join(f"{count} {what}" for what, count in tally.items()))


if __name__ == "__main__":
    main()
