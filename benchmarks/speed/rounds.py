"""Measure the runs in turn, round after round, so that a drifting machine hits all alike."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.speed.comparisons import Ours, Peer, Ratio, Run
from benchmarks.speed.launch import measure_ours, measure_peer
from benchmarks.speed.measurement import BenchError, Measurement
from benchmarks.speed.probe import best_setting
from benchmarks.speed.workloads import WORKLOADS


@dataclass
class Results:
    """A run is in `measured`, with one figure a round, or in `failed`, with the reason."""

    comparisons: list[Ratio]
    measured: dict[Run, list[Measurement]] = field(default_factory=dict)
    failed: dict[Run, str] = field(default_factory=dict)

    @property
    def runs(self) -> list[Run]:
        """Each run once, with those of one workload next to each other."""
        runs = dict.fromkeys(run for comparison in self.comparisons for run in comparison.runs)
        return sorted(runs, key=lambda run: list(WORKLOADS).index(run.workload.name))

    def fail(self, run: Run, error: BenchError) -> None:
        self.measured.pop(run, None)
        self.failed[run] = str(error)
        _say(f"{run.workload.name}: {run.label} failed: {error}")


def run_rounds(comparisons: Sequence[Ratio], rounds: int, machine: str, *, probe: str) -> Results:
    results = Results(list(comparisons))
    settings = {}
    for peer in (run for run in results.runs if isinstance(run, Peer)):
        try:
            settings[peer] = best_setting(peer, machine, probe=probe)
        except BenchError as error:
            results.fail(peer, error)
    _warm_compile_cache(results.runs)
    for number in range(1, rounds + 1):
        # Alternate the direction, so that no run always follows the same neighbour.
        for run in results.runs[:: 1 if number % 2 else -1]:
            if run in results.failed:
                continue
            try:
                m = measure_ours(run) if isinstance(run, Ours) else measure_peer(run, settings[run])
            except BenchError as error:
                results.fail(run, error)
                continue
            results.measured.setdefault(run, []).append(m)
            _say(f"round {number}/{rounds} {run.workload.name}: {run.label}: {m.rate:,.1f}/s")
    return results


def _warm_compile_cache(runs: Sequence[Run]) -> None:
    workloads = dict.fromkeys(run.workload for run in runs if isinstance(run, Ours))
    for workload in (own for own in workloads if not own.atari and own.lora_rank is None):
        try:
            measure_ours(Ours(workload, ranks=1), least_seconds=0.01)
        except BenchError as error:
            _say(f"warm-up on {workload.env} failed: {error}")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
