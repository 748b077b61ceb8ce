"""The runs, and the targets that their figures are held to."""

from dataclasses import dataclass

from benchmarks.speed.workloads import (
    BARE_COMMAND,
    CHEETAH,
    DOCKING,
    GRPO,
    GRPO_LORA,
    MINATAR,
    NARROW,
    PENDULUM,
    PONG,
    WIDE,
    Workload,
)


@dataclass(frozen=True)
class Ours:
    """A run of the ppo_mpi command. Equal runs are measured once, whoever asks for them."""

    workload: Workload
    ranks: int
    flags: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        return " ".join([f"ppo_mpi, {ranks}", *self.flags])


@dataclass(frozen=True)
class Peer:
    """A run of another program, in its best setting."""

    workload: Workload
    label: str


Run = Ours | Peer

SB3 = "Stable-Baselines3"
REJAX = "rejax"
RLTOOLS = "rl-tools"
TRL = "TRL"
BARE = "bare environments"
# These compile an environment of their own into their loop, and each has a venv of its own.
COMPILED_PEERS = {REJAX: "rejax", RLTOOLS: "rltools"}


@dataclass(frozen=True)
class Ratio:
    """The speed of `run` over that of `baseline`, which should be at least `target`."""

    group: str
    run: Ours
    baseline: Run
    target: float | None

    @property
    def runs(self) -> tuple[Run, ...]:
        return self.run, self.baseline

    @property
    def label(self) -> str:
        return f"{self.run.label} / {self.baseline.label}"


@dataclass(frozen=True)
class Duration(Ratio):
    """The time of the whole command over that of `baseline`, which should be at most `target`."""

    @property
    def label(self) -> str:
        return f"time from launch to exit: {super().label}"


_SYNC, _SHARDS = ("--vector", "sync"), ("--shards", "8")

COMPARISONS: tuple[Ratio, ...] = (
    Ratio("narrow", Ours(NARROW, 2), Peer(NARROW, REJAX), 2),
    Ratio("narrow", Ours(NARROW, 2, _SYNC), Peer(NARROW, SB3), 10),
    Ratio("wide", Ours(WIDE, 2), Peer(WIDE, REJAX), 4),
    Ratio("wide", Ours(WIDE, 2, _SYNC), Peer(WIDE, SB3), None),
    Ratio("cheetah", Ours(CHEETAH, 2, _SYNC), Peer(CHEETAH, SB3), None),
    Ratio("cheetah", Ours(CHEETAH, 2), Peer(CHEETAH, BARE), None),
    Ratio("pendulum", Ours(PENDULUM, 1), Peer(PENDULUM, RLTOOLS), 1.2),
    Ratio("pendulum", Ours(PENDULUM, 2), Peer(PENDULUM, RLTOOLS), 2),
    Ratio("scaling", Ours(NARROW, 2), Ours(NARROW, 1), 1.5),
    Ratio("scaling", Ours(WIDE, 2), Ours(WIDE, 1), 1.85),
    Ratio("scaling", Ours(CHEETAH, 2), Ours(CHEETAH, 1), 1.8),
    Ratio("shards", Ours(NARROW, 1, _SHARDS), Ours(NARROW, 1), 0.9),
    Ratio("docking", Ours(DOCKING, 1), Ours(DOCKING, 1, _SYNC), None),
    Duration("crowded", Ours(BARE_COMMAND, 8), Ours(BARE_COMMAND, 2), 3),
    Ratio("minatar", Ours(MINATAR, 2), Peer(MINATAR, SB3), 6),
    Ratio("pong", Ours(PONG, 2), Peer(PONG, SB3), 2.5),
    Ratio("pong", Ours(PONG, 2, ("--precision", "bf16")), Peer(PONG, SB3), None),
    Ratio("grpo", Ours(GRPO, 1), Peer(GRPO, TRL), 2),
    Ratio("grpo", Ours(GRPO_LORA, 1), Peer(GRPO_LORA, TRL), 2),
)

GROUPS = tuple(dict.fromkeys(comparison.group for comparison in COMPARISONS))
