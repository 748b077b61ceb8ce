"""Tell whether the plain code that the kernels restate is still as they restate it.

The audit cannot. It would have to import torch in every run, and an edit such as a second clip
changes nothing on most data. So an edited file or a patched function always runs on torch.
"""

import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path
from types import FunctionType
from typing import Any

from ppo_mpi.kernels.watch import Watch

# Once the kernels equal an edited file again, or the option that you added has `fused=False`, put
# its new digest here: `python -m ppo_mpi.kernels.edits` prints them.
DIGESTS = {
    "learn.losses": "bc5a2b3b56e2",
    "nets.distributions": "7aaa36f1f656",
    "nets.actor_critic": "65609bb4cf86",
    "nets.layers": "156d0a12b618",
    "nets.soap": "3fc74e71ad87",
}
_MODULES = [f"ppo_mpi.{name}" for name in DIGESTS]


def edited_file() -> str | None:
    """The first of those files that was edited, or is patched in this process."""
    for name, digest in DIGESTS.items():
        if digest_of(name) not in (digest, None) or _is_patched(f"ppo_mpi.{name}"):
            return f"{name.replace('.', '/')}.py"
    return None


def watch_for_patches(in_classes: bool) -> Watch:
    """A watch of the network sees its classes, and so this one can leave them out."""
    watch = Watch()
    for name in filterfalse(sys.modules.__contains__, _MODULES):
        watch.add_fact(partial(sys.modules.__contains__, name))
    for name in filter(sys.modules.__contains__, _MODULES):
        for owner, space in _spaces(vars(sys.modules[name])):
            for key in _public(space) if in_classes or not owner else ():
                if isinstance(space[key], (FunctionType, int, float, tuple)):
                    watch.add_entry(space, key)
    return watch


@cache
def digest_of(name: str) -> str | None:
    """Of the code alone, without blank lines and comment lines. None where there is no source."""
    path = Path(__file__).parents[1].joinpath(*name.split(".")).with_suffix(".py")
    if not path.exists():
        return None
    lines = (line.rstrip() for line in path.read_text(encoding="utf-8").splitlines())
    code = "\n".join(line for line in lines if not re.match(r"\s*(#|$)", line))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _is_patched(name: str) -> bool:
    return name in sys.modules and _outline(vars(sys.modules[name])) != _as_written(name)


@cache
def _as_written(name: str) -> dict[Any, Any]:
    module: Any = sys.modules[name]
    space = {"__name__": name}
    exec(module.__loader__.get_code(name), space)
    return _outline(space)


def _outline(module: Mapping[str, Any]) -> dict[Any, Any]:
    """Equal for two imports of one file."""
    return {
        (owner, name): _essence(space[name])
        for owner, space in _spaces(module)
        for name in _public(space)
    }


def _spaces(module: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Its globals, and those of its classes and tables."""
    yield "", module
    for name in _public(module):
        if isinstance(member := module[name], type) and member.__module__ == module["__name__"]:
            yield name, vars(member)
        elif isinstance(member, dict):
            yield name, member


def _public(space: Mapping[str, Any]) -> list[str]:
    return [name for name in space if not name.startswith("__") or name in ("__init__", "__call__")]


def _essence(member: Any) -> Any:
    if isinstance(member, FunctionType):
        return member.__code__
    if isinstance(member, type):
        return member.__module__, member.__qualname__
    return member if isinstance(member, (int, float, tuple)) else type(member)


if __name__ == "__main__":
    for module in DIGESTS:
        print(f'    "{module}": "{digest_of(module)}",')
