"""The replay buffer."""

import itertools
import numbers
from collections.abc import Generator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.buffers.columns import Layout, Ring, flatten, to_numpy
from ppo_mpi.buffers.metrics import Ledger, Metric, merge_reports
from ppo_mpi.buffers.prefetch import prefetched
from ppo_mpi.buffers.sampling import Sampler, SumTree, row_priorities
from ppo_mpi.errors import UsageError

_FORMAT = 1
# The buffer's own columns. The user's are keyed by tuples, so the two cannot clash.
_NOTES = ("episodes", "add_number", "drawn", "priority")


class ReplayBuffer:
    """Keeps the newest `capacity` rows, and samples them with replacement.

    A row is a sequence if the top-level key `done` has shape [rows, steps], and otherwise one
    step. With `prioritized`, a row is drawn with probability P ∝ priority^alpha and weighted by
    (N·P)^−beta over the batch's largest weight. Draw k depends only on `seed`, k and the
    contents, so `prefetch`, the number of batches prepared on a thread, never changes the data.
    Mean metrics cover the last `smoothing_window` samples. Use a buffer from one thread at a time.
    """

    def __init__(
        self,
        capacity: int,
        *,
        prioritized: bool = False,
        prefetch: int = 0,
        seed: int = 0,
        alpha: float = 0.6,
        beta: float = 0.4,
        smoothing_window: int = 100,
    ) -> None:
        self._ring = Ring(_whole("capacity", capacity, least=1))
        self._tree = SumTree(self.capacity) if prioritized else None
        self._prefetch = _whole("prefetch", prefetch, least=0)
        self._seed = _whole("seed", seed, least=0)
        self._alpha = _exponent("alpha", alpha)
        self._beta = _exponent("beta", beta)
        self._ledger = Ledger(_whole("smoothing_window", smoothing_window, least=1))
        self._layout: Layout | None = None
        self._adds = 0
        self._draws = 0
        self._top_priority = 1.0
        self._prepared: Generator[tuple[np.ndarray, Tree], None, None] | None = None
        # A streak is a run of samples of one size with no change to the buffer between them.
        self._streak_size = 0
        self._streak = 0
        self._last_streak = 0

    def __len__(self) -> int:
        return len(self._ring)

    @property
    def capacity(self) -> int:
        return self._ring.capacity

    @property
    def beta(self) -> float:
        """The importance weights' exponent. Set it to anneal."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._discard_prepared()
        self._beta = _exponent("beta", beta)

    @property
    def smoothing_window(self) -> int:
        return self._ledger.window

    @smoothing_window.setter
    def smoothing_window(self, samples: int) -> None:
        self._ledger.window = _whole("smoothing_window", samples, least=1)

    def add(self, tensordict: Mapping[str, Any], priorities: Any = None) -> None:
        """Copy in rows, which lie along axis 0. By default they get the highest priority yet."""
        layout, rows = flatten(tensordict)
        self._check_fits(layout)
        count = len(next(iter(rows.values())))
        if priorities is None:
            rows["priority"] = np.full(count, self._top_priority)
        else:
            self._check_prioritized()
            rows["priority"] = row_priorities(priorities, count)
        done = rows.get(("done",), np.zeros(count, bool))
        rows["episodes"] = (done != 0).reshape(count, layout.steps_per_row).sum(axis=1)
        rows["add_number"] = np.full(count, self._adds + 1)
        rows["drawn"] = np.zeros(count, bool)
        self._store(layout, rows)
        self._adds += 1
        self._ledger.count(
            num_env_steps_added=count * layout.steps_per_row,
            num_episodes_added=int(rows["episodes"].sum()),
        )

    def sample(self, batch_size: int) -> Tree:
        """Exactly `batch_size` rows. A prioritised buffer adds the keys `index` and `weight`."""
        size = _whole("batch_size", batch_size, least=1)
        layout = self._check_filled()
        if size != self._streak_size:
            self._discard_prepared()
            self._streak_size = size
        batch_of = partial(_batch, self._sampler(), layout, size)
        # A loop that changes the buffer after every sample would throw all prepared work away.
        worth_preparing = self._prefetch and (self._streak or self._last_streak != 1)
        if self._prepared is None and worth_preparing:
            self._prepared = prefetched(map(batch_of, itertools.count(self._draws)), self._prefetch)
        try:
            ids, batch = next(self._prepared) if self._prepared else batch_of(self._draws)
        except BaseException:
            self._discard_prepared()
            raise
        self._streak += 1
        self._draws += 1
        self._count_sample(ids)
        return batch

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Set the priorities of a sample's `index`, from shape [rows] or [rows, steps].

        Rows evicted since the sample are skipped. A repeated row takes its last priority.
        """
        tree = self._check_prioritized()
        ids = self._check_ids(index, least=0)
        values = row_priorities(priorities, len(ids))
        ids, last = np.unique(ids[::-1], return_index=True)
        stored = ids >= self._ring.first_id
        if not stored.any():
            return
        slots, values = self._ring.slots(ids[stored]), values[::-1][last][stored]
        self._discard_prepared()
        self._ring.columns["priority"][slots] = values
        tree.set(slots, values**self._alpha)
        self._top_priority = float(values.max(initial=self._top_priority))

    def get_metrics(self, comm: Any = None) -> dict[str, float | int | None]:
        """This buffer's figures, or all ranks' if every rank passes an mpi4py communicator.

        Reading clears the interval counters.
        """
        report = self.report()
        return merge_reports([report] if comm is None else comm.allgather(report))

    def report(self) -> dict[str, Metric]:
        """The metrics in the form that `merge_reports` takes. Clears the interval counters."""
        episodes = self._ring.columns["episodes"].sum() if len(self) else 0
        return {
            "num_env_steps": Metric(len(self) * self._steps_per_row),
            "num_episodes": Metric(int(episodes)),
            **self._ledger.report(),
        }

    def contents(self) -> Tree:
        """A copy of every stored row, oldest first."""
        if self._layout is None:
            return {}
        return self._layout.gather(self._ring.columns, self._ring.slots(self.ids()))

    def ids(self) -> np.ndarray:
        """The ids of `contents()`. Rows are numbered from 0 as they are added."""
        return self._ring.ids()

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids and weights (None if uniform) of the next sample, without gathering its rows."""
        size = _whole("count", count, least=0)
        self._check_filled()
        self._discard_prepared()
        ids, weights = self._sampler().draw(self._draws, size)
        self._draws += 1
        self._count_sample(ids)
        return ids, weights

    def count_sampled(self, ids: Any) -> None:
        """Count rows that the caller picked itself as one sample."""
        self._count_sample(self._check_ids(ids, least=self._ring.first_id))

    def resize(self, capacity: int) -> None:
        """Change the capacity, keeping the newest rows with their ids and priorities."""
        capacity = _whole("capacity", capacity, least=1)
        if capacity == self.capacity:
            return
        rows = {key: self._ring.oldest(key, len(self)) for key in self._ring.columns}
        lost = max(len(self) - capacity, 0)
        self._refill(capacity, self._ring.first_id, rows)
        if lost:
            self._count_evicted(lost, int(rows["episodes"][:lost].sum()))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as nested dicts and lists of NumPy arrays and JSON values."""
        keys = [*self._layout.leaves, *_NOTES] if self._layout else []
        return {
            "format": _FORMAT,
            "capacity": self.capacity,
            "seed": self._seed,
            "first_id": self._ring.first_id,
            "adds": self._adds,
            "draws": self._draws,
            "top_priority": self._top_priority,
            "beta": self._beta,
            "metrics": self._ledger.to_json(),
            "layout": self._layout.to_json() if self._layout else None,
            "columns": [self._ring.oldest(key, len(self)) for key in keys],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Become the saved buffer. `prioritized`, `alpha` and `prefetch` stay as constructed."""
        layout, rows, ledger = self._read(state)
        self._refill(state["capacity"], state["first_id"], rows)
        self._layout, self._ledger = layout, ledger
        self._seed, self._adds, self._draws = state["seed"], state["adds"], state["draws"]
        self._top_priority, self._beta = state["top_priority"], state["beta"]

    def absorb(self, state: Mapping[str, Any]) -> None:
        """Append a saved buffer's rows and add its counters, to resume with fewer buffers.

        The rows keep their priorities and get new ids. Any that do not fit count as evicted.
        """
        layout, rows, ledger = self._read(state)
        if layout is not None:
            self._check_fits(layout)
            self._store(layout, rows | {"add_number": rows["add_number"] + self._adds})
        self._ledger.absorb(ledger)
        self._adds += state["adds"]
        self._draws += state["draws"]  # so that a rank that keeps its seed repeats no draw
        self._top_priority = max(self._top_priority, state["top_priority"])

    def continue_totals(self, metrics: Mapping[str, Any]) -> None:
        """Add the lifetime totals of a `get_metrics()` reading whose rows are gone.

        The rows that it held count as evicted.
        """
        self._ledger.continue_totals(metrics)
        self._ledger.count(
            num_env_steps_evicted=metrics.get("num_env_steps", 0),
            num_episodes_evicted=metrics.get("num_episodes", 0),
        )

    def close(self) -> None:
        """Join the prefetch thread. The buffer stays usable, without prefetch."""
        self._discard_prepared()
        self._prefetch = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": None}

    @property
    def _steps_per_row(self) -> int:
        return self._layout.steps_per_row if self._layout else 1

    def _sampler(self) -> Sampler:
        return Sampler(self._ring, self._tree, self._seed, self._beta)

    def _discard_prepared(self) -> None:
        """Comes before every change that a draw could see: the thread reads without a lock."""
        if self._prepared is not None:
            self._prepared.close()
            self._prepared = None
        if self._streak:
            self._last_streak, self._streak = self._streak, 0

    def _store(self, layout: Layout, rows: Mapping[Any, np.ndarray]) -> None:
        self._discard_prepared()
        lost = max(len(self) + len(rows["episodes"]) - self.capacity, 0)
        old = min(lost, len(self))
        lost_episodes = rows["episodes"][: lost - old].sum()
        if old:
            lost_episodes += self._ring.oldest("episodes", old).sum()
        slots = self._ring.append(rows)
        self._layout = self._layout or layout
        if self._tree is not None:
            self._tree.set(slots, self._ring.columns["priority"][slots] ** self._alpha)
        self._top_priority = float(rows["priority"].max(initial=self._top_priority))
        self._count_evicted(lost, int(lost_episodes))

    def _refill(self, capacity: int, first_id: int, rows: Mapping[Any, np.ndarray]) -> None:
        self._discard_prepared()
        ring = Ring(capacity, first_id)
        slots = ring.append(rows) if rows else None
        tree = None if self._tree is None else SumTree(capacity)
        if tree is not None and slots is not None:
            tree.set(slots, ring.columns["priority"][slots] ** self._alpha)
        self._ring, self._tree = ring, tree

    def _read(
        self, state: Mapping[str, Any]
    ) -> tuple[Layout | None, dict[Any, np.ndarray], Ledger]:
        """Unpack a saved state, refusing a damaged one before anything has changed."""
        remedy = "Pass what ReplayBuffer.state_dict() returned, whole."
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise UsageError(f"This is not a buffer's state of format {_FORMAT}. {remedy}")
        if missing := sorted(ReplayBuffer(1).state_dict().keys() - state.keys()):
            raise UsageError(f"The buffer's state lacks {missing}. {remedy}")
        try:
            ledger = Ledger.from_json(state["metrics"])
            if state["layout"] is None:
                return None, {}, ledger
            layout = Layout.from_json(state["layout"])
            shapes: dict[Any, tuple[int, ...]] = dict.fromkeys(_NOTES, ())
            shapes |= {path: leaf.shape for path, leaf in layout.leaves.items()}
            keys = [*layout.leaves, *_NOTES]
            rows: dict[Any, np.ndarray] = dict(zip(keys, state["columns"], strict=True))
            for key, column in rows.items():
                if column.shape != (len(rows["drawn"]), *shapes[key]):
                    raise ValueError(f"column {key} has shape {column.shape}")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"The buffer's state is damaged: {error!r}. {remedy}") from error
        self._check_names(layout)
        return layout, rows, ledger

    def _count_evicted(self, rows: int, episodes: int) -> None:
        self._ledger.count(
            num_env_steps_evicted=rows * self._steps_per_row, num_episodes_evicted=episodes
        )

    def _count_sample(self, ids: np.ndarray) -> None:
        if not len(ids):
            return
        columns, steps = self._ring.columns, self._steps_per_row
        slots = self._ring.slots(ids)
        distinct = np.unique(slots)
        first_uses = len(distinct) - int(columns["drawn"][distinct].sum())
        columns["drawn"][distinct] = True
        self._ledger.count_sample(
            steps=len(ids) * steps,
            distinct=len(distinct) * steps,
            reused=(len(ids) - first_uses) * steps,
            age_steps=int((self._ring.next_id - 1 - ids).sum()) * steps * steps,
            age_adds=int((self._adds - columns["add_number"][slots]).sum()) * steps,
        )

    def _check_fits(self, layout: Layout) -> None:
        self._check_names(layout)
        if self._layout is not None:
            self._layout.check_accepts(layout)

    def _check_names(self, layout: Layout) -> None:
        taken = {path[0] for path in layout.leaves} & {"index", "weight"}
        if taken and self._tree is not None:
            raise UsageError(
                f"A prioritised sample uses the keys 'index' and 'weight' itself. "
                f"Rename or remove {sorted(taken)} before adding."
            )

    def _check_filled(self) -> Layout:
        if self._layout is None or not len(self):
            raise UsageError("The buffer is empty. Add at least one row before sampling.")
        return self._layout

    def _check_prioritized(self) -> SumTree:
        if self._tree is None:
            raise UsageError("This buffer has no priorities. Create it with prioritized=True.")
        return self._tree

    def _check_ids(self, index: Any, least: int) -> np.ndarray:
        ids = np.atleast_1d(to_numpy(index))
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise UsageError(
                f"Row ids must be integers of shape [rows], not {ids.dtype} of shape {ids.shape}. "
                "Pass a sample's 'index'."
            )
        unknown = ids[(ids < least) | (ids >= self._ring.next_id)]
        if unknown.size:
            raise UsageError(
                f"This buffer has no row with id {unknown[0]}: it holds {len(self)} rows from id "
                f"{self._ring.first_id}. Pass ids from its own samples or ids()."
            )
        return ids.astype(np.int64)


# A function, not a method: a thread that held the buffer would keep a dropped one alive.
def _batch(sampler: Sampler, layout: Layout, size: int, number: int) -> tuple[np.ndarray, Tree]:
    ids, weights = sampler.draw(number, size)
    batch = layout.gather(sampler.ring.columns, sampler.ring.slots(ids))
    if weights is not None:
        batch |= {"index": layout.beside_rows(ids), "weight": layout.beside_rows(weights)}
    return ids, batch


def _whole(name: str, value: Any, least: int) -> int:
    is_whole = isinstance(value, numbers.Integral) or (
        isinstance(value, float) and value.is_integer()
    )
    if not is_whole or value < least:
        raise UsageError(f"{name}={value!r} must be a whole number of at least {least}.")
    return int(value)


def _exponent(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name}={value!r} must be a number from 0 to 1.")
    return float(value)
