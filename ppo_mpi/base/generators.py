"""Give each environment the global random generators to itself, as if it had its own process.

These are the generators of `random`, `numpy.random` and torch, and the entropy that seeds any new
generator which was given no seed.
"""

import ctypes
import os
import random
import sys
import zlib
from collections.abc import Sequence
from functools import cache
from traceback import walk_stack
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


# The states change hands at every step. `getstate` and `get_state` take 17 and 89 µs, and copying
# the generators' memory 0.2. It holds 624 words and a position, and no pointer.
_TWISTER_BYTES = 625 * 4
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_NUMPY = np.random.MT19937(0)
_PYTHON_MEMORY = _memory(id(_PYTHON) + object.__basicsize__, _TWISTER_BYTES)
_NUMPY_MEMORY = _memory(_NUMPY.ctypes.state_address, _TWISTER_BYTES)
_get_numpy, _set_numpy = np.random.get_bit_generator, np.random.set_bit_generator  # type: ignore[attr-defined]
_seed_python = random.Random.seed
KINDS = np.random.Generator, np.random.RandomState, random.Random
_RELAYS = __name__, "random", "gymnasium.utils.seeding"


class Position(NamedTuple):
    """Where the generators stand."""

    python: bytes
    spare_normal: float | None
    numpy: bytes
    # None until torch is imported.
    torch: Any
    # Of those that a module or a class holds.
    shared: list[Any]
    # How many generators each function has seeded from entropy.
    seeded: dict[str, int]


class Generators:
    """Inside `with`, all draws come from these. Blocks may nest."""

    # Generators that others use too; and this one's states, or while it is in use the others'.
    _shared: Sequence[Any] = ()

    def __init__(self, seed: int) -> None:
        self.seed, self._seeded, self._aside = seed, dict[str, int](), list[Any]()
        self._state: tuple[Any, ...] = _PYTHON_MEMORY.tobytes(), None, _NUMPY_MEMORY.tobytes(), None
        with self:
            _seed_all(seed)
        self._first = self.position()

    def __enter__(self) -> None:
        if not _turns:
            _turns.append(_Process())
        _turns.append(_turns[-1])
        self.take_over()

    def __exit__(self, *error: object) -> None:
        _turns[-2].take_over()
        _turns.pop()
        if len(_turns) == 1:
            _turns.pop().__exit__()

    def take_over(self) -> None:
        """Inside another's block: a cheaper way to be in use, until the next or the block's end."""
        _turns[-1]._keep()
        _turns[-1] = self
        if self._shared:
            self._swap()
        _PYTHON_MEMORY[:], _PYTHON.gauss_next, _NUMPY_MEMORY[:], tensor = self._state
        _set_numpy(_NUMPY)  # which also drops another's spare normal value
        if tensor is not None:
            sys.modules["torch"].default_generator.set_state(tensor)
        elif generator := _torch_generator():
            generator.manual_seed(self.seed + 1)  # with NumPy's seed it would draw NumPy's bits

    def reseed(self, seed: int) -> None:
        """Inside its own block: go on as new ones of that seed would."""
        self.seed, self._seeded = seed, {}
        _seed_all(seed)

    def share(self, generators: Sequence[Any]) -> None:
        """From now on, these too have a state of their own in this one's blocks."""
        with Generators(0):  # so that this one is not in use
            seeds = np.random.SeedSequence(self.seed).generate_state(len(generators)).tolist()
            self._aside = [state_of(_like(*pair)) for pair in zip(generators, seeds, strict=True)]
            self._shared = generators

    def position(self) -> Position:
        aside = self._aside
        if _turns and _turns[-1] is self:
            self.take_over()
            aside = list(map(state_of, self._shared))
        return Position(*self._state, aside, self._seeded)  # type: ignore[call-arg]

    @property
    def is_untouched(self) -> bool:
        return len(self.state_dict()) == 1

    def state_dict(self, position: Position | None = None) -> dict[str, Any]:
        """It leaves out the generators that nothing has drawn from, which most often is all."""
        now, first = position or self.position(), self._first
        state: dict[str, Any] = {"seed": self.seed}
        if now[:2] != first[:2]:
            state["python"] = np.frombuffer(now.python, np.uint32), now.spare_normal
        if now.numpy != first.numpy:
            state["numpy"] = np.frombuffer(now.numpy, np.uint32)
        if now.torch is not None:
            fresh = sys.modules["torch"].Generator().manual_seed(self.seed + 1).get_state()
            state |= {} if now.torch.equal(fresh) else {"torch": now.torch}
        return state | {key: own for key in ("shared", "seeded") if (own := getattr(now, key))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """By the libraries' own setters: a file's bytes never go straight into memory."""
        with self:
            _seed_all(self.seed)
            if "python" in state:
                (position, *words), spare_normal = state["python"][0].tolist(), state["python"][1]
                random.setstate((random.Random.VERSION, (*words, position), spare_normal))
            if "numpy" in state:
                key, place = state["numpy"][:-1], min(state["numpy"][-1], 624)
                np.random.set_state(("MT19937", key, place, 0, 0.0))
            if "torch" in state:
                sys.modules["torch"].default_generator.set_state(state["torch"])
            for generator, own in zip(self._shared, state.get("shared", ()), strict=False):
                set_state(generator, own)
        self._seeded = state.get("seeded", {})

    def _swap(self) -> None:
        states, self._aside = self._aside, list(map(state_of, self._shared))
        for generator, state in zip(self._shared, states, strict=True):
            set_state(generator, state)

    def _keep(self) -> None:
        if self._shared:
            self._swap()
        generator = _torch_generator()
        tensor = generator and generator.get_state()
        self._state = _PYTHON_MEMORY.tobytes(), _PYTHON.gauss_next, _NUMPY_MEMORY.tobytes(), tensor


class _Process(Generators):
    """The generators that were in use before the outermost block, and their entropy."""

    def __init__(self) -> None:
        self.seed, numpy = 0, sys.modules["numpy.random.bit_generator"]
        self._numpy = _get_numpy()
        self._sources = numpy.randbits, random.Random.seed, random.seed
        _set_sources(_entropy, _seed_from_entropy, _seed_from_entropy.__get__(_PYTHON))

    def __exit__(self, *error: object) -> None:
        _set_numpy(self._numpy)
        _set_sources(*self._sources)


# The process, and then for each open block the generators that are in use in it.
_turns: list[Generators] = []


def state_of(generator: Any) -> Any:
    """None unless it is one of KINDS."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if type(generator) is random.Random else None


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


@cache
def named_by(kind: Any) -> list[Any]:
    """The generators that a class holds, or that its methods or their helpers name in a module."""
    waiting = [value for base in kind.__mro__ for value in vars(base).values()]
    for value in waiting:
        if isinstance(value, FunctionType):
            named = (value.__globals__.get(name) for name in value.__code__.co_names)
            waiting += [own for own in named if not any(own is seen for seen in waiting)]
    lent = _PYTHON, np.random.mtrand._rand
    return [own for own in waiting if type(own) in KINDS and own not in lent]


def _like(generator: Any, seed: int) -> Any:
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    return type(generator)(seed)


def in_use() -> Generators:
    return _turns[-1]


def forget_spare_normal() -> None:
    """NumPy makes normal values in pairs. Whoever takes over drops the second, as this does."""
    _set_numpy(_get_numpy())


def _set_sources(*sources: Any) -> None:
    numpy: Any = sys.modules["numpy.random.bit_generator"]
    numpy.randbits, random.Random.seed, random.seed = sources  # type: ignore[method-assign]


def _entropy(bits: int = 128) -> int:
    if not _turns:  # through a reference that was taken inside a block
        return random.SystemRandom().getrandbits(bits)
    # Counted by caller: libraries also make generators, and some only on a process's first call.
    frames = (frame for frame, _ in walk_stack(sys._getframe(1)))
    caller = next(
        f.f_code.co_qualname for f in frames if f.f_globals.get("__name__") not in _RELAYS
    )
    owner = _turns[-1]
    owner._seeded = owner._seeded | {caller: owner._seeded.get(caller, 0) + 1}
    return (owner.seed << 96) + (zlib.crc32(caller.encode()) << 64) + owner._seeded[caller]


def _seed_from_entropy(self: random.Random, a: Any = None, version: int = 2) -> None:
    _seed_python(self, _entropy() if a is None else a, version)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _seed_all(seed: int) -> None:
    _seed_python(_PYTHON, seed)
    np.random.seed(seed % 2**32)
    if generator := _torch_generator():
        generator.manual_seed(seed + 1)


def _before_fork() -> None:
    if _turns:
        _entropy()


def _in_forked_child() -> None:
    """An environment's workers would otherwise all go on with one state, and draw alike."""
    if _turns:
        owner = _turns[-1]
        owner.seed = int(np.random.SeedSequence(_entropy()).generate_state(1)[0])
        _seed_all(owner.seed)


os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
