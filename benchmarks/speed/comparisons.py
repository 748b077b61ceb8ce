"""The runs, and the targets that their figures are held to."""

from dataclasses import dataclass, field, replace

from benchmarks.speed.workloads import CHEETAH, NARROW, PONG, WIDE, Workload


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

    def with_sync_vector(self) -> "Ours":
        iterations = max(self.iterations // 2, 3)
        return replace(self, iterations=iterations, flags=(*self.flags, "--vector", "sync"))


@dataclass(frozen=True)
class Peer:
    """A run of another program, in its best setting."""

    workload: Workload
    label: str


Run = Ours | Peer

SB3 = "Stable-Baselines3"
REJAX = "rejax"
BARE = "bare environments"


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

# Iteration counts give about three seconds a run on two current cores; Pong needs more.
_NARROW = Ours(NARROW, 2, 300)
_WIDE = Ours(WIDE, 2, 120)
_CHEETAH = Ours(CHEETAH, 2, 32)
_NARROW_8 = Ours(NARROW, 8, 100, ("--shards", "8"))
_NATIVE = ("--reduce", "native")

COMPARISONS: tuple[Comparison, ...] = (
    Ratio("narrow", _NARROW, Peer(NARROW, SB3), 10),
    Ratio("narrow", _NARROW, Peer(NARROW, REJAX), None),
    Ratio("wide", _WIDE, Peer(WIDE, SB3), 12),
    Ratio("wide", _WIDE, Peer(WIDE, REJAX), 1.5),
    Ratio("cheetah", _CHEETAH, Peer(CHEETAH, SB3), 10),
    Ratio("cheetah", _CHEETAH, Peer(CHEETAH, BARE), 0.6),
    Ratio("pong", Ours(PONG, 2, 3), Peer(PONG, SB3), 1.5),
    Ratio("pong", Ours(PONG, 2, 4, ("--precision", "bf16")), Peer(PONG, SB3), 2.5),
    Ratio("torch", Ours(NARROW, 1, 36, ("--backend", "torch")), Peer(NARROW, SB3), 1.5),
    Ratio("scaling", _WIDE, Ours(WIDE, 1, 70), 1.7),
    Ratio("scaling", _CHEETAH, Ours(CHEETAH, 1, 20), 1.7),
    Ratio("scaling", _NARROW_8, Ours(NARROW, 2, 150, ("--shards", "8")), 0.5),
    Ratio("reduce", _NARROW, replace(_NARROW, flags=_NATIVE), 0.95),
    Ratio("reduce", _CHEETAH, replace(_CHEETAH, flags=_NATIVE), 0.95),
    Startup("startup", Ours(NARROW, 1, 150), 3),
    Startup("startup", _NARROW_8, 12),
)

GROUPS = tuple(dict.fromkeys(comparison.group for comparison in COMPARISONS))


def sync_twin(comparison: Comparison) -> Ratio | None:
    """The same comparison with a peer, without the help of a native vector environment."""
    if isinstance(comparison, Ratio) and isinstance(comparison.baseline, Peer):
        return replace(comparison, run=comparison.run.with_sync_vector(), target=None)
    return None
