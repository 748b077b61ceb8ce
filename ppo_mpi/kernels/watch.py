"""Tell, in microseconds, whether anything that some code may read has changed.

A change only calls for the audit, which decides. So a watch may well see too much.
"""

import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter, call, getitem, is_
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from ppo_mpi.nets.codecs import ObservationCodec
from ppo_mpi.nets.network import ModelSpec

# Code uses these without naming them.
_UNSAID = "call", "getattr", "getitem", "iter", "len", "contains", "bool", "eq", "get"
IMPLIED = tuple(f"__{name}__" for name in _UNSAID)
# Of their functions' globals only data is followed, since their code leads everywhere.
_LIBRARIES = {"torch", "numpy", "ppo_mpi", *sys.stdlib_module_names}
_NEVER_ENTERED = "torch", "numpy", "sys"
# A torch layer fills these and never replaces them, so only their contents are watched.
_KEPT = {"_modules", "_parameters", "_buffers"}
_KEPT |= {f"_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre")}
# These change only along with its hooks.
_IGNORED = {"_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"}
_IGNORED |= {"_forward_hooks_always_called", "_is_full_backward_hook"}
_INNER = "__func__", "__self__", "fget", "func", "args", "keywords"
_WRAPPERS = MethodType, staticmethod, classmethod, property, partial
_FIXED = type(None), int, float, str, bytes, np.generic, ModelSpec, ObservationCodec
_MOST_BYTES, _MOST_ITEMS = 2**14, 2**12
# A model may hold what leads to the whole process. The walk then keeps to what is nearest.
_MOST_OBJECTS_A_LAYER = 128
_FLAGS = attrgetter("requires_grad", "_backward_hooks")


class Watch:
    def __init__(self) -> None:
        self._holders: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._readers: list[Callable[[], Any]] = []
        self._facts: list[Any] = []

    def has_changed(self) -> bool:
        try:
            return any(self._empty) or not (
                list(map(len, self._sized)) == self._sizes
                and all(map(is_, map(getitem, self._holders, self._keys), self._values))
                and list(map(call, self._readers)) == self._facts
            )
        except Exception:  # a key is gone, or a user's container objects
            return True

    def add(self, holder: Any, keys: Iterable[Any] = ()) -> list[Any]:
        """A container's size, and its entries at `keys`, which are returned."""
        if size := len(holder):
            self._sized.append(holder)
            self._sizes.append(size)
        else:
            self._empty.append(holder)
        return [self.add_entry(holder, key) for key in list(keys)]

    def add_entry(self, holder: Any, key: Any) -> Any:
        # Some mappings make their values as they are read, which would always seem a change.
        if (value := holder[key]) is holder[key]:
            self._holders.append(holder)
            self._keys.append(key)
            self._values.append(value)
        return value

    def add_fact(self, read: Callable[[], Any]) -> None:
        self._facts.append(read())
        self._readers.append(read)

    def add_reach(self, layers: Iterable[Any], names: Iterable[str]) -> None:
        """What they lead to by attributes of these names, or of names in the code met."""
        _Walk(self, set(names)).start(deque(layers))


class _Walk:
    def __init__(self, watch: Watch, names: set[str]) -> None:
        self._watch, self._names = watch, names
        # Whether the user's code reads attributes by names that it works out.
        self._reads_any = False
        self._seen: dict[int, Any] = {}
        # Each object's attributes, with the names among them that are watched already.
        self._spaces: list[tuple[Any, set[str]]] = []

    def start(self, waiting: deque[Any]) -> None:
        most = _MOST_OBJECTS_A_LAYER * len(waiting)
        while waiting and len(self._seen) < most:
            value = waiting.popleft()
            if not issubclass(type(value), _FIXED) and id(value) not in self._seen:
                self._seen[id(value)] = value
                with suppress(Exception):  # proxies and lazy objects may refuse any question
                    waiting += self._inside(value)
            if not waiting:
                waiting += self._named_attributes()

    def _named_attributes(self) -> Iterator[Any]:
        for space, done in self._spaces:
            is_instance = type(space) is dict and "__name__" not in space
            names = space if self._reads_any and is_instance else self._names
            for name in [name for name in space if name in names and name not in done]:
                done.add(name)
                yield space[name] if name in _KEPT else self._watch.add_entry(space, name)

    def _inside(self, value: Any) -> list[Any]:
        watch, kind = self._watch, type(value)
        if kind is FunctionType:
            return self._inside_function(value)
        if kind is ModuleType and value.__name__.partition(".")[0] in _NEVER_ENTERED:
            return []
        if kind is CellType:
            return [self._read(value, "cell_contents")]
        if isinstance(value, _WRAPPERS):
            return [getattr(value, name, None) for name in _INNER]
        if isinstance(value, sys.modules["torch"].Tensor):
            watch.add_fact(partial(_FLAGS, value))
            watch.add_fact(value.data_ptr)
            if value.ndim > 1:  # its transpose has the same address
                watch.add_fact(value.is_contiguous)
            return [value._backward_hooks]
        if kind is np.ndarray and value.nbytes <= _MOST_BYTES:
            watch.add_fact(value.tobytes)
        elif isinstance(value, (set, bytearray)):
            watch.add_fact(value.copy)
        found = list(value) if isinstance(value, tuple) else []
        if isinstance(value, (dict, list, deque)):
            keys = value if isinstance(value, dict) else range(len(value))
            found = watch.add(value, keys if len(keys) <= _MOST_ITEMS else ())
        return found + self._with_attributes(value)

    def _with_attributes(self, value: Any) -> list[Any]:
        order = value.__mro__[1:] if isinstance(value, type) else type(value).__mro__
        kinds = [kind for kind in order if kind.__module__ != "builtins"]
        space: Any = getattr(value, "__dict__", None)
        if isinstance(space, (dict, MappingProxyType)) and type(value) is not OrderedDict:
            self._watch.add(space)
            self._spaces.append((space, set(_IGNORED)))
        members = [m for kind in kinds if "__slots__" in vars(kind) for m in vars(kind).values()]
        slots = [member.__name__ for member in members if type(member) is MemberDescriptorType]
        return kinds + [self._read(value, name) for name in slots]

    def _inside_function(self, function: FunctionType) -> list[Any]:
        names, space = set(_names_in(function.__code__)), function.__globals__
        self._names |= names
        found = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        used = names & space.keys()
        if space.get("__name__", "").partition(".")[0] in _LIBRARIES:
            return found + [item for item in map(space.get, used) if _is_data(item)]
        self._reads_any |= not names.isdisjoint(("getattr", "vars", "__dict__"))
        self._watch.add_fact(partial(getattr, function, "__code__"))
        return found + self._watch.add(space, used) + self._with_attributes(function)

    def _read(self, owner: Any, name: str) -> Any:
        """For what has no dict to be watched in."""
        read = partial(_attribute_or_none, owner, name)
        value = read()
        self._watch.add_fact(lambda: read() is value)
        return value


def _is_data(value: Any) -> bool:
    return not (callable(value) or isinstance(value, ModuleType))


def _attribute_or_none(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # the latter from an empty cell
        return None


def _names_in(code: CodeType) -> Iterator[str]:
    """With its strings, which `getattr` may be given."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str):
                yield text
