"""Kill jobs at random moments, and resume them with the same options, over several kinds of run.

Every run must end with the bits and the logs of one that was never disturbed. Most jobs are forked
from this process, which has imported everything; the rest are real mpirun jobs on several ranks.
A kill loses the training since the job's newest checkpoint, and the most seconds of that are told.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from ppo_mpi import Trainer
from tests.support.jobs import started
from tests.support.processes import all_gone, ranks_of, shared_memory_of, wait_until
from tests.support.runs import TINY, assert_same_run, rows, summary

SHARDS, STEPS = 3, 96  # of an iteration
KINDS = {
    "ewma": {
        "env": "CartPole-v1",
        "algo": "ppo-ewma",
        "batch_schedule": f"0:32,{3 * STEPS}:48,{15 * STEPS}:64",
        "lr_schedule": "linear",
        "normalize_obs": True,
        "normalize_reward": True,
    },
    "steered": {"env": "tests.support.faulty:Drift"},
    "native": {"env": "CartPole-v1", "vector": "native", "eval_every": 700, "eval_episodes": 3},
    "replay": {"env": "Pendulum-v1", "replay_iterations": 3, "prioritized": True, "staleness": 1},
    "ppg": {"env": "tests.support.faulty:Drift", "algo": "ppg", "phase_iterations": 4},
    "gru": {"env": "CartPole-v1", "recurrent": "gru", "memory_size": 4, "chunk_steps": 4},
}
# Start-up includes creating the folder, and rewinding its logs on a resume.
MOMENTS = {"start-up": 1, "training": 5, "save": 4}


def steer(trainer, epoch, step):
    trainer.user_state["steps"] = trainer.user_state.get("steps", 0) + 1
    trainer.lr = 1e-3 / (1 + trainer.user_state["steps"] / 100)
    if step % 25 == 0:
        trainer.set_params(num_envs=5 + step % 3, batch_size=24 + step % 20)
        trainer.call_envs("set_wind", step % 7 / 100)


def train(run, kind, seed, iterations, every):
    sizes = {"num_envs": 2 * SHARDS, "shards": SHARDS, "total_steps": int(iterations) * STEPS}
    options = TINY | sizes | {"checkpoint_every": every, "seed": seed} | KINDS[kind]
    Trainer(resume=run, **options).fit(steer if kind == "steered" else None)


class Forked(multiprocessing.get_context("fork").Process):
    """A job of one rank, with as much of Popen's interface as a trial uses."""

    def __init__(self, log, arguments):
        super().__init__()
        self.log, self.arguments = log, arguments

    def run(self):
        sys.stderr = self.log.open("w", buffering=1)
        train(*self.arguments)

    def poll(self):
        return self.exitcode

    def communicate(self, timeout):
        self.join(timeout)
        return "", self.log.read_text()


class Trial:
    """With `every`, a checkpoint comes after so many steps. Otherwise runs save as by default."""

    def __init__(self, folder, kind, seed, iterations, every=None):
        self.folder, self.rng = Path(folder, kind), random.Random(f"{kind} {seed}")
        self.arguments = kind, seed, iterations, every
        self.tally, self.seconds_lost = Counter(kills=0), []
        # Training is killed up to this long after a checkpoint: over a whole interval, or two.
        self.span = 0.03 if every else 1.5

    @property
    def run(self):
        return self.folder / f"run-{self.tally['runs that matched']}"

    def play(self, rounds, under_mpirun, say=print):
        """Kill `rounds` jobs, of which `under_mpirun` have several ranks."""
        train(self.folder / "reference", *self.arguments)
        launched = set(self.rng.sample(range(rounds), under_mpirun))
        while self.tally["kills"] < rounds:
            ranks = self.rng.randint(2, SHARDS) if self.tally["kills"] in launched else 1
            if account := self._kill_one_job(ranks):
                say(f"{self.arguments[0]} {self.tally['kills']:3}: {account}")
            else:
                self._compare()
        train(self.run, *self.arguments)
        self._compare()
        return self.tally

    def _compare(self):
        runs = self.folder / "reference", self.run
        assert summary(self.run)["status"] == "finished"
        assert_same_run(*runs)
        assert rows(runs[0], "changes") == rows(runs[1], "changes")
        assert len({(run / "best_policy.safetensors").read_bytes() for run in runs}) == 1
        self.tally["runs that matched"] += 1

    @contextmanager
    def _job(self, ranks):
        if ranks > 1:
            script = "import sys; from tests.support.faults import train; train(*sys.argv[1:])"
            with started("-c", script, self.run, *self.arguments, ranks=ranks) as job:
                wait_until(lambda: job.poll() is not None or len(ranks_of(job)) == ranks, pause=0.1)
                yield job, ranks_of(job)
            return
        job = Forked(self.folder / "errors", (self.run, *self.arguments))
        job.log.write_text("")
        job.start()
        try:
            yield job, [job.pid]
        finally:
            job.kill()
            job.join()

    def _kill_one_job(self, ranks):
        """What was done; or None if the run finished first."""
        rng = self.rng
        of_launcher = rng.random() < 0.3 and ranks > 1
        (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
        saves, fraction, pick = rng.randint(1, 2), rng.random(), rng.randrange(ranks)
        saves = saves if self.arguments[-1] else 1
        began, first = time.time_ns(), self._newest()
        with self._job(ranks) as (job, pids):

            def wait(condition, pause):
                wait_until(lambda: job.poll() is not None or condition(), 300, pause)

            if moment == "start-up":
                deadline = time.monotonic() + fraction * (3 if ranks > 1 else 0.1)
                wait(lambda: time.monotonic() > deadline or self._newest() > first, 0.002)
            else:
                wait(lambda: self._newest() >= first + saves, 0.01 if ranks > 1 else 0.004)
            litter = shared_memory_of(pids) if ranks > 1 else []
            if moment == "save":
                wait(lambda: self._half_written(began), 0.0005)
            time.sleep(fraction * (self.span if moment == "training" else 0.001))
            in_save, killed_at = self._half_written(began), time.time()
            if running := job.poll() is None:
                with suppress(ProcessLookupError):
                    os.kill(job.pid if of_launcher else pids[pick % len(pids)], signal.SIGKILL)
            errors, status = job.communicate(timeout=60)[1], job.poll()
            if ranks > 1:
                wait_until(lambda: all_gone(pids), 60, pause=0.1)
        for path in litter:
            path.unlink(missing_ok=True)
        # A kill must never cost a checkpoint, nor make a resume inexact.
        warnings = [line for line in errors.splitlines() if line.startswith("warning:")]
        assert all("so the live change to" in line for line in warnings), errors
        if status == 0:
            return None
        assert running, f"The job failed by itself:\n{errors}"
        assert ranks > 1 or status == -signal.SIGKILL, errors
        victim = "the launcher" if of_launcher else "one rank of several" if ranks > 1 else "a fork"
        self.tally.update({"kills": 1, f"of {victim}": 1, "during a save": in_save})
        self.tally["that left a save half written"] += self._half_written(began)
        self.seconds_lost.append(lost := self._lost(began / 1e9, killed_at))
        return f"killed {victim} ({moment}) after checkpoint {self._newest()}, {lost:.2f} s lost"

    def _lost(self, began, killed_at):
        """The seconds for which the job had trained since its newest checkpoint."""
        since = summary(self.run)["started_at"] if (self.run / "summary.json").exists() else 0
        if since < began:  # it was still starting
            return 0.0
        if newest := self._newest():
            arrays = self.run / "checkpoints" / f"{newest:06d}" / "arrays.safetensors"
            since = max(since, arrays.stat().st_mtime)
        return max(0.0, killed_at - since)

    def _newest(self):
        with suppress(FileNotFoundError):
            names = os.listdir(self.run / "checkpoints")
            return max((int(name) for name in names if name.isdecimal()), default=0)
        return 0

    def _half_written(self, since):
        with suppress(FileNotFoundError):
            for folder in self.run, self.run / "checkpoints":
                for name in os.listdir(folder):
                    is_partial = name.startswith((".partial", ".policy", ".best_policy"))
                    if is_partial and (folder / name).stat().st_mtime_ns > since:
                        return True
        return False


def main():
    parser = argparse.ArgumentParser("scripts/faults", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="how many kills in all [100]")
    parser.add_argument("--seed", type=int, default=0, help="of the runs and of the kills [0]")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), help="[all]")
    parser.add_argument("--mpirun-share", type=float, default=0.05, help="of the kills [0.05]")
    parser.add_argument("--iterations", type=int, default=2000, help="of each run [2000]")
    flags = parser.parse_args()
    folder, total, lost = tempfile.mkdtemp(prefix="ppo_mpi-faults-"), Counter(), []
    print(f"The runs are in {folder}", flush=True)
    for place, kind in enumerate(flags.kinds):
        rounds = len(range(place, flags.rounds, len(flags.kinds)))
        trial = Trial(folder, kind, flags.seed, flags.iterations)
        launched = round(flags.mpirun_share * rounds)
        total.update(trial.play(rounds, launched, lambda line: print(line, flush=True)))
        lost += trial.seconds_lost
    shutil.rmtree(folder)  # after a failure it stays, to be looked at
    print(", ".join(f"{count} {what}" for what, count in total.items()))
    print(f"Seconds lost: {statistics.median(lost):.2f} as the median, {max(lost):.2f} at most")


if __name__ == "__main__":
    main()
