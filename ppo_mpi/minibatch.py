"""Minibatches and the epoch loop. The trainer and `minibatch_optimize` both run on this code."""

import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ppo_mpi.base.messages import LossTable
from ppo_mpi.base.trees import Tree, dealt, row_count, spans_of, tree_items, tree_map
from ppo_mpi.buffers.prefetch import prefetched
from ppo_mpi.errors import UsageError
from ppo_mpi.parallel.sums import shard_sum
from ppo_mpi.parallel.watchdog import Watchdog
from ppo_mpi.parallel.world import AgreedUsageError, World


def minibatch_sizes(total: int, batch_size: int) -> list[int]:
    """All of `batch_size` but the last. A remainder under half a batch joins the one before."""
    whole, remainder = divmod(total, batch_size)
    sizes = [batch_size] * whole
    if sizes and 2 * remainder < batch_size:
        sizes[-1] += remainder
    elif remainder:
        sizes.append(remainder)
    return sizes


def even_sizes(total: int, parts: int) -> list[int]:
    """Exactly `parts` sizes that add up to `total` and differ by at most one."""
    size, larger = divmod(total, parts)
    return [size + 1] * larger + [size] * (parts - larger)


@lru_cache(maxsize=4)
def shard_shares(counts: tuple[int, ...], sizes: tuple[int, ...]) -> np.ndarray:
    """Rows that each shard gives to each minibatch, as [shards, minibatches].

    A shard gives in proportion to what it still holds, so its shares add up to its count.
    """
    left = np.array(counts, dtype=np.int64)
    shares = np.zeros((len(counts), len(sizes)), dtype=np.int64)
    for minibatch, size in enumerate(sizes):
        held = np.cumsum(left)
        # Rounding the running total, not each share, makes the shares add up to `size`.
        edges = (held * size + held[-1] // 2) // max(held[-1], 1)
        shares[:, minibatch] = np.diff(edges, prepend=0)
        left -= shares[:, minibatch]
    shares.flags.writeable = False
    return shares


def exact_shares(counts: Sequence[int], batch_size: int) -> np.ndarray:
    """Shares that make global minibatches of exactly `batch_size` rows."""
    return shard_shares(tuple(counts), tuple(minibatch_sizes(sum(counts), batch_size)))


# One shard's share of a minibatch: its rows, its weight, and sums over it by name.
Entry = tuple[int, float, Mapping[str, float]]
# What a step returns: an entry for each of this rank's shards, and whether to halt the epoch.
StepResult = tuple[Sequence[Entry], bool]


# The fields of Totals. A plain tuple is made and sent several times as fast.
Tally = tuple[list[int], float, tuple[str, ...], list[float]]
_NO_TALLY: Tally = [], 0.0, (), []


class Totals(NamedTuple):
    """Of an epoch."""

    # Rows of each minibatch that reached the loss, measured from the tensors.
    sizes: list[int]
    weight: float
    names: tuple[str, ...]
    # Each name's sum; and then for each, the weight of the minibatches that reported it.
    sums: list[float]

    def means(self) -> dict[str, float]:
        """Sums over sums of weights: never a mean of means."""
        return {name: value / weight for name, value, weight in _by_name(self) if weight}


def _by_name(tally: Tally) -> Iterator[tuple[str, float, float]]:
    names, sums = tally[2:]
    return zip(names, sums, sums[len(names) :], strict=False)


def _added_by_name(
    figures: Iterable[tuple[str, float, float]],
) -> tuple[tuple[str, ...], list[float]]:
    values, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, value, weight in figures:
        values[name] += value
        weights[name] += weight
    return tuple(values), [*values.values(), *weights.values()]


def _tally_of(entries: Sequence[Entry], start: Tally = _NO_TALLY) -> Tally:
    figures = ((name, value, weight) for _, weight, sums in entries for name, value in sums.items())
    whole = reduce(operator.add, (weight for _, weight, _ in entries), start[1])
    sizes = start[0] + [rows for rows, _, _ in entries]
    return sizes, whole, *_added_by_name(chain(_by_name(start), figures))


def _merged_tallies(pair: list[Tally]) -> Tally:
    (sizes, weight, names, sums), (more_sizes, more_weight, more_names, more_sums) = pair
    if names == more_names:
        sums = list(map(operator.add, sums, more_sums))
    else:
        names, sums = _added_by_name(chain(*map(_by_name, pair)))
    return list(map(operator.add, sizes, more_sizes)), weight + more_weight, names, sums


# Below this size, handing a minibatch to a thread costs more than gathering it.
_PREFETCH_MIN_BYTES = 1 << 16
# Up to this size, a shuffled copy of a whole epoch stays in the cache.
_AT_ONCE_MAX_BYTES = 1 << 20


@dataclass(eq=False, slots=True)
class Minibatches(Generator[Tree, None, None]):
    """What `minibatch_gen` has decided. Compiled code reads `order`, and gathers for itself."""

    data: Mapping[str, Any]
    sizes: Sequence[int]
    # The rows, or their count.
    rows: np.ndarray | int
    rng: np.random.Generator
    # Pieces in time of each minibatch.
    pieces: int
    forever: bool
    device: Any
    prefetch: int
    constant: bool
    # How many of the first minibatches to leave out.
    skipped: int = 0
    _order: np.ndarray | None = None
    _rest: Generator[Tree, None, None] | None = None

    @property
    def order(self) -> np.ndarray:
        """The present epoch's rows, one minibatch after another."""
        if self._order is None:
            self._order = self.rng.permutation(self.rows)
        return self._order

    def minibatch(self, number: int) -> Tree:
        """One of the present epoch's, out of turn."""
        return _gatherer(self.data, self.device)(self.order[spans_of(self.sizes)[number]])

    def send(self, value: None) -> Tree:
        return next(self._rest or self._start())

    def throw(self, *error: Any) -> Tree:
        return (self._rest or self._start()).throw(*error)

    def close(self) -> None:
        self._rest = self._rest or replace(self)._epochs()
        self._rest.close()

    def _start(self) -> Generator[Tree, None, None]:
        # On a copy, which does not lead back here: so dropping this one ends the thread.
        self._rest = replace(self, _order=self.order)._epochs()
        is_wanted = self.prefetch and self.skipped < len(self.sizes)
        if is_wanted and _row_bytes(self.data) * max(self.sizes) >= _PREFETCH_MIN_BYTES:
            self._rest = prefetched(self._rest, self.prefetch)
        return self._rest

    def _epochs(self) -> Generator[Tree, None, None]:
        data = self.data
        spans = spans_of(self.sizes)[self.skipped :]
        at_once = self.constant and _bytes_of_arrays(data) <= _AT_ONCE_MAX_BYTES
        while True:
            if at_once:
                epoch: Iterable[Tree] = dealt(_gatherer(data, None)(self.order), spans)
            else:
                gather, order = _gatherer(data, self.device), _beside(data, self.order)
                epoch = (gather(order[span]) for span in spans)
            if self.pieces == 1:
                yield from epoch
            else:
                yield from (piece for whole in epoch for piece in _cut_in_time(whole, self.pieces))
            if not self.forever:
                return
            self._order = None


def minibatch_gen(
    data: Mapping[str, Any],
    *,
    batch_size: int | None = None,
    nminibatch: int | None = None,
    forever: bool = False,
    sizes: Sequence[int] | None = None,
    rows: np.ndarray | None = None,
    rng: np.random.Generator | int | None = None,
    device: Any = None,
    prefetch: int = 0,
    constant: bool = False,
) -> Minibatches:
    """Yield shuffled minibatches of a tensordict's rows, each row once an epoch.

    Give exactly one of:
      nminibatch: that many minibatches. If it exceeds the rows it must be a multiple of them,
        and each row is cut along axis 1 (time), which all leaves must share.
      batch_size: `max(rows // batch_size, 1)` minibatches, so the size is approximate.
      sizes: the exact number of rows in each minibatch.

    `rows` restricts the epoch to those indices. `rng` is a seed or generator; by default torch's
    global generator seeds the shuffle. float64 becomes float32, and tensors move to `device`, by
    default torch's default device if that is not the CPU. `prefetch` gathers that many large
    minibatches ahead on a thread. `constant` promises that the data does not change during an
    epoch, so that small data can be shuffled in one go.
    """
    _exactly_one(batch_size=batch_size, nminibatch=nminibatch, sizes=sizes)
    count, pieces = row_count(data) if rows is None else len(rows), 1
    if sizes is None:
        if count == 0:
            raise UsageError("The tensordict has no rows. Give it at least one.")
        if nminibatch is None:
            nminibatch = max(count // _positive("batch_size", batch_size), 1)
        pieces = _pieces_per_row(data, count, _positive("nminibatch", nminibatch))
        sizes = even_sizes(count, nminibatch // pieces)
    elif sum(sizes) != count or min(sizes, default=0) < 0:
        raise UsageError(f"sizes must be 0 or more each, and add up to the {count} rows.")
    chosen = tuple(sizes), count if rows is None else rows, _generator(rng), pieces
    return Minibatches(data, *chosen, forever, device, prefetch, constant)


def run_epoch(
    step: Callable[[Sequence[Tree]], StepResult] | None,
    generators: Sequence[Minibatches],
    world: World,
    shards: int,
    begun: Sequence[Tally] = (),
) -> Totals:
    """Call `step` on each minibatch: a share from the `minibatch_gen` of each of the rank's shards.

    Every shard must yield equally many shares, and `step` must halt on all ranks or none. `begun`
    has each shard's totals of the minibatches that compiled code has taken; `step` gets the rest.
    """
    own, steps = list(begun) or [_NO_TALLY] * len(generators), []
    if step:
        try:
            for generator, taken in zip(generators, own, strict=True):
                generator.skipped = len(taken[0])
            for shares in zip(*generators, strict=True):
                entries, halted = step(shares)
                steps.append(entries)
                if halted:
                    break
        finally:
            for generator in generators:
                generator.close()
        own = [_tally_of([each[n] for each in steps], start) for n, start in enumerate(own)]
    # The ranks allgather the loss dicts; in a large job they are merged on the way.
    return Totals(*world.reduce_shards(own, shards, _merged_tallies))


def minibatch_optimize(
    train_fn: Callable[..., Mapping[str, Any]],
    tensordict: Mapping[str, Any],
    *,
    nepoch: int,
    nminibatch: int | None = None,
    comm: Any = None,
    verbose: bool = False,
    epoch_fn: Callable[[], Iterable[Mapping[str, Any]]] | None = None,
    batch_size: int | None = None,
    resize: Callable[[int, dict[str, float]], int | None] | None = None,
    rng: np.random.Generator | int | None = None,
    device: Any = None,
    prefetch: int = 0,
) -> list[dict[str, float]]:
    """Call `train_fn(**minibatch)` over `nepoch` epochs, equally often on every rank.

    `train_fn` returns a dict of means over its rows. The result has one dict an epoch of those
    means over all ranks, weighted by rows. A rank's share can be empty; it then has weight zero.

    Give exactly one of `nminibatch` and `batch_size`, which is global and exact.
    `resize(epoch, means)` runs on rank 0 after each epoch, counted from 1, and returns a new
    global size or None. `epoch_fn()` returns dicts whose mean joins each epoch's result.
    With several ranks, an exception on one of them ends the job.
    """
    world = World(comm)
    table = LossTable() if verbose and world.is_root else None

    def step(shares: Sequence[Tree]) -> StepResult:
        # A row that is cut in time counts as one row over all its pieces.
        pieces = split["nminibatch"] / counts[world.rank] if "nminibatch" in split else 1
        rows, means = row_count(shares[0]), train_fn(**shares[0]) or {}
        weight = rows / pieces
        sums = {name: _mean(value) * weight for name, value in means.items()} if rows else {}
        return [(rows, weight, sums)], False

    def check() -> int:
        _exactly_one(batch_size=batch_size, nminibatch=nminibatch)
        if batch_size is None:
            _positive("nminibatch", nminibatch)
        else:
            _positive("batch_size", batch_size)
        return row_count(tensordict)

    def local_split(parts: int) -> dict[str, Any]:
        if min(counts) > 0 and max(counts) < parts:
            _pieces_per_row(tensordict, counts[world.rank], parts)
            return {"nminibatch": parts}
        return {"sizes": even_sizes(counts[world.rank], parts)}

    def next_size(epoch: int, means: dict[str, float]) -> int | None:
        size = resize(epoch, dict(means)) if resize else None
        return batch_size if size is None else _positive("The size that resize returned", size)

    history = []
    with Watchdog(world).guarding():
        counts = world.allgather(world.together(check))
        world.together(lambda: _positive("The number of rows over all ranks", sum(counts)))
        rng = _generator(rng)
        for epoch in range(1, nepoch + 1):
            if batch_size := world.broadcast(batch_size):
                split = {"sizes": exact_shares(counts, batch_size)[world.rank].tolist()}
            else:
                split = world.together(lambda: local_split(nminibatch or 1))
            own = minibatch_gen(tensordict, **split, rng=rng, device=device, prefetch=prefetch)
            means = run_epoch(step, [own], world, world.size).means()
            means |= _means_of(epoch_fn() or (), world) if epoch_fn else {}
            history.append(means)
            if table:
                table.print_row({"epoch": epoch} | means)
            batch_size = world.on_root(lambda: next_size(epoch, means))  # noqa: B023
    return history


def reduce_gradients(parameters: Iterable[Any], count: float, comm: Any = None) -> None:
    """Replace each rank's gradients, means over its `count` samples, with the global mean.

    A rank with a count of 0 adds nothing, even if its gradients are NaN or missing. A parameter
    with no gradient on any rank keeps none.
    """
    import torch

    world, count = World(comm), float(count)
    given: Any = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    trained = [parameter for parameter in given if parameter.requires_grad]
    lengths = [parameter.numel() for parameter in trained]
    is_double = any(parameter.dtype == torch.float64 for parameter in trained)
    present = [count > 0 and parameter.grad is not None for parameter in trained]
    ranks = world.allgather((count, (lengths, is_double), present))
    counts, layouts, presences = zip(*ranks, strict=True)
    if layouts.count(layouts[0]) != world.size:
        raise AgreedUsageError("The ranks' parameters differ. Build the same model on each.")
    if not all(0 <= other < math.inf for other in counts):
        raise AgreedUsageError(f"count is each rank's number of samples, and cannot be {counts}.")
    if not trained or (world.size == 1 and count > 0):
        return
    # The ordered sums are float32, which would round a float64 model's gradients.
    summed = None if is_double else shard_sum(world, world.size, sum(lengths))
    vector = summed.rows()[0] if summed else np.zeros(sum(lengths))
    pieces = torch.from_numpy(vector).split(lengths)
    for piece, parameter, has_gradient in zip(pieces, trained, present, strict=True):
        if has_gradient:
            piece.copy_(parameter.grad.detach().to_dense().reshape(-1)).mul_(count / sum(counts))
    if summed:
        vector = summed.total()
    else:
        world.add_native(vector)
    totals = torch.from_numpy(vector).split(lengths)
    for total, parameter, *had in zip(totals, trained, *presences, strict=True):
        if not any(had):
            parameter.grad = None
            continue
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = torch.empty_like(parameter)
        parameter.grad.detach().copy_(total.view(parameter.shape))


def _means_of(dicts: Iterable[Mapping[str, Any]], world: World) -> dict[str, float]:
    entries = [
        (1, 1, {name: _mean(value) for name, value in figures.items()})
        for figures in ([dicts] if isinstance(dicts, Mapping) else dicts)
    ]
    return Totals(*world.reduce_shards([_tally_of(entries)], world.size, _merged_tallies)).means()


def _gatherer(data: Any, device: Any) -> Callable[[np.ndarray], Any]:
    """A function from row indices to those rows. The tree is walked once, not on every call."""
    if isinstance(data, np.ndarray):
        if data.dtype == np.float64:
            return lambda index: data.take(index, 0).astype(np.float32)
        return lambda index: data.take(index, 0)
    if isinstance(data, (dict, Mapping)):
        parts = [(key, _gatherer(child, device)) for key, child in data.items()]
        return lambda index: {key: gather(index) for key, gather in parts}
    if isinstance(data, (list, tuple)) or data is None:
        return lambda index: tree_map(lambda leaf: _gatherer(leaf, device)(index), data)
    torch = sys.modules["torch"]
    if device is None and torch.get_default_device().type != "cpu":
        device = torch.get_default_device()
    dtype = torch.float32 if data.dtype == torch.float64 else data.dtype
    return lambda index: data.index_select(0, torch.as_tensor(index, device=data.device)).to(
        device=device, dtype=dtype
    )


def _beside(data: Mapping[str, Any], order: np.ndarray) -> Any:
    """Where all leaves are tensors on one device, the epoch's indices go there, once."""
    leaves = [leaf for _, leaf in tree_items(data)]
    if any(isinstance(leaf, np.ndarray) or leaf.device != leaves[0].device for leaf in leaves):
        return order
    return sys.modules["torch"].as_tensor(order, device=leaves[0].device)


def _bytes_of_arrays(data: Any) -> float:
    """Of nested dicts of NumPy arrays; infinity for anything else."""
    if isinstance(data, dict):
        return sum(map(_bytes_of_arrays, data.values()))
    return data.nbytes if isinstance(data, np.ndarray) else math.inf


def _row_bytes(data: Mapping[str, Any]) -> float:
    return sum(leaf.nbytes / max(len(leaf), 1) for _, leaf in tree_items(data))


def _pieces_per_row(data: Mapping[str, Any], count: int, nminibatch: int) -> int:
    pieces, remainder = divmod(nminibatch, count)
    if nminibatch <= count:
        return 1
    steps = {leaf.shape[1] if leaf.ndim > 1 else 0 for _, leaf in tree_items(data)}
    if remainder or len(steps) > 1 or min(steps) < pieces:
        raise UsageError(
            f"nminibatch={nminibatch} is more than the {count} rows, so it must be a multiple of "
            "them, and all leaves must share a time axis 1 that is long enough to cut each row. "
            f"Its lengths are {sorted(steps)}. Lower nminibatch."
        )
    return pieces


def _cut_in_time(minibatch: Tree, pieces: int) -> Iterator[Tree]:
    def piece(leaf: Any, k: int) -> Any:
        return leaf[:, leaf.shape[1] * k // pieces : leaf.shape[1] * (k + 1) // pieces]

    return (tree_map(lambda leaf: piece(leaf, k), minibatch) for k in range(pieces))  # noqa: B023


def _generator(rng: np.random.Generator | int | None) -> np.random.Generator:
    """A generator is passed through."""
    if rng is None and (torch := sys.modules.get("torch")):
        rng = int(torch.randint(2**62, (), device="cpu"))
    return np.random.default_rng(rng)


def _mean(value: Any) -> float:
    if hasattr(value, "detach"):
        value = value.detach().double().cpu()
    return float(np.asarray(value, dtype=np.float64).mean())


def _exactly_one(**choices: Any) -> None:
    if len([name for name in choices if choices[name] is not None]) != 1:
        raise UsageError(f"Give exactly one of {', '.join(choices)}.")


def _positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise UsageError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return operator.index(value)
