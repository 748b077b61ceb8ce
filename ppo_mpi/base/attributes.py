"""Save what has changed in some objects since they were made, and put it back in place.

An object that was reached at the start is known by its path, is saved only if it has changed, and
is never replaced. So data costs nothing, and whatever refers to the object stays valid. A later
object is saved whole, once, however many refer to it. A *handle*, such as a simulator or a file,
has state that cannot be read: an attribute that leads to one is left as it is. So is one that has
grown too large, such as a log.

A saved value is a scalar, or one of these lists:

    ["made", path]    ["new", number]    ["tuple", class, items]    ["value", packed]    ["left"]
"""

import random
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from io import IOBase
from itertools import chain, islice
from operator import is_
from pathlib import PurePath
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ppo_mpi.base.encoding import Unstorable, same_values
from ppo_mpi.base.generators import KINDS, set_state, state_of
from ppo_mpi.base.objects import (
    attributes_of,
    class_name,
    defined_class,
    is_record,
    packed,
    unpacked,
)

# By id: what an object holds. See `_content`.
Contents = dict[int, Any]
_SCALARS = {type(None), bool, int, float, str, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")}
# Arrays of other than plain numbers are saved as their bytes.
_ARRAY_KINDS = "biufcSUMm"
_DICTS = dict, OrderedDict, defaultdict, Counter
_CONTAINERS = {kind.__name__: kind for kind in (*_DICTS, list, deque, set)}
# What is larger than this from the start is data, which is taken not to change. No attribute is
# saved that has grown beyond it.
_MOST_BYTES, _MOST_ITEMS, _MOST_OBJECTS = 2**24, 250_000, 10_000
# What is quick to copy at every reset.
_FEW_BYTES, _FEW_ITEMS, _FEW_OBJECTS = 2**16, 256, 64
# Their objects hold nothing that an episode depends on, or nothing that it changes.
_INERT = ("logging", "_thread", "threading", "re", "pandas", "pygame", "numpy.dtypes", "ppo_mpi")
# Stable-Baselines3's list of a wrapper's members, and the makers of Gymnasium's.
_NO_STATE = "/class_attributes", "/env_fns"
_LEFT = ["left"]
_ABSENT: Any = object()


class Attributes:
    """Of `roots` and all that they hold. Of `closed` roots, only the generators count."""

    def __init__(self, roots: Sequence[Any], closed: Sequence[Any] = ()) -> None:
        self._roots, self._closed = {id(root): root for root in roots}, set(map(id, closed))
        # Other libraries' objects are handles: changing their insides is not safe.
        packages = {_package(kind) for root in roots for kind in type(root).__mro__}
        self._packages = packages - {"ppo_mpi", *sys.stdlib_module_names} | {"argparse"}
        self._made: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        # By path: what each object that can change held at the start.
        self._first: dict[str, Any] = {}
        self._settled: dict[str, str] = {}
        self.has_handles = False
        # Their paths. Re-enacting one episode cannot bring back how far they have got.
        self._iterators: list[str] = []
        waiting = deque((str(place), root) for place, root in enumerate(roots))
        while waiting and len(self._made) < _MOST_OBJECTS + _FEW_OBJECTS * len(roots):
            path, value = waiting.popleft()
            if id(value) not in self._paths:
                waiting += ((f"{path}/{key}", item) for key, item in self._enter(path, value))
        for path, value in list(self._made.items()):  # so that later windows on data cost nothing
            base = value.base if isinstance(value, np.ndarray) else None
            if isinstance(base, np.ndarray) and id(base) not in self._paths:
                self._made[f"{path}/base"], self._paths[id(base)] = base, f"{path}/base"

    def settle(self) -> None:
        """Call it after a first reset that a resume will repeat. A name or a number that comes out
        differently then, such as a port or a folder, is that process's own, and is left to it."""
        self._settled = self._settled or self._labels()

    def glance(self) -> Contents:
        """A quick and shallow copy, for `state_dict` to describe this moment later."""
        seen = list(self._roots.values())
        if self.has_handles:  # without any, an earlier moment is hardly needed
            held = [item for root in seen for item in vars(root).values() if _is_generator(item)]
            made = (self._made[path] for path in islice(self._first, _FEW_OBJECTS))
            seen += held + [item for item in made if not _exceeds(item, _FEW_BYTES, _FEW_ITEMS)]
        # Each is kept beside its content, or its id could pass to another.
        return {id(item): (item, self._content(item)) for item in seen}

    def state_dict(self, then: Contents | None = None) -> dict[str, Any]:
        writer, changed = _Writer(self, then), dict[str, Any]()
        for path, first in self._first.items():
            content = writer.content(self._made[path])
            if self._is_instance(self._made[path]):
                names = [name for name in content if content[name] is not first.get(name, _ABSENT)]
                own = {name: writer.entry([content[name]], f"{path}/{name}")[0] for name in names}
                changed |= {path: own} if own else {}
            elif not _is_unchanged(content, first):
                is_list = isinstance(content, list)
                changed[path] = writer.entry(content, path) if is_list else content
        self.has_handles |= writer.has_left
        places = (path.rpartition("/") for path in self._iterators)
        held = {f"{path}/{name}" for path, _, name in places if name not in changed.get(path, ())}
        return {
            "changed": changed,
            "new": writer.new,
            "has_handles": self.has_handles,
            "lost": sorted(held | writer.too_large),
            "settled": dict(self._labels(then).items() & self._settled.items()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Returns whether anything had to change."""
        reader, moved = _Reader(self, state["new"]), False
        changed = dict(state["changed"])
        for label, text in state["settled"].items():
            path, name = label.split("/", 1)
            if self._settled.get(label, text) != text:
                changed[path] = changed.get(path, {}) | {name: _LEFT}
        objects = [(self._made[path], self._first[path], changed.get(path)) for path in self._first]
        # First find all that is right already, so that what is built refers to that.
        for value, _, saved in objects:
            if saved is not None and self._is_instance(value):
                for name, item in self._content(value).items():
                    reader.keep([saved.get(name, _LEFT)], [item])
            elif isinstance(saved, list) and type(value) in _CONTAINERS.values():
                reader.keep(saved, self._content(value))
        for value, first, saved in objects:
            now = self._content(value)
            if self._is_instance(value):
                moved |= self._load_attributes(value, first, saved or {}, reader)
                continue
            wanted = reader.items(saved) if isinstance(saved, list) else saved
            wanted = first if saved is None else wanted
            if not (wanted is None or isinstance(wanted, int) or _is_same(wanted, now)):
                _fill(value, wanted)
                moved = True
        return moved or reader.has_moved

    def _load_attributes(self, value: Any, first: Any, saved: Any, reader: "_Reader") -> bool:
        now, moved = self._content(value), False
        for name in {**first, **saved, **now}:
            present = now.get(name, _ABSENT)
            wanted = reader.items([saved[name]], present) if name in saved else None
            if name not in saved and (present is _ABSENT or _Writer(self).can_save(present)):
                wanted = [first.get(name, _ABSENT)]
            if wanted and not _is_same(wanted, [present]):
                _set(value, name, wanted[0])
                moved = True
        return moved

    def _labels(self, then: Contents | None = None) -> dict[str, str]:
        """The names and numbers that the roots have been given since the start."""
        content = _Writer(self, then).content
        return {
            f"{self._paths[key]}/{name}": str(item)
            for key, root in self._roots.items()
            for name, item in content(root).items()
            if isinstance(item, (str, int, PurePath))
            and item is not self._first[self._paths[key]].get(name)
        }

    def _enter(self, path: str, value: Any) -> Iterable[tuple[Any, Any]]:
        """Note an object of the start. Returns the further ones that it holds."""
        self._made[path], self._paths[id(value)] = value, path
        if _exceeds(value, _MOST_BYTES, _MOST_ITEMS) or path.endswith(_NO_STATE):
            return ()
        if type(value) is FunctionType:
            return zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        if isinstance(value, Iterator) and not isinstance(value, IOBase):
            self._iterators.append(path)
        content: Any = value if isinstance(value, tuple) else self._content(value)
        if content is None:
            self.has_handles |= not (_is_inert(value) or _as_value(value))
        elif content is not value:
            is_large = isinstance(content, np.ndarray) and content.nbytes > _FEW_BYTES
            self._first[path] = zlib.crc32(content.data) if is_large else content
        held: Iterable[tuple[Any, Any]] = content.items() if self._is_instance(value) else ()
        if isinstance(value, (tuple, list, deque, dict)) and content:
            held = enumerate(content)
        return islice(((k, v) for k, v in held if type(v) not in _SCALARS), _MOST_OBJECTS)

    def _is_instance(self, value: Any) -> bool:
        kind: Any = type(value)
        if id(value) in self._roots or kind in (SimpleNamespace, CellType):
            return True
        return _is_rebuildable(kind) and (_package(kind) in self._packages or _is_own(kind))

    def _content(self, value: Any) -> Any:
        """An instance's attributes, a container's items, or a copy of an array or of a generator's
        state. None for anything else."""
        if id(value) in self._closed:
            return {name: item for name, item in vars(value).items() if _is_generator(item)}
        if id(value) in self._roots:
            return dict(vars(value))
        if type(value) in _CONTAINERS.values():
            return list(chain.from_iterable(value.items()) if type(value) in _DICTS else value)
        if type(value) is CellType:
            with suppress(ValueError):  # it is empty
                return {"cell_contents": value.cell_contents}
            return {}
        if self._is_instance(value):
            return attributes_of(value)
        return _numbers(value)


class _Writer:
    def __init__(self, owner: Attributes, then: Contents | None = None) -> None:
        self._owner, self._then, self.has_left = owner, then or {}, False
        # For each later object: its class, what it takes to make an empty one, and its content.
        self.new: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._load = 0.0  # the share of the limits that the present entry has taken
        self.too_large: set[str] = set()

    def content(self, value: Any) -> Any:
        return self._then[id(value)][1] if id(value) in self._then else self._owner._content(value)

    def entry(self, items: list[Any], path: str = "") -> list[Any]:
        count, self._load = len(self.new), 0.0
        try:
            return [self._saved(item) for item in items]
        except (Unstorable, RecursionError):
            del self.new[count:]
            while len(self._numbers) > count:
                self._numbers.popitem()
            self.has_left = True
            self.too_large |= {path} if self._load > 1 else set()
            return [_LEFT]

    def can_save(self, value: Any) -> bool:
        self.entry([value])
        return not self.has_left

    def _saved(self, value: Any) -> Any:
        self._bear(1 / _MOST_ITEMS)
        if type(value) in _SCALARS:
            return value
        if id(value) in self._owner._paths:
            return ["made", self._owner._paths[id(value)]]
        if isinstance(value, tuple):
            return ["tuple", class_name(type(value)), [self._saved(item) for item in value]]
        if id(value) not in self._numbers:
            is_view = self._is_view(value)
            self._bear(1 / _MOST_OBJECTS + (0 if is_view else _bytes(value) / _MOST_BYTES))
            if (content := () if is_view else self.content(value)) is None:
                if not _as_value(value):
                    raise Unstorable
                return ["value", packed(value)]
            self._numbers[id(value)] = len(self.new), value
            self.new.append(node := [])
            node += self._node(value, content)
        return ["new", self._numbers[id(value)][0]]

    def _bear(self, share: float) -> None:
        self._load += share
        if self._load > 1:
            raise Unstorable

    def _node(self, value: Any, content: Any) -> list[Any]:
        if self._owner._is_instance(value):
            attributes = {name: self._saved(item) for name, item in content.items()}
            return ["instance", class_name(type(value)), attributes]
        if isinstance(content, list):
            setting = getattr(value, "maxlen", None) or getattr(value, "default_factory", None)
            items = [self._saved(item) for item in content]
            return [type(value).__name__, self._saved(setting), items]
        if self._is_view(value):
            return ["view", self._saved(value.base), _layout(value)]
        if type(value) is np.ndarray and value.dtype.type not in _SCALARS:
            return ["view", self._saved(content), (value.shape, value.dtype.str, 0, None)]
        return ["numbers", type(value).__name__, content]

    def _is_view(self, value: Any) -> bool:
        """Of an array that is known already, or is cheap to save with it."""
        base = value.base if type(value) is np.ndarray else None
        if not isinstance(base, np.ndarray) or value.dtype.kind not in _ARRAY_KINDS:
            return False
        if id(base) in self._owner._paths:
            return base.flags.forc
        return base.flags.c_contiguous and base.nbytes <= _FEW_BYTES


class _Reader:
    def __init__(self, owner: Attributes, new: list[Any]) -> None:
        self._owner, self._new, self._find = owner, new, cache(defined_class)
        self._objects: dict[int, Any] = {}
        self._taken = set(owner._paths)
        self.has_moved = False

    def keep(self, saved: list[Any], present: list[Any]) -> None:
        """If `present` equals `saved`, its objects stand for the saved ones. A handle may refer to
        them, so they are better than copies."""
        found: dict[int, Any] = {}
        with suppress(RecursionError):
            if self._match(saved, present, found):
                ids = {id(value) for value in found.values()}
                if len(ids) == len(found) and not ids & self._taken:
                    self._objects |= found
                    self._taken |= ids

    def items(self, saved: list[Any], present: Any = None) -> list[Any] | None:
        """None if they are to be left, or name what this version of the user's code lacks."""
        with suppress(KeyError):
            return [self._built(item, present) for item in saved]
        return None

    def _match(self, saved: Sequence[Any], present: Sequence[Any], found: dict[int, Any]) -> bool:
        pairs = zip(saved, present, strict=False)
        return len(saved) == len(present) and all(self._is_match(*pair, found) for pair in pairs)

    def _is_match(self, saved: Any, present: Any, found: dict[int, Any]) -> bool:
        if not isinstance(saved, list):
            return _is_same([saved], [present])
        if saved[0] == "tuple":
            return isinstance(present, tuple) and self._match(saved[2], present, found)
        if saved[0] != "new":
            return same_values(saved, _Writer(self._owner).entry([present])[0])
        if saved[1] in self._objects or saved[1] in found:
            return self._objects.get(saved[1], found.get(saved[1])) is present
        kind, setting, content = self._new[saved[1]]
        now, found[saved[1]] = self._owner._content(present), present
        if kind == "instance":
            if class_name(type(present)) != setting or now is None or now.keys() != content.keys():
                return False
            return self._match(list(content.values()), [now[name] for name in content], found)
        if kind == "view":
            base = present.base if isinstance(present, np.ndarray) else None
            is_there = isinstance(base, np.ndarray) and content == _layout(present)
            return is_there and self._is_match(setting, base, found)
        if kind == "numbers":
            return type(present).__name__ == setting and same_values(content, now)
        return type(present).__name__ == kind and self._match(content, now, found)

    def _built(self, saved: Any, present: Any = None) -> Any:
        if not isinstance(saved, list):
            return saved
        if saved == _LEFT:
            raise KeyError
        if saved[0] == "made":
            return self._owner._made[saved[1]]
        if saved[0] == "value":
            return unpacked(saved[1])
        if saved[0] == "tuple":
            kind = tuple if saved[1] == class_name(tuple) else self._class(saved[1])
            return tuple.__new__(kind, [self._built(item) for item in saved[2]])
        if saved[1] not in self._objects:
            self.has_moved = True
            self._build(saved[1], present, *self._new[saved[1]])
        return self._objects[saved[1]]

    def _build(self, number: int, present: Any, kind: str, setting: Any, content: Any) -> None:
        if kind == "view":
            shape, dtype, offset, strides = content
            base = self._built(setting)
            self._objects[number] = np.ndarray(shape, _plain_dtype(dtype), base, offset, strides)
        elif kind == "numbers":
            # A generator is set in place, since a handle may draw from it.
            is_there = _is_generator(present) and type(present).__name__ == setting
            made = present if is_there and id(present) not in self._taken else None
            self._objects[number] = made = made or _blank(setting, content)
            self._taken.add(id(made))
            _fill(made, content)
        elif kind == "instance":
            own = self._class(setting)
            made = own() if own is SimpleNamespace else object.__new__(own)
            self._objects[number] = made
            for name, item in content.items():
                _set(made, name, self._built(item))
        else:
            arguments = {"deque": [(), setting], "defaultdict": [self._built(setting)]}
            self._objects[number] = made = _CONTAINERS[kind](*arguments.get(kind, ()))
            _fill(made, [self._built(item) for item in content])

    def _class(self, name: str) -> Any:
        """Only such a class as is saved, whatever the file says."""
        kind = self._find(name)
        if kind is SimpleNamespace or (kind and (issubclass(kind, tuple) or _is_rebuildable(kind))):
            return kind
        raise KeyError(name)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_rebuildable(kind: type) -> bool:
    return kind is not object and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")


@cache
def _is_own(kind: type) -> bool:
    return is_record(kind) and not _has_inert_class(kind)


def _has_inert_class(kind: type) -> bool:
    return any(f"{kind.__module__}.".startswith(f"{name}.") for name in _INERT)


def _is_inert(value: Any) -> bool:
    return (
        callable(value) or isinstance(value, (ModuleType, slice)) or _has_inert_class(type(value))
    )


def _as_value(value: Any) -> bool:
    """Whether it is such a thing as an enum's member, a path or a date."""
    if type(value).__hash__ in (None, object.__hash__) and not isinstance(value, type):
        return False
    with suppress(Unstorable):
        packed(value)
        return True
    return False


def _is_generator(value: Any) -> bool:
    return type(value) in KINDS or type(value) is _of_torch("Generator")


def _of_torch(name: str) -> Any:
    return getattr(sys.modules.get("torch"), name, None)


def _bytes(value: Any) -> int:
    is_array = isinstance(value, np.ndarray) or type(value) is _of_torch("Tensor")
    return value.nbytes if is_array else 0


def _exceeds(value: Any, most_bytes: int, most_items: int) -> bool:
    has_items = type(value) in (tuple, *_CONTAINERS.values())
    return len(value) > most_items if has_items else _bytes(value) > most_bytes


def _numbers(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray and value.dtype.kind in _ARRAY_KINDS:
        # Memory that a simulator owns is one of its handles.
        is_own = value.base is None or type(value.base) in (np.ndarray, bytes, _of_torch("Tensor"))
        if is_own and value.dtype.type not in _SCALARS:
            return np.frombuffer(value.tobytes(), np.uint8)
        return value.copy() if is_own else None
    if kind is _of_torch("Tensor") and value.is_cpu and not value.requires_grad:
        with suppress(TypeError):  # a type that NumPy lacks
            return value.numpy().copy()
    if kind is _of_torch("Generator") and value.device.type == "cpu":
        return value.get_state().numpy()
    return state_of(value)


def _blank(kind: str, content: Any) -> Any:
    if kind in ("ndarray", "Tensor"):
        return content.copy() if kind == "ndarray" else _of_torch("from_numpy")(content.copy())
    if kind == "Random" or isinstance(content, np.ndarray):
        return random.Random(0) if kind == "Random" else _of_torch("Generator")()
    bits = {own.__name__: own for own in np.random.BitGenerator.__subclasses__()}
    maker = np.random.Generator if kind == "Generator" else np.random.RandomState
    return maker(bits[content["bit_generator"]](0))


def _layout(view: Any) -> tuple[Any, ...]:
    return view.shape, view.dtype.str, view.ctypes.data - view.base.ctypes.data, view.strides


def _plain_dtype(dtype: str) -> np.dtype:
    if np.dtype(dtype).kind not in _ARRAY_KINDS:
        raise KeyError(dtype)
    return np.dtype(dtype)


def _fill(value: Any, content: Any) -> None:
    kind = type(value)
    if kind in _CONTAINERS.values():
        value.clear()
        if kind in _DICTS:
            for key, item in zip(content[::2], content[1::2], strict=True):
                value[key] = item
        else:
            value.update(content) if kind is set else value.extend(content)
    elif kind in KINDS:
        set_state(value, content)
    elif kind is _of_torch("Generator"):
        value.set_state(_of_torch("from_numpy")(content.copy()))
    elif (array := np.asarray(value)).flags.writeable:
        is_bytes = array.dtype.type not in _SCALARS
        array[...] = content.view(array.dtype).reshape(array.shape) if is_bytes else content


def _set(owner: Any, name: str, value: Any) -> None:
    """Past any property or `__setattr__`, as it was read."""
    if name in getattr(owner, "__dict__", ()) or not hasattr(type(owner), name):
        vars(owner).pop(name) if value is _ABSENT else vars(owner).update({name: value})
    elif value is _ABSENT:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


def _is_unchanged(content: Any, first: Any) -> bool:
    return zlib.crc32(content.data) == first if isinstance(first, int) else _is_same(content, first)


def _is_same(first: Any, second: Any) -> bool:
    """Of two contents. Items are the same objects, or equal scalars."""
    if not isinstance(first, list):
        return same_values(first, second)
    if len(first) != len(second):
        return False
    return all(map(is_, first, second)) or all(
        a is b or (type(a) in _SCALARS and same_values(a, b))
        for a, b in zip(first, second, strict=True)
    )
