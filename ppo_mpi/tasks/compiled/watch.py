"""Notice that Python code has changed what compiled code took for fixed."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ppo_mpi.tasks.gym.wrappers import wrapper_chain

_VALUES = int, float, complex, str, bytes, np.generic
_GYMNASIUMS = {"gymnasium", "numpy", "builtins", "collections", "functools", "types", "typing"}
# Where a property, a static method and a partial keep their function.
_HOLDERS = "fget", "__func__", "func"


class Watch:
    def __init__(self) -> None:
        self._watched: list[tuple[str, Callable[[], Any], Any]] = []

    def add(self, name: str, read: Callable[[], Any]) -> None:
        self._watched.append((name, read, read()))

    def add_attribute(self, owner: Any, name: str) -> None:
        title = getattr(owner, "__name__", type(owner).__name__)
        self.add(f"{title}.{name}", partial(getattr, owner, name, None))

    def add_class(self, kind: type) -> None:
        """Its attributes, and the globals beside it."""
        for owner in kind, sys.modules[kind.__module__]:
            for name in dir(owner):
                if not name.startswith("__"):
                    self.add_attribute(owner, name)

    def changed(self) -> str | None:
        for name, read, old in self._watched:
            if (new := read()) is not old:
                is_value = isinstance(new, _VALUES) and type(new) is type(old)
                if not (is_value and new == old):
                    return name
        return None


def patch_in(env: Any) -> str | None:
    """The name of a function that a Gymnasium task has from elsewhere.

    No comparison of steps could clear one: it may keep a state, or matter once in a million steps.
    """
    kinds = [kind for layer in wrapper_chain(env) for kind in type(layer).__mro__]
    owners: list[Any] = [*kinds, sys.modules[type(env.unwrapped).__module__]]
    for owner in owners:
        for name, member in vars(owner).items():
            function = next((getattr(member, h) for h in _HOLDERS if hasattr(member, h)), member)
            home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
            is_code = callable(function) and not isinstance(function, type)
            if is_code and home.partition(".")[0] not in _GYMNASIUMS:
                return f"{owner.__name__}.{name}"
    return None
