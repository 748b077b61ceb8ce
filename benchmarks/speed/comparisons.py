"""The runs, and the targets that their figures are held to."""

from dataclasses import dataclass, field, replace

from benchmarks.speed.workloads import CHEETAH, DOCKING, NARROW, PENDULUM, PONG, WIDE, Workload


@dataclass(frozen=True)
class Ours:
    """A run of the ppo_mpi command. Equal runs are measured once, whoever asks for them."""

    workload: Workload
    ranks: int
    iterations: int = field(compare=False)
    flags: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        return " ".join([f"ppo_mpi, {ranks}", *self.flags])

    def but(self, iterations: int, *flags: str, ranks: int | None = None) -> "Ours":
        return Ours(self.workload, ranks or self.ranks, iterations, (*self.flags, *flags))


@dataclass(frozen=True)
class Peer:
    """A run of another program, in its best setting."""

    workload: Workload
    label: str


Run = Ours | Peer

SB3 = "Stable-Baselines3"
REJAX = "rejax"
RLTOOLS = "rl-tools"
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
class Startup:
    """Seconds from launch to the first env step, which should be under `target`."""

    group: str
    run: Ours
    target: float

    @property
    def runs(self) -> tuple[Run, ...]:
        return (self.run,)

    @property
    def label(self) -> str:
        return f"start-up of {self.run.label}"


Comparison = Ratio | Startup

# Iteration counts give two or three seconds a run on two current cores; Pong needs more.
_SYNC, _SHARDS, _NATIVE = ("--vector", "sync"), ("--shards", "8"), ("--reduce", "native")
_NARROW, _WIDE, _CHEETAH = Ours(NARROW, 2, 600), Ours(WIDE, 2, 150), Ours(CHEETAH, 2, 32)
_NARROW_1 = Ours(NARROW, 1, 500)
_SYNC_1 = _NARROW_1.but(150, *_SYNC)
_NARROW_8 = _NARROW.but(150, *_SHARDS, ranks=8)
_DOCKING = Ours(DOCKING, 1, 500)

COMPARISONS: tuple[Comparison, ...] = (
    Ratio("narrow", _NARROW, Peer(NARROW, REJAX), 1.5),
    Ratio("narrow", _NARROW.but(200, *_SYNC), Peer(NARROW, SB3), 10),
    Ratio("wide", _WIDE, Peer(WIDE, REJAX), 3),
    Ratio("wide", _WIDE.but(35, *_SYNC), Peer(WIDE, SB3), None),
    Ratio("cheetah", _CHEETAH, Peer(CHEETAH, SB3), 16),
    Ratio("cheetah", _CHEETAH.but(20, *_SYNC), Peer(CHEETAH, SB3), None),
    Ratio("cheetah", _CHEETAH, Peer(CHEETAH, BARE), 0.9),
    Ratio("pendulum", Ours(PENDULUM, 2, 300), Peer(PENDULUM, RLTOOLS), 1),
    Ratio("pendulum", Ours(PENDULUM, 1, 250), Peer(PENDULUM, RLTOOLS), None),
    Ratio("docking", _DOCKING, _DOCKING.but(100, *_SYNC), 3),
    Ratio("shards", _NARROW_1.but(400, *_SHARDS), _NARROW_1, 0.8),
    Ratio("shards", _SYNC_1.but(150, *_SHARDS), _SYNC_1, 0.8),
    Ratio("scaling", _WIDE, _WIDE.but(80, ranks=1), 1.7),
    Ratio("scaling", _CHEETAH, _CHEETAH.but(18, ranks=1), 1.7),
    Ratio("crowded", _NARROW_8, _NARROW.but(400, *_SHARDS), None),
    Ratio("pong", Ours(PONG, 2, 3), Peer(PONG, SB3), 1.5),
    Ratio("pong", Ours(PONG, 2, 4, ("--precision", "bf16")), Peer(PONG, SB3), 2.5),
    Ratio("torch", _NARROW_1.but(36, "--backend", "torch", *_SYNC), Peer(NARROW, SB3), 1.5),
    Ratio("reduce", _NARROW, replace(_NARROW, flags=_NATIVE), 0.95),
    Ratio("reduce", _CHEETAH, replace(_CHEETAH, flags=_NATIVE), 0.95),
    Startup("startup", _NARROW_1, 3),
    Startup("startup", _NARROW_8, 12),
)

GROUPS = tuple(dict.fromkeys(comparison.group for comparison in COMPARISONS))
