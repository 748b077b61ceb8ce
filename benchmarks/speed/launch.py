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
from pathlib import Path

from benchmarks.speed.comparisons import BARE, COMPILED_PEERS, REJAX, RLTOOLS, SB3, Ours, Peer
from benchmarks.speed.measurement import BenchError, Measurement, steady_state
from benchmarks.speed.workloads import LEARNING_RATE

ROOT = Path(__file__).resolve().parents[2]
VENVS = Path(os.environ.get("BENCH_VENVS", ROOT))
CACHE = VENVS / "runs" / "bench"
TIMEOUT = 240
PEER_SECONDS = 2.5

_MODULES = {SB3: "sb3_ppo", REJAX: "rejax_ppo", RLTOOLS: "rltools_ppo", BARE: "bare_envs"}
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


def python_for(peer: str) -> str:
    if peer not in COMPILED_PEERS:
        return sys.executable
    return str(VENVS / f".venv-{COMPILED_PEERS[peer]}" / "bin" / "python")


def execute(command: list[str]) -> str:
    """Return the command's output. On a timeout or an interrupt, end all that it started."""
    try:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise BenchError(f"{command[0]} is missing; scripts/bench installs it") from None
    try:
        output, errors = process.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        raise BenchError(f"no result after {TIMEOUT} s from {shlex.join(command)}") from None
    finally:
        if process.poll() is None:
            _end(process)
    if process.returncode:
        tail = "\n".join((output + errors).splitlines()[-15:])
        raise BenchError(f"status {process.returncode} from {shlex.join(command)}\n{tail}")
    return output


def _end(process: subprocess.Popen[str]) -> None:
    # TERM first: mpirun's ranks have sessions of their own, and only mpirun can pass it on.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(timeout=5)


def our_command(run: Ours, out: Path) -> list[str]:
    workload = run.workload
    launcher = ["mpirun", "-n", str(run.ranks)] if run.ranks > 1 else []
    if workload.atari:
        model = ["--preset", "atari", "--vector", "sync"]
    else:
        model = ["--preset", "textbook", "--hidden", *map(str, workload.hidden)]
        model += ["--activation", workload.activation]
    options = {
        "--env": workload.env,
        "--num-envs": workload.num_envs,
        "--shards": run.ranks,  # a run's own flags come later, and may ask for more
        "--rollout-steps": workload.rollout_steps,
        "--batch-size": workload.batch_size,
        "--epochs": workload.epochs,
        "--lr": LEARNING_RATE,
        "--total-steps": run.iterations * workload.iteration_steps,
        "--out": out,
    }
    flags = [str(word) for option in options.items() for word in option]
    return [*launcher, sys.executable, "-m", "ppo_mpi.train", *model, *flags, *run.flags]


def measure_ours(run: Ours) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        launched_at = time.time()
        execute(our_command(run, out))
        summary = json.loads((out / "summary.json").read_text())
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    setting = {key: summary[key] for key in ("backend", "vector")}
    return steady_state(rows, summary["started_at"] - launched_at, setting)


def measure_peer(peer: Peer, setting: dict[str, str | int]) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "result.json"
        request = {
            "workload": peer.workload.name,
            "setting": setting,
            "seconds": PEER_SECONDS,
            "out": str(out),
        }
        module = f"benchmarks.speed.peers.{_MODULES[peer.label]}"
        launched_at = time.time()
        execute([python_for(peer.label), "-m", module, json.dumps(request)])
        result = json.loads(out.read_text())
    return steady_state(result["rows"], result["started_at"] - launched_at, setting)
