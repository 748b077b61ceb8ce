"""Tensordicts: nested mappings of tensors or NumPy arrays that share their leading axes."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, pairwise, starmap
from typing import Any

Tree = dict[str, Any]


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` leaf by leaf. Mappings come back as plain dicts; None stays None."""
    if isinstance(tree, dict) or (not _is_array(tree) and isinstance(tree, Mapping)):
        return {
            key: tree_map(function, child, *(other[key] for other in others))
            for key, child in tree.items()
        }
    if isinstance(tree, (list, tuple)):
        children = [tree_map(function, *group) for group in zip(tree, *others, strict=True)]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return None if tree is None else function(tree, *others)


def on_host(tree: Any) -> Any:
    """With a NumPy array in place of each of torch's tensors."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)

    def array(leaf: Any) -> Any:
        if not isinstance(leaf, tensor):  # type: ignore[arg-type]
            return leaf
        return (leaf.float() if "bfloat" in str(leaf.dtype) else leaf).cpu().numpy(force=True)

    return tree_map(array, tree) if tensor else tree


def concatenated(parts: list[Any]) -> Any:
    """Arrays, or tensors on their device."""
    return sys.modules["numpy" if _is_array(parts[0]) else "torch"].concatenate(parts)


def tree_items(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as "obs/vector"."""
    if isinstance(tree, (Mapping, list, tuple)):
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from tree_items(child, f"{path}/{key}" if path else str(key))
    elif tree is not None:
        yield path, tree


def row_count(tree: Any) -> int:
    """The length of the leading axis, which every leaf must share."""
    lengths = {}
    for path, leaf in tree_items(tree):
        if not getattr(leaf, "shape", ()):
            raise ValueError(f"'{path}' has no leading axis. Every entry must be a tensor of rows.")
        lengths[path] = leaf.shape[0]
    if not lengths:
        raise ValueError("The tensordict is empty. Give it at least one tensor.")
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Every tensor must have the same number of rows, but they are {lengths}.")
    return int(next(iter(lengths.values())))


def spans_of(lengths: Iterable[int]) -> list[slice]:
    """Of parts that lie end to end."""
    return list(starmap(slice, pairwise(accumulate(lengths, initial=0))))


def dealt(tree: Tree, spans: list[slice]) -> list[Tree]:
    """Views of nested dicts of arrays, one for each span."""
    parts: list[Tree] = [{} for _ in spans]
    for name, child in tree.items():
        pieces = dealt(child, spans) if isinstance(child, dict) else map(child.__getitem__, spans)
        for part, piece in zip(parts, pieces, strict=True):
            part[name] = piece
    return parts


def _is_array(node: Any) -> bool:
    # Far quicker than failing the Mapping check, which matters once per tensor per minibatch.
    return hasattr(node, "strides")
