"""Time ppo_mpi beside Stable-Baselines3 on one GPU. scripts/gpu-check runs this."""

import argparse
import sys

import torch

from benchmarks.speed.comparisons import SB3, Ours, Peer
from benchmarks.speed.launch import measure_ours, measure_peer
from benchmarks.speed.measurement import BenchError, require_equal_work, speed_ratio
from benchmarks.speed.workloads import PONG, WIDE_MLP, Workload
from ppo_mpi import UsageError
from ppo_mpi.nets.devices import pick_device

ROUNDS = 2


def compare(workload: Workload, device: str, rounds: int) -> None:
    """One rank, and two that share the GPU, against the better of the peer's vector forms."""
    flags = "--backend", "torch", "--device", device, "--vector", "sync"
    peer = Peer(workload, SB3)
    kinds = ["DummyVecEnv", *["SubprocVecEnv"] * workload.atari]
    settings = [{"threads": 1, "vector": kind, "device": device} for kind in kinds]
    runs = [Ours(workload, ranks, flags) for ranks in (1, 2)]
    taken = [
        [*(measure_peer(peer, setting) for setting in settings), *map(measure_ours, runs)]
        for _ in range(rounds)
    ]
    require_equal_work([measurement for row in taken for measurement in row])
    theirs = [max(row[: len(settings)], key=lambda m: m.rate) for row in taken]
    for run, *ours in zip(runs, *(row[len(settings) :] for row in taken), strict=True):
        ratio = speed_ratio(ours, theirs)
        rates = (f"{sum(m.rate for m in side) / rounds:,.0f}" for side in (ours, theirs))
        spread = f"{ratio.median:.2f}× ({ratio.low:.2f}–{ratio.high:.2f})"
        print("|", " | ".join([workload.name, str(run.ranks), *rates, spread]), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--describe", action="store_true", help="name the GPU, and stop")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=ROUNDS)
    flags = parser.parse_args()
    try:
        device = pick_device(flags.device, 0)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU"
        print(f"{name}, torch {torch.__version__}")
        if not flags.describe:
            print(f"\n| Workload | Ranks | Env steps/s | {SB3} | Ratio |\n" + "|---" * 5 + "|")
            for workload in WIDE_MLP, PONG:
                compare(workload, flags.device, flags.rounds)
    except (UsageError, BenchError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
