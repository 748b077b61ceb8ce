"""Users' own objects as plain values that a checkpoint can hold, and back.

An object is stored as its class's name and its attributes. Reading one imports nothing and calls no
constructor of the user's: its class is looked for among those that this process has defined.
"""

import sys
import sysconfig
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, timedelta
from enum import Enum
from functools import cache, partial
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from ppo_mpi.base.encoding import Unstorable, storable_copy

_KIND = "$object"
_Finder = Callable[[str], type | None]
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# The standard library's values, each with its way to a plain value and back.
_STANDARD: dict[type, tuple[Any, Any]] = {
    Counter: (dict, Counter),
    OrderedDict: (dict, OrderedDict),
    defaultdict: (lambda d: [d.default_factory, dict(d)], lambda pair: defaultdict(*pair)),
    SimpleNamespace: (vars, lambda attributes: SimpleNamespace(**attributes)),
    complex: (lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    date: (date.isoformat, date.fromisoformat),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    timedelta: (lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts)),
    type(Path()): (str, Path),
    type(PurePath()): (str, PurePath),
    np.random.RandomState: (lambda rng: rng.get_state(legacy=False), lambda s: _random_state(s)),
}
_BY_NAME = {kind.__name__: back for kind, (_, back) in _STANDARD.items()}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, deque, Counter)}


class StandIn:
    """Has the attributes of an object whose class is not defined yet, and is stored as that."""

    __slots__ = ("__dict__", "_stored")
    _stored: dict[str, Any]


def packed(value: Any) -> Any:
    """A copy that `encode` can store whole. Raises Unstorable."""
    try:
        return storable_copy(_packed(value, []))
    except RecursionError:
        raise Unstorable("an object that holds itself") from None


def unpacked(value: Any) -> Any:
    return _unpacked(value, cache(defined_class))


def with_known_classes(values: dict[Any, Any]) -> dict[Any, Any]:
    """Those of `values` that hold a stand-in, read again: its class may be defined by now."""
    again: dict[Any, Any] = {}
    for key, value in values.items():
        met: list[StandIn] = []
        with suppress(Unstorable, RecursionError):
            stored = _packed(value, met)
            again |= {key: unpacked(stored)} if met else {}
    return again


def _unpacked(value: Any, find: _Finder) -> Any:
    if isinstance(value, dict):
        plain = {key: _unpacked(item, find) for key, item in value.items()}
        return _object(plain, value, find) if _KIND in value else plain
    if isinstance(value, deque):
        return deque((_unpacked(item, find) for item in value), value.maxlen)
    if type(value) in (list, tuple):
        return type(value)(_unpacked(item, find) for item in value)
    return value


def _packed(value: Any, stand_ins: list[StandIn]) -> Any:
    kind, inner = type(value), partial(_packed, stand_ins=stand_ins)
    if kind in _STANDARD:
        return {_KIND: kind.__name__, "value": inner(_STANDARD[kind][0](value))}
    if any(value is factory for factory in _FACTORIES.values()):
        return {_KIND: "type", "value": value.__name__}
    if kind is StandIn:
        stand_ins.append(value)
        return value._stored | {"attributes": inner(vars(value))}
    if getattr(kind, "requires_grad", None) and value.requires_grad and value.is_leaf:
        return {_KIND: "trainable", "value": value.detach()}
    if isinstance(value, Enum):
        return {_KIND: class_name(kind), "member": inner(value.value)}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return {_KIND: class_name(kind), "fields": inner(list(value))}
    if isinstance(value, (dict, set, frozenset)) and any(isinstance(k, Enum) for k in value):
        items = value.items() if isinstance(value, dict) else value
        plain = "dict" if isinstance(value, dict) else "set"
        return {_KIND: "keyed", "value": inner([_FACTORIES[plain], list(items)])}
    if isinstance(value, dict):
        return {key: inner(item) for key, item in value.items()}
    if isinstance(value, deque):
        return deque(map(inner, value), value.maxlen)
    if kind in (list, tuple):
        return kind(map(inner, value))
    if is_record(kind):
        return {_KIND: class_name(kind), "attributes": inner(attributes_of(value))}
    return value


def _object(parts: dict[str, Any], stored: dict[str, Any], find: _Finder) -> Any:
    name: str = parts[_KIND]
    value: Any = parts.get("value")
    if name in _BY_NAME:
        return _BY_NAME[name](value)
    if name == "type":
        return _FACTORIES[value]
    if name == "trainable":
        return value.requires_grad_()
    if name == "keyed":
        return value[0](value[1])
    kind = find(name)
    if kind and issubclass(kind, Enum):
        return kind(parts["member"])
    if kind and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, parts["fields"])
    made: Any = object.__new__(kind if kind and is_record(kind) else StandIn)
    if type(made) is StandIn:
        made._stored = stored
    for attribute, item in parts.get("attributes", {}).items():
        object.__setattr__(made, attribute, item)  # a frozen dataclass refuses the usual way
    return made


def is_record(kind: type) -> bool:
    """Whether attributes are all that its objects have. A library's may hide a lock or a file."""
    if kind.__new__ is not object.__new__:
        return False
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = not file.startswith(_LIBRARIES) if file else kind.__module__ == "__main__"
    return is_own or is_dataclass(kind)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its dict and in its slots, past any `__getstate__` of its own."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return (own or {}) | (slots or {})


def saves_itself(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def defined_class(name: str) -> type | None:
    """The latest of that name. A script's classes have another module once it is imported."""
    module, _, qualified = name.partition(":")
    named = [kind for kind in _classes(object) if kind.__qualname__ == qualified]
    exact = [kind for kind in named if kind.__module__ == module]
    moved = [kind for kind in named if "__main__" in (module, kind.__module__)]
    return next(reversed(exact or moved), None)


def _classes(base: type) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        if kind.__base__ is base:  # or one with several bases would come several times
            yield kind
            yield from _classes(kind)


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator
