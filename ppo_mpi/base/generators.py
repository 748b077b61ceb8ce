"""Give each environment the global random generators to itself, as if it had its own process.

These are the generators of `random`, `numpy.random` and torch, and the entropy that seeds any new
generator which was given no seed.
"""

import os
import random
import sys
import threading
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from traceback import walk_stack
from types import FunctionType
from typing import Any

import numpy as np

from ppo_mpi.base.twisters import NUMPY, NUMPY_WORDS, PYTHON, PYTHON_WORDS, set_numpy, set_python

_get_bits, _set_bits = np.random.get_bit_generator, np.random.set_bit_generator  # type: ignore[attr-defined]
_ENTROPY_USER: Any = sys.modules["numpy.random.bit_generator"]
_seed_python = random.Random.seed
KINDS = np.random.Generator, np.random.RandomState, random.Random
_RELAYS = __name__, "random", "gymnasium.utils.seeding"


class Generators:
    """Inside `with`, all draws come from these. Blocks may nest, and threads take turns."""

    # Python's words, its spare normal value, NumPy's words, and torch's state once it is imported.
    _state: tuple[Any, ...] = ()
    # Generators that others use too; and this one's states, or while it is in use the others'.
    _shared: Sequence[Any] = ()
    _aside: Sequence[Any] = ()

    def __init__(self, seed: int) -> None:
        # It counts the generators that each function has seeded from entropy.
        self.seed, self._seeded = seed, dict[str, int]()

    def __enter__(self) -> None:
        _lock.acquire()
        if not _turns:
            _PROCESS.lend()
        _turns.append(_turns[-1])
        self.take_over()

    def __exit__(self, *error: object) -> None:
        try:
            _turns[-2].take_over()
            _turns.pop()
            if len(_turns) == 1:
                _PROCESS.take_back()
        finally:
            _lock.release()

    def take_over(self) -> None:
        """Inside another's block: a cheaper way to be in use, until the next or the block's end."""
        last, _turns[-1] = _turns[-1], self
        if last._shared or self._shared:
            last._swap()
            self._swap()
        torch = _torch_generator()
        tensor = torch and torch.get_state()
        # Another thread may be drawing, with the interpreter's lock released.
        with NUMPY.lock:
            last._state = PYTHON_WORDS.tobytes(), PYTHON.gauss_next, NUMPY_WORDS.tobytes(), tensor
            if self._state:
                PYTHON_WORDS[:], PYTHON.gauss_next, NUMPY_WORDS[:], tensor = self._state
        _set_bits(NUMPY)  # which also drops another's spare normal value
        if not self._state:
            self.reseed(self.seed)
            self._first = PYTHON_WORDS.tobytes(), None, NUMPY_WORDS.tobytes()
        elif tensor is not None:
            torch.set_state(tensor)
        elif torch:
            torch.manual_seed(self.seed + 1)

    def reseed(self, seed: int) -> None:
        """Inside its own block: go on as new ones of that seed would."""
        self.seed, self._seeded = seed, {}
        _seed_python(PYTHON, seed)
        np.random.seed(seed % 2**32)
        if torch := _torch_generator():
            torch.manual_seed(seed + 1)  # with NumPy's seed it would draw NumPy's bits

    def share(self, owners: Iterable[Any]) -> None:
        """Each generator that their classes name gets a state of its own in this one's blocks."""
        kinds: list[Any] = list(map(type, owners))
        if named := list({id(own): own for kind in kinds for own in _named_by(kind)}.values()):
            with Generators(0):  # so that this one is not in use
                seeds = np.random.SeedSequence(self.seed).generate_state(len(named)).tolist()
                self._aside = list(map(state_of, map(_like, named, seeds)))
                self._shared = named

    def position(self) -> tuple[Any, ...]:
        """A quick copy, for `state_dict` to describe this moment later."""
        if not (_turns and in_use() is self):
            with self:
                return self.position()
        self.take_over()
        return *self._state, list(map(state_of, self._shared)), self._seeded

    @property
    def is_untouched(self) -> bool:
        return self.state_dict().keys() == {"seed"}

    def state_dict(self, position: tuple[Any, ...] | None = None) -> dict[str, Any]:
        """It leaves out the generators that nothing has drawn from, which most often is all."""
        python, spare_normal, numpy, tensor, shared, seeded = position or self.position()
        state: dict[str, Any] = {"seed": self.seed}
        if (python, spare_normal) != self._first[:2]:
            state["python"] = np.frombuffer(python, np.uint32), spare_normal
        if numpy != self._first[2]:
            state["numpy"] = np.frombuffer(numpy, np.uint32)
        if tensor is not None:
            fresh = sys.modules["torch"].Generator().manual_seed(self.seed + 1).get_state()
            state |= {} if tensor.equal(fresh) else {"torch": tensor}
        return state | {key: own for key, own in (("shared", shared), ("seeded", seeded)) if own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """By the libraries' own setters: a file's bytes never go straight into memory."""
        with self:
            self.reseed(self.seed)
            if "python" in state:
                set_python(*state["python"])
            if "numpy" in state:
                set_numpy(state["numpy"])
            if "torch" in state:
                _torch_generator().set_state(state["torch"])
            for generator, own in zip(self._shared, state.get("shared", ()), strict=False):
                set_state(generator, own)
        self._seeded = state.get("seeded", {})

    def _swap(self) -> None:
        states, self._aside = self._aside, list(map(state_of, self._shared))
        for generator, state in zip(self._shared, states, strict=True):
            set_state(generator, state)


class _Process(Generators):
    """The generators that were in use before the outermost block, and their entropy."""

    thread: int | None = None

    def lend(self) -> None:
        _turns.append(self)
        self.thread, self._bits = threading.get_ident(), _get_bits()
        self._sources = _ENTROPY_USER.randbits, random.Random.seed, random.seed
        _ENTROPY_USER.randbits, random.Random.seed, random.seed = _SOURCES  # type: ignore[method-assign]

    def take_back(self) -> None:
        _set_bits(self._bits)
        _ENTROPY_USER.randbits, random.Random.seed, random.seed = self._sources  # type: ignore[method-assign]
        self.thread = None
        _turns.pop()


def in_use() -> Generators:
    return _turns[-1]


def forget_spare_normal() -> None:
    """NumPy makes normal values in pairs. Whoever takes over drops the second, as this does."""
    _set_bits(_get_bits())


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
def _named_by(kind: Any) -> list[Any]:
    """The generators that a class holds, or that its methods or their helpers name in a module."""
    waiting = [value for base in kind.__mro__ for value in vars(base).values()]
    for value in waiting:
        if isinstance(value, FunctionType):
            named = (value.__globals__.get(name) for name in value.__code__.co_names)
            waiting += [own for own in named if not any(own is seen for seen in waiting)]
    lent = PYTHON, np.random.mtrand._rand
    return [own for own in waiting if type(own) in KINDS and own not in lent]


def _like(generator: Any, seed: int) -> Any:
    if isinstance(generator, np.random.Generator):
        return np.random.Generator(type(generator.bit_generator)(seed))
    return type(generator)(seed)


def _entropy(bits: int = 128) -> int:
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    frame = next(f for f in frames if f.f_globals.get("__name__") not in _RELAYS)
    # Temporary files need names that no other run has.
    if _PROCESS.thread != threading.get_ident() or frame.f_globals.get("__name__") == "tempfile":
        return random.SystemRandom().getrandbits(bits)
    # Counted by caller: libraries also make generators, and some only on a process's first call.
    caller, owner = frame.f_code.co_qualname, in_use()
    owner._seeded = owner._seeded | {caller: owner._seeded.get(caller, 0) + 1}
    return (owner.seed << 96) + (zlib.crc32(caller.encode()) << 64) + owner._seeded[caller]


def _seed_from_entropy(self: random.Random, a: Any = None, version: int = 2) -> None:
    _seed_python(self, _entropy() if a is None else a, version)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _in_forked_child() -> None:
    """An environment's workers would otherwise all go on with one state, and draw alike."""
    global _lock
    if _PROCESS.thread == threading.get_ident():
        in_use().reseed(int(np.random.SeedSequence(_entropy()).generate_state(1)[0]))
    else:  # the thread that may have held it is gone
        _lock = threading.RLock()


_SOURCES = _entropy, _seed_from_entropy, _seed_from_entropy.__get__(PYTHON)
_PROCESS, _lock = _Process(0), threading.RLock()
# The process, and then for each open block the generators that are in use in it.
_turns: list[Generators] = []
os.register_at_fork(before=_entropy, after_in_child=_in_forked_child)
