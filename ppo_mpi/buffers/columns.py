"""How a buffer holds rows: tensordicts as flat NumPy columns, in a ring that keeps the newest."""

import importlib
import math
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ppo_mpi.base.trees import Tree
from ppo_mpi.errors import UsageError

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Leaf:
    """One row of one tensor. `device` is None for a NumPy array."""

    shape: tuple[int, ...]
    dtype: str
    device: str | None

    def gather(self, column: np.ndarray, slots: np.ndarray) -> Any:
        if self.device is None:
            return column.take(slots, axis=0)
        torch = importlib.import_module("torch")
        # Torch's own allocation is always aligned alike, and its products depend on alignment.
        rows = torch.empty(
            (len(slots), *self.shape), dtype=getattr(torch, self.dtype), device="cpu"
        )
        column.take(slots, axis=0, out=_bits(rows), mode="clip")  # "raise" would copy twice
        return rows.to(self.device)


@dataclass(frozen=True)
class Layout:
    """The keys, row shapes and dtypes that every tensordict in one buffer shares."""

    outline: Any
    leaves: dict[Path, Leaf]

    @property
    def steps_per_row(self) -> int:
        done = self.leaves.get(("done",))
        return math.prod(done.shape) if done else 1

    def check_accepts(self, other: "Layout") -> None:
        if other.leaves.keys() != self.leaves.keys():
            missing = [_name(path) for path in self.leaves if path not in other.leaves]
            extra = [_name(path) for path in other.leaves if path not in self.leaves]
            raise UsageError(
                f"The keys differ from the buffer's: missing {missing}, unexpected {extra}. "
                "Add the same keys every time, or use another buffer."
            )
        for path, held in self.leaves.items():
            given = other.leaves[path]
            if given.shape != held.shape:
                raise UsageError(
                    f"'{_name(path)}' has rows of shape {given.shape}, but the buffer holds rows "
                    f"of shape {held.shape}. Reshape it, with the rows along axis 0."
                )
            if not _castable(given.dtype, held.dtype):
                raise UsageError(
                    f"'{_name(path)}' has dtype {given.dtype}, but the buffer holds {held.dtype}. "
                    "Convert it before adding."
                )

    def gather(self, columns: Mapping[Any, np.ndarray], slots: np.ndarray) -> Tree:
        rows = {path: leaf.gather(columns[path], slots) for path, leaf in self.leaves.items()}
        return _rebuild(self.outline, (), rows)

    def beside_rows(self, array: np.ndarray) -> Any:
        """`array` as a tensor on the rows' device if any leaf is a tensor, else as it is."""
        for leaf in self.leaves.values():
            if leaf.device is not None:
                like = replace(leaf, shape=(), dtype=array.dtype.name)
                return like.gather(array, np.arange(len(array)))
        return array

    def to_json(self) -> dict[str, Any]:
        leaves = [
            asdict(leaf) | {"path": list(path), "shape": list(leaf.shape)}
            for path, leaf in self.leaves.items()
        ]
        return {"outline": self.outline, "leaves": leaves}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Layout":
        leaves = {
            tuple(leaf["path"]): Leaf(tuple(leaf["shape"]), leaf["dtype"], leaf["device"])
            for leaf in saved["leaves"]
        }
        return cls(saved["outline"], leaves)


def flatten(tensordict: Mapping[str, Any]) -> tuple[Layout, dict[Any, np.ndarray]]:
    """The tensordict's layout and its columns by path, which may share its memory."""
    if not isinstance(tensordict, Mapping):
        raise UsageError(
            f"Expected a mapping of tensors or arrays, not {type(tensordict).__name__}. "
            'Name each one, as in {"obs": obs}.'
        )
    tensors: dict[Path, Any] = {}
    outline = _outline(tensordict, (), tensors)
    described = {path: _describe(path, tensor) for path, tensor in tensors.items()}
    columns = {path: column for path, (_, column) in described.items()}
    if not columns:
        raise UsageError("The tensordict is empty. Give it at least one tensor.")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = {_name(path): len(column) for path, column in columns.items()}
        raise UsageError(f"Every tensor must have the same number of rows, but they are {lengths}.")
    done = columns.get(("done",))
    if done is not None and (0 in done.shape[1:] or math.prod(done.shape[2:]) > 1):
        raise UsageError(
            f"'done' has shape {done.shape}. Give it shape [rows], or [rows, steps] for sequences."
        )
    return Layout(outline, {path: leaf for path, (leaf, _) in described.items()}), columns


def to_numpy(values: Any) -> np.ndarray:
    """Numbers from a list, an array or a tensor on any device."""
    if _is_tensor(values):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return np.asarray(values)


def _describe(path: Path, tensor: Any) -> tuple[Leaf, np.ndarray]:
    if _is_tensor(tensor) and tensor.ndim:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Leaf(tuple(tensor.shape[1:]), dtype, str(tensor.device)), _bits(tensor)
    if isinstance(tensor, np.ndarray) and tensor.ndim:
        if tensor.dtype.kind not in "biufc":
            raise UsageError(f"'{_name(path)}' has dtype {tensor.dtype}. Encode it as numbers.")
        return Leaf(tensor.shape[1:], tensor.dtype.name, None), tensor
    raise UsageError(
        f"'{_name(path)}' is a {type(tensor).__name__} with no axis of rows. Give a torch tensor "
        "or NumPy array with the rows along axis 0; for one row, use value[None]."
    )


def _is_tensor(value: Any) -> bool:
    # A program that never imported torch has no tensors, and should not pay for the import.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _bits(tensor: Any) -> np.ndarray:
    """The tensor's memory as an array. NumPy lacks bfloat16, so that is held as 16-bit integers."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy(
        force=True
    )


def _castable(given: str, held: str) -> bool:
    if given == held or (given, held) == ("float64", "float32"):
        return True
    return "bfloat16" not in (given, held) and np.can_cast(given, held)


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _outline(node: Any, path: Path, tensors: dict[Path, Any]) -> Any:
    """The nesting of `node` as JSON values. Its leaves are put in `tensors`."""
    if isinstance(node, Mapping):
        kind, items = "dict", list(node.items())
    elif isinstance(node, (list, tuple)):
        kind, items = "list" if isinstance(node, list) else "tuple", list(enumerate(node))
    elif node is None:
        return None
    else:
        tensors[path] = node
        return "leaf"
    for key, _ in items:
        if not isinstance(key, (str, int)):
            raise UsageError(f"The key {key!r} cannot be saved. Use strings or integers as keys.")
    return [kind, [[key, _outline(child, (*path, key), tensors)] for key, child in items]]


def _rebuild(outline: Any, path: Path, tensors: Mapping[Path, Any]) -> Any:
    if outline is None or outline == "leaf":
        return tensors.get(path)
    kind, items = outline
    children = {key: _rebuild(child, (*path, key), tensors) for key, child in items}
    return children if kind == "dict" else (list if kind == "list" else tuple)(children.values())


class Ring:
    """Preallocated columns. Rows are numbered as they arrive; `id` is in slot `id % capacity`."""

    def __init__(self, capacity: int, next_id: int = 0) -> None:
        self.capacity = capacity
        self.first_id = self.next_id = next_id
        self.columns: dict[Any, np.ndarray] = {}

    def __len__(self) -> int:
        return self.next_id - self.first_id

    def ids(self) -> np.ndarray:
        return np.arange(self.first_id, self.next_id, dtype=np.int64)

    def slots(self, ids: np.ndarray) -> np.ndarray:
        return ids % self.capacity

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        return self.first_id + (slots - self.first_id) % self.capacity

    def oldest(self, key: Any, count: int) -> np.ndarray:
        """A copy of one column's first `count` rows."""
        ids = np.arange(self.first_id, self.first_id + count)
        return self.columns[key].take(self.slots(ids), axis=0)

    def append(self, rows: Mapping[Any, np.ndarray]) -> np.ndarray:
        """Store the rows over the oldest ones, and return the slots written."""
        if not self.columns:
            self.columns = self._allocate(rows)
        count = len(next(iter(rows.values())))
        kept = min(count, self.capacity)
        slots = self.slots(np.arange(self.next_id + count - kept, self.next_id + count))
        for key, column in self.columns.items():
            column[slots] = rows[key][count - kept :]
        self.next_id += count
        self.first_id = max(self.first_id, self.next_id - self.capacity)
        return slots

    def _allocate(self, rows: Mapping[Any, np.ndarray]) -> dict[Any, np.ndarray]:
        try:
            return {
                key: np.zeros((self.capacity, *column.shape[1:]), column.dtype.name)
                for key, column in rows.items()
            }
        except MemoryError as error:
            raise UsageError(
                f"capacity={self.capacity} does not fit in memory ({error}). "
                "Lower it, or store smaller dtypes."
            ) from error
