"""Actions as float32 rows: one index for each categorical choice, then the Gaussian values.

A Gaussian value of ±1 means the bound of its Box. Rows keep the unclipped sample, whose
log-probability is the right one; only the environment sees it clipped, or squashed by tanh.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ppo_mpi.errors import UsageError
from ppo_mpi.nets.spaces import Path, leaves, nest, path_name, pick

LOG_STD_BOUNDS = (-10.0, 1.0)
_MAX_CHOICES = 2**20
# Wider bounds stand for "unbounded", and scaling to them would make every action huge.
_MAX_SCALED_WIDTH = 1e6


@dataclass(frozen=True)
class ActionLeaf:
    """The environment's action is `offset + scale × row[columns]`, clipped if it is Gaussian."""

    space: Any
    columns: slice
    offset: np.ndarray
    scale: np.ndarray | None = None
    # Whether the values pass through tanh first.
    squashed: bool = False
    _repeated: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        space, values = self.space, rows[:, self.columns]
        if self.scale is None:
            values = (values.astype(np.int64) + self.offset).astype(space.dtype, copy=False)
            return values.reshape(len(rows), *space.shape)
        if self.squashed:
            values = np.tanh(values)
        if not self._is_unscaled:
            values = self.offset + self.scale * values
        low, high = self._bounds(len(rows))
        values = values.astype(space.dtype, copy=False).reshape(low.shape)
        return np.minimum(np.maximum(values, low), high)

    def encode(self, actions: Any) -> np.ndarray:
        """The inverse of `decode`. A value on a bound moves inside it, for tanh to reach."""
        values = np.reshape(np.asarray(actions, np.float64), (-1, len(self.offset))) - self.offset
        if self.scale is not None:
            values /= np.where(self.scale, self.scale, 1)
        return np.arctanh(values.clip(-0.999, 0.999)) if self.squashed else values

    def _bounds(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Repeated for each row, since broadcasting costs more than clipping a few values."""
        if not (bounds := self._repeated.get(count)):
            low, high = (np.repeat(x[None], count, 0) for x in (self.space.low, self.space.high))
            self._repeated.clear()
            self._repeated[count] = bounds = low, high
        return bounds

    @cached_property
    def _is_unscaled(self) -> bool:
        return bool(np.all(self.scale == 1) and not self.offset.any())


class ActionCodec:
    def __init__(self, space: Space, distribution: object = "gaussian") -> None:
        self.space, self.squashed = space, distribution == "tanh"
        self.sizes: list[int] = []
        self.leaves: dict[Path, ActionLeaf] = {}
        found = list(leaves(space, "action"))
        gaussian = [(path, leaf) for path, leaf in found if _is_gaussian(leaf)]
        for path, leaf in found:
            if not _is_gaussian(leaf):
                sizes, start = _choices(path, leaf)
                columns = slice(len(self.sizes), len(self.sizes) + len(sizes))
                self.leaves[path] = ActionLeaf(leaf, columns, start)
                self.sizes += sizes
        self.width = len(self.sizes)
        for path, leaf in gaussian:
            columns = slice(self.width, self.width + leaf.low.size)
            self.leaves[path] = ActionLeaf(leaf, columns, *_centre_and_radius(leaf), self.squashed)
            self.width = columns.stop
        self.logits, self.continuous = sum(self.sizes), self.width - len(self.sizes)
        self.outputs = self.logits + self.continuous
        if self.width == 0:
            raise UsageError(f"The action space {space} is empty. Give it at least one action.")
        if distribution != "gaussian":
            _check_continuous(space, gaussian, distribution)
        self._only = self.leaves.get(())
        self._plain = isinstance(space, spaces.Discrete) and space.start == 0

    def decode_batch(self, rows: np.ndarray) -> Any:
        """For a vector environment."""
        if self._plain:
            return rows[:, 0].astype(self.space.dtype)
        return nest(self.space, lambda path: self.leaves[path].decode(rows))

    def encode_batch(self, actions: Any) -> np.ndarray:
        """Rows from a batch of the environment's own actions."""
        parts = [leaf.encode(pick(actions, path)) for path, leaf in self.leaves.items()]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def decode_each(self, rows: np.ndarray) -> Any:
        """A sequence with one action for each row."""
        if self._plain:
            return list(map(_scalar_maker(self.space.dtype), rows.ravel().tolist()))
        if self._only and self._only.space.shape:
            return self._only.decode(rows)
        batches = {path: leaf.decode(rows) for path, leaf in self.leaves.items()}

        def action(path: Path, row: int) -> Any:
            is_scalar = isinstance(self.leaves[path].space, spaces.Discrete)
            return batches[path][row] if is_scalar else batches[path][row, ...]

        return [nest(self.space, lambda p: action(p, row)) for row in range(len(rows))]  # noqa: B023

    def noise(self, rng: np.random.Generator, steps: int, envs: int) -> np.ndarray:
        """[steps, envs, width]: uniform for each choice, and normal for each Gaussian value."""
        uniform = rng.random((steps, envs, len(self.sizes)), dtype=np.float32)
        normal = rng.standard_normal((steps, envs, self.continuous), dtype=np.float32)
        # Kept off 1, where rounding could pass the last legal choice.
        return np.concatenate([uniform * np.float32(0.999999), normal], axis=2)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """One environment's mask: flat already, or nested like the space. None allows all."""
        return _flat_mask(mask, self.space)

    def without_legal_action(self, mask: np.ndarray) -> np.ndarray:
        """bool [n]: the rows in which some choice has no legal value."""
        if mask.shape[1] != self.logits or not self.logits:
            raise UsageError(
                f"The action mask has {mask.shape[1]} entries, but the action space {self.space} "
                f"has {self.logits} discrete values. Give one entry for each value of each choice."
            )
        starts = np.cumsum([0, *self.sizes[:-1]])
        return np.logical_not(np.logical_or.reduceat(mask, starts, axis=1).all(axis=1))


@cache
def _scalar_maker(dtype: Any) -> Callable[[float], Any]:
    """Looking a NumPy scalar up is several times quicker than making it."""
    return lru_cache(maxsize=4096)(dtype.type)


def _flat_mask(mask: Any, space: Any) -> np.ndarray:
    if isinstance(mask, Mapping) and isinstance(space, spaces.Dict):
        # Gymnasium's vector environments add a key with an underscore beside each real one.
        if any(key not in space.spaces and not str(key).startswith("_") for key in mask):
            raise UsageError(f"The action mask has the keys {list(mask)}. Use those of {space}.")
        # In the order of the space, which sorts its keys, and not in that of the mask.
        return np.concatenate([_flat_mask(mask.get(key), part) for key, part in space.items()])
    if mask is None:
        discrete = (item for item in leaves(space, "action") if not _is_gaussian(item[1]))
        return np.ones(sum(sum(_choices(*item)[0]) for item in discrete), bool)
    if isinstance(mask, (tuple, list)) and mask and not np.isscalar(mask[0]):
        is_nested = isinstance(space, spaces.Tuple) and len(mask) == len(space)
        parts = space if is_nested else [None] * len(mask)
        return np.concatenate(list(map(_flat_mask, mask, parts)))
    return np.ravel(mask) != 0


def _is_gaussian(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f"


def _check_continuous(space: Space, boxes: list[tuple[Path, Any]], distribution: object) -> None:
    if not boxes:
        raise UsageError(
            f"distribution is for continuous actions, and {space} has none. Leave it out."
        )
    for path, box in boxes if distribution in ("tanh", "beta") else ():
        if not (box.high.astype(np.float64) - box.low < _MAX_SCALED_WIDTH).all():
            raise UsageError(
                f"distribution={distribution} needs bounded actions, and the "
                f"{path_name('action', path)} space is {box}. Give it bounds, or use gaussian."
            )


def _choices(path: Path, leaf: Any) -> tuple[list[int], np.ndarray]:
    if isinstance(leaf, spaces.MultiBinary):
        sizes, start = np.full(leaf.shape, 2), np.zeros(leaf.shape)
    elif isinstance(leaf, spaces.Box):
        sizes, start = leaf.high.astype(np.float64) - leaf.low + 1, leaf.low
    else:
        sizes, start = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec, leaf.start
    if np.sum(sizes, dtype=np.float64) > _MAX_CHOICES:
        raise UsageError(
            f"The {path_name('action', path)} space {leaf} has more than {_MAX_CHOICES:,} discrete "
            "values. Make it a float Box, or split it into smaller choices."
        )
    return [int(size) for size in np.ravel(sizes)], np.ravel(start).astype(np.int64)


def _centre_and_radius(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    low, high = (np.ravel(bound).astype(np.float64) / 2 for bound in (box.low, box.high))
    bounded = high - low < _MAX_SCALED_WIDTH / 2
    nearest_to_zero = 2 * np.clip(0, low, high)
    low, high = np.where(bounded, low, 0), np.where(bounded, high, 0)
    centre = np.where(bounded, low + high, nearest_to_zero)
    dtype = np.promote_types(box.dtype, np.float32)
    return centre.astype(dtype), np.where(bounded, high - low, 1).astype(dtype)
