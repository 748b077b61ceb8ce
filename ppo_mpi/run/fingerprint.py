"""Digests of what shapes a run and shows in none of its stored options: code, objects and files.

They are equal in any process for equal code and values, so `compare` can tell which runs repeat
one experiment. Nothing is imported for them.

A variable that is named like a seed may be fixed, or follow the run's seed, which only a second run
can tell. So its value stands after the digest, with a star if it equals the run's.
"""

import dis
import hashlib
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from ppo_mpi.base.private import label_of
from ppo_mpi.base.secrets import hidden
from ppo_mpi.base.trees import tree_items
from ppo_mpi.config.arguments import CALLED_WITH, spread
from ppo_mpi.config.files import INCIDENTAL_OPTIONS, storable
from ppo_mpi.config.naming import is_installed, is_placeholder
from ppo_mpi.config.options import HOOKS, OPTIONS, Config

# Their state follows from a seed or from an earlier run, and is no part of the experiment.
_KNOWN_BY_TYPE = {"Trainer", "Generator", "RandomState", "Random", "Thread", "BaseProcess"}
_ADDING = {"append", "extend", "add", "update", "setdefault"}
_WRITING = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"}
_READ_AT_FIRST_START = ("warm_start", "replay_changes", "lm", "opponent")
_NAMES_AN_OUTPUT = re.compile(r"(?i)(?<![a-z])(log|out|save|record|trace|cache)")
_PLACE_OF_OUTPUT = re.compile(r"(?i)out|(log|out|output|save|run)_?(dir|folder)")
# A fingerprint reads this much of each file, and of all arrays together; of later ones, a page.
_MOST_BYTES, _PAGE = 1 << 26, 4096
# A collection with more items is data, of which the first are read in one call.
_MANY_ITEMS, _MOST_ITEMS = 256, 100_000
_MOST_PARTS = 100_000


def fingerprint(value: Any, config: Config, option: str = "") -> str:
    return _Reader(config, option).digest(value)


def of_objects(config: Config, callback: Any) -> dict[str, str]:
    """By option, for those that hold an object with no name. Take them before the run uses any."""
    found = {
        name: fingerprint(getattr(config, name), config, name)
        for name, value in storable(config).items()
        if name not in INCIDENTAL_OPTIONS
        and any(is_placeholder(leaf) for _, leaf in tree_items(value))
    }
    reader = _Reader(config, "model")
    digest = reader.digest(callback)
    # What else a callback does to a run is in the run's record of changes and calls.
    return found | ({"callback": digest} if reader.may_steer else {})


def of_names(config: Config, is_first_start: bool) -> dict[str, str]:
    """By option, for the code and the files that it names. Take them once the code is loaded."""
    found, skipped = {}, INCIDENTAL_OPTIONS + (() if is_first_start else _READ_AT_FIRST_START)
    for name, value in storable(config).items():
        if name not in skipped:
            texts = sorted(item for item in tree_items(value) if isinstance(item[1], str))
            if things := [thing for key, text in texts for thing in _named(name, key, text)]:
                found[name] = fingerprint(things, config, name)
    return found


def _named(option: str, key: str, text: str) -> Iterator[Any]:
    kind = OPTIONS[option].kind
    if kind.startswith("callable"):
        spec = gym.registry.get(text.rpartition(":")[2])
        if spec:
            yield spec.kwargs, spec.max_episode_steps
        target = spec.entry_point if spec else text.partition("(")[0]
        if isinstance(target, str):
            module, _, path = target.strip().partition(":")
            with suppress(KeyError, AttributeError):
                yield reduce(getattr, path.split("."), sys.modules[module])
        else:
            yield target
        for argument, value in tree_items(spread({option: text})) if option in CALLED_WITH else ():
            if argument != option and isinstance(value, str):  # it may name a file
                yield from _named("env_kwargs", argument, value)
    if kind in ("path", "table") or option in ("lm", "reward", "opponent"):
        with suppress(OSError, ValueError):
            place = Path(text)
            for file in sorted(place.glob("*.safetensors")) if kind != "table" else ():
                yield _content(file)
            if place.is_file() and not _NAMES_AN_OUTPUT.search(key):
                yield _content(place)


def _content(file: Path) -> tuple[int, str]:
    with file.open("rb") as opened:
        return file.stat().st_size, hashlib.sha256(opened.read(_MOST_BYTES)).hexdigest()


class _Reader:
    """Describes a value by plain ones. A library's code counts by its name, and a user's whole."""

    def __init__(self, config: Config, option: str) -> None:
        self._seed = config.seed
        self._seeds: list[str] = []
        hook = getattr(config, option) if option in HOOKS else None
        # Weights that the run is yet to train were drawn at random, as the policy's are.
        self._trains = option == "model" or hasattr(getattr(hook, "__self__", hook), "parameters")
        self._parts_left, self._bytes_left = _MOST_PARTS, _MOST_BYTES
        # By id. The objects are held, so that no id is used again.
        self._met: dict[int, tuple[Any, str]] = {}
        # Whether the code that was read reaches for a model, or assigns to more than its locals.
        self.may_steer = False

    def digest(self, value: Any) -> str:
        try:
            return " ".join([self._described([value])[:16], *self._seeds])
        except Exception:  # a value that cannot be read, or not in a moment, equals no other
            return os.urandom(8).hex()

    def _described(self, value: Any, name: Any = "") -> str:
        self._parts_left -= 1
        if self._parts_left < 0:
            raise OverflowError
        if isinstance(value, (str, Path)) and _PLACE_OF_OUTPUT.fullmatch(str(name)):
            return "a place"
        if isinstance(value, (int, np.integer)) and "seed" in str(name).lower():
            self._seeds.append(f"{value}{'*' * (value == self._seed)}")
            return "a seed"
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(hidden(value, label_of, str(name)) if name else value)
        if id(value) not in self._met:
            self._met[id(value)] = value, "a cycle"
            text = repr([type(value).__name__, self._parts(value)])
            self._met[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return self._met[id(value)][1]

    def _parts(self, value: Any) -> Any:
        each, torch = self._described, sys.modules.get("torch")
        if isinstance(value, (dict, set, list, tuple)) and len(value) > _MANY_ITEMS:
            first = islice(value.items() if isinstance(value, dict) else value, _MOST_ITEMS)
            in_order = sorted if isinstance(value, (dict, set)) else list
            with suppress(TypeError, ValueError):  # it holds more than plain values
                return len(value), json.dumps(in_order(first))
        if isinstance(value, Mapping):
            # In a fixed order, on which it depends where a cycle is cut.
            return [(each(key), each(value[key], key)) for key in sorted(value, key=each)]
        if isinstance(value, (set, frozenset)):
            return sorted(map(each, value))
        if isinstance(value, (list, tuple)):
            return list(map(each, value))
        if isinstance(value, (bytes, bytearray)):
            return each(np.frombuffer(value, np.uint8))
        if isinstance(value, np.ndarray):
            flat = value.ravel() if value.flags.c_contiguous else value.flat
            part = flat[: max(self._bytes_left, _PAGE) // value.itemsize]
            self._bytes_left -= part.nbytes
            if value.dtype.hasobject:
                return value.shape, each(part.tolist())
            return value.dtype.str, value.shape, hashlib.sha256(part.tobytes()).hexdigest()
        if torch and isinstance(value, torch.Tensor):
            is_drawn = self._trains and value.requires_grad
            part = value.detach().flatten()[: 0 if is_drawn else max(self._bytes_left, _PAGE)]
            return value.dtype, value.shape, each(part.cpu().contiguous().view(torch.uint8).numpy())
        if isinstance(value, MethodType):
            return each(value.__func__), each(value.__self__)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, each(value.co_consts)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return each(value.fget)
        if isinstance(value, ModuleType):
            return value.__name__
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if _KNOWN_BY_TYPE & {kind.__name__ for kind in type(value).__mro__}:
            return None
        # A static method, a cache, or a function that Numba compiles.
        if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):
            return self._described(value.__wrapped__)
        parts = []
        with suppress(Exception):  # a lock or a socket has nothing to give
            parts = [list(p) if isinstance(p, Iterator) else p for p in value.__reduce_ex__(4)]
        return self._described([type(value), *parts])

    def _class(self, kind: type) -> Any:
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc")) or isinstance(member, FunctionType)
        }
        own = {n: m for n, m in members.items() if isinstance(m, FunctionType) and _is_own(m)}
        if is_installed(kind.__module__):  # a script may have patched it
            return kind.__module__, kind.__qualname__, self._described(own)
        # What it writes to itself, such as a count of its objects, depends on the rank count.
        for method in own.values():
            for name in _Uses(method.__code__).written[kind.__name__]:
                members.pop(name, None)
        return self._described([members, kind.__bases__])

    def _function(self, function: FunctionType) -> Any:
        code, variables = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet assigned
                variables[name] = cell.cell_contents
        if not _is_own(function):
            return function.__module__, function.__qualname__, self._described(variables)
        uses = _Uses(code)
        self.may_steer |= uses.may_steer
        variables = function.__globals__ | variables
        read = {n: uses.part_read(n, variables[n]) for n in uses.parts.keys() & variables.keys()}
        names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(names, reversed(function.__defaults__ or ()), strict=False))
        constants = tuple(None if it is function.__doc__ else it for it in code.co_consts)
        code = code.replace(co_consts=constants)
        return self._described([code, defaults, function.__kwdefaults__, read])


class _Uses:
    """What a function's code, with that of its inner functions, does with outer variables."""

    def __init__(self, code: CodeType) -> None:
        # The attributes or keys that are taken of each. None stands for any other use.
        self.parts: dict[str, set[Any]] = defaultdict(set)
        self.written: dict[str, set[Any]] = defaultdict(set)
        self.may_steer = False
        self._read(code, set(code.co_freevars))

    def part_read(self, name: str, value: Any) -> Any:
        """Of `args`, say, a function reads args.gravity and not args.out."""
        # What it writes is a counter or a log, which holds what earlier runs left in it.
        parts = self.parts[name]
        if name in self.written and isinstance(value, dict):
            parts = parts - self.written[name]
        if name in self.written and isinstance(value, (list, set, int)):
            return None
        if isinstance(value, ModuleType):
            own = {} if is_installed(value.__name__) else vars(value)
            return value, {part: own[part] for part in parts & own.keys()}
        held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        is_partial = parts <= held.keys() and not isinstance(value, type)
        return {part: held[part] for part in parts} if is_partial else value

    def _read(self, code: CodeType, outer: set[str]) -> None:
        steps = [s for s in dis.get_instructions(code) if s.opname not in ("EXTENDED_ARG", "COPY")]
        # `log.append(x)` and `log[k] = x` begin where their `log` does.
        writes = [s for s in steps if s.opname in _WRITING or s.argrepr.split(" ")[0] in _ADDING]
        written = {step.positions[::2] for step in writes if step.positions}
        self.may_steer |= "model" in code.co_names or any(s.opname in _WRITING for s in steps)
        for step, following, last in zip(steps, steps[1:], [*steps[2:], steps[0]], strict=False):
            is_closed_over = step.opname == "LOAD_DEREF" and step.argval in outer
            if is_closed_over or step.opname == "LOAD_GLOBAL":
                is_part = following.opname in ("LOAD_ATTR", "LOAD_METHOD")
                is_part |= following.opname == "LOAD_CONST" and last.opname.endswith("_SUBSCR")
                self.parts[step.argval].add(part := following.argval if is_part else None)
                if step.positions and step.positions[::2] in written:
                    self.written[step.argval].add(part)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._read(inner, outer & set(inner.co_freevars))


def _is_own(function: FunctionType) -> bool:
    return not is_installed(function.__globals__.get("__name__", ""))
