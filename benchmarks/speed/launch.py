"""Start one run in a fresh process and read its figures."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.comparisons import BARE, COMPILED_PEERS, REJAX, RLTOOLS, SB3, TRL, Ours, Peer
from benchmarks.speed.measurement import BenchError, Measurement, steady_state
from benchmarks.speed.workloads import (
    BARE_COMMAND,
    CORES,
    GROUP,
    LEARNING_RATE,
    MINATAR_GAME,
    NEW_TOKENS,
    PROMPTS,
    TEXT_LEARNING_RATE,
    Workload,
)
from ppo_mpi.config.values import flag_of

ROOT = Path(__file__).resolve().parents[2]
VENVS = Path(os.environ.get("BENCH_VENVS", ROOT))
CACHE = VENVS / "runs" / "bench"
TIMEOUT = 240
# A measurement covers at least this long.
SECONDS = 5.0

_MODULES = {SB3: "sb3_ppo", REJAX: "rejax_ppo", RLTOOLS: "rltools_ppo", BARE: "bare_envs"}
_MODULES[TRL] = "trl_grpo"
_ENVIRONMENT = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
    # Open MPI 4 and 5 refuse more ranks than cores, and would move ranks off the chosen cores.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # ppo_mpi starts from a warm compile cache, so rejax gets one too.
    "JAX_COMPILATION_CACHE_DIR": str(CACHE / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    "JAX_PLATFORMS": "cpu",
}


class Ended(NamedTuple):
    output: str
    seconds: float
    # Of its largest process.
    peak_bytes: int


def python_for(peer: str) -> str:
    if peer not in COMPILED_PEERS:
        return sys.executable
    return str(VENVS / f".venv-{COMPILED_PEERS[peer]}" / "bin" / "python")


def execute(command: list[str]) -> Ended:
    """On a timeout or an interrupt, end all that it started."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.monotonic()
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except FileNotFoundError:
            raise BenchError(f"{command[0]} is missing; scripts/bench installs it") from None
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                if time.monotonic() > began + TIMEOUT:
                    raise BenchError(f"no result after {TIMEOUT} s from {shlex.join(command)}")
                time.sleep(0.02)
            process.returncode = os.waitstatus_to_exitcode(ended[1])
        finally:
            if process.poll() is None:
                _end(process)
        output.seek(0), errors.seek(0)
        if process.returncode:
            tail = "\n".join((output.read() + errors.read()).splitlines()[-15:])
            raise BenchError(f"status {process.returncode} from {shlex.join(command)}\n{tail}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Ended(output.read(), time.monotonic() - began, ended[2].ru_maxrss * unit)


def _end(process: subprocess.Popen[bytes]) -> None:
    # TERM first: mpirun's ranks have sessions of their own, and only mpirun can pass it on.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(timeout=5)


def our_command(run: Ours, out: Path, seconds: float) -> list[str]:
    launcher = ["mpirun", "-n", str(run.ranks)] if run.ranks > 1 else []
    options: dict[str, object] = {"out": out}
    if run.workload != BARE_COMMAND:
        options |= _our_options(run.workload) | {"total_steps": 10**9, "max_minutes": seconds / 60}
        options["shards"] = run.ranks  # a run's own flags come later, and may ask for more
    words = [*launcher, sys.executable, "-m", "ppo_mpi.train"]
    for name, value in options.items():
        values = () if value is True else value if isinstance(value, tuple) else [value]
        words += [flag_of(name), *map(str, values)]
    return [*words, *run.flags]


def _our_options(workload: Workload) -> dict[str, object]:
    if workload.lora_rank is not None:
        return {
            **{"lm": workload.env, "prompts": PROMPTS, "chat_template": True, "algo": "grpo"},
            **{"reward": "benchmarks.speed.workloads:by_turns", "lora_rank": workload.lora_rank},
            **{"num_envs": workload.num_envs, "micro_batch_size": workload.batch_size},
            **{"group_size": GROUP, "max_new_tokens": NEW_TOKENS, "lr": TEXT_LEARNING_RATE},
            "threads": CORES,
        }
    sizes = "env", "num_envs", "rollout_steps", "batch_size", "epochs"
    options = {name: getattr(workload, name) for name in sizes} | {"lr": LEARNING_RATE}
    if workload.atari:
        return options | {"preset": "atari", "vector": "sync"}
    if workload.minatar:
        options |= {"encoder": "small", "env_kwargs": json.dumps(MINATAR_GAME)}
    network = {"hidden": workload.hidden, "activation": workload.activation}
    return options | network | {"preset": "textbook"}


def measure_ours(run: Ours, least_seconds: float = SECONDS) -> Measurement:
    """A run's limit also counts its first iteration, so one that falls short is run for longer."""
    allowance = 0.3
    while True:
        with tempfile.TemporaryDirectory() as folder:
            out, launched_at = Path(folder) / "run", time.time()
            ended = execute(our_command(run, out, least_seconds + allowance))
            summary = json.loads((out / "summary.json").read_text())
            rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first = rows[0]["seconds"]
        if run.workload == BARE_COMMAND or rows[-1]["seconds"] - first >= least_seconds:
            break
        allowance = 1.2 * max(first, allowance)
    setting = {key: summary[key] for key in ("backend", "vector")}
    found = steady_state(rows, summary["started_at"] - launched_at, setting)
    return replace(found, whole_seconds=ended.seconds, peak_bytes=ended.peak_bytes)


def measure_peer(peer: Peer, setting: dict[str, str | int]) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        out, launched_at = Path(folder) / "result.json", time.time()
        request = {"workload": peer.workload.name, "setting": setting, "seconds": SECONDS}
        module = f"benchmarks.speed.peers.{_MODULES[peer.label]}"
        ended = execute(
            [python_for(peer.label), "-m", module, json.dumps(request | {"out": str(out)})]
        )
        result = json.loads(out.read_text())
    found = steady_state(result["rows"], result["started_at"] - launched_at, setting)
    return replace(found, whole_seconds=ended.seconds, peak_bytes=ended.peak_bytes)
