"""The rollout loop, and what it makes of raw addresses: calls, arrays, generators, simulations.

`jit.py` compiles a copy of `play` for each environment, with the names below bound.
"""

import ctypes
from collections import namedtuple
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload_method, register_model
from numba.np.random.generator_core import NumPyRandomGeneratorTypeModel

from ppo_mpi.tasks.compiled.env import MUJOCO_FUNCTIONS
from ppo_mpi.tasks.compiled.marks import mark_step

_BOUND_LATER: Any = None
# The environment's functions, and those that view its arrays at a row's addresses.
start = advance = observe = legal = clear = settle = state_at = elapsed_at = Params = _BOUND_LATER
HAS_MASK = HAS_INFO = ACTION_IS_INT = SQUASHES = _BOUND_LATER

_DRAWS = "next_uint64", "next_uint32", "next_double"
_GENERATOR_WORDS = 1 + len(_DRAWS)
# An environment's row of addresses: its generator, its count of steps, then its state's arrays.
ELAPSED, STATE = _GENERATOR_WORDS, _GENERATOR_WORDS + 1
TERMINATED, TRUNCATED = 1, 2

# Without Numba's annotations, which allow for neither its own typing context nor its other options.
intrinsic: Any = numba.extending.intrinsic
njit: Any = partial(numba.njit, no_cfunc_wrapper=True)

_WORD = ir.IntType(64)
_GENERATOR: Any = types.NumPyRandomGeneratorType("generator")
# `mj_step` leaves these out of date, and only code that reads them pays for `mj_rnePostConstraint`.
_FORCES = {"cacc", "cfrc_int", "cfrc_ext"}
_STEP, _FORWARD, _RESET, _UPDATE_FORCES, _SET_CONSTANTS, _MAKE_DATA, _DELETE_DATA = range(
    2, 2 + len(MUJOCO_FUNCTIONS)
)


class Record(NamedTuple):
    """Arrays are [steps, envs, ...]. `obs` and `mask` have one step more, the first given."""

    obs: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    logp: np.ndarray
    value: np.ndarray
    reward: np.ndarray
    ending: np.ndarray
    info: np.ndarray
    # Written only where an episode ends.
    final_obs: np.ndarray
    # [envs, size], changed in place; [chunks, envs, size]; and beside `final_obs`.
    memory: np.ndarray
    memory_starts: np.ndarray
    final_memory: np.ndarray


def play(
    begin: int, end: int, limit: int, chunk: int, act: int, model: int, key: int, clock: int,
    noise: Any, marks: Any, table: Any, values: Any, bounds: Any,
    obs: Any, mask: Any, action: Any, logp: Any, value: Any, reward: Any, ending: Any,
    info: Any, final_obs: Any, memory: Any, memory_starts: Any, final_memory: Any,
    seen: Any, flat_seen: Any, chosen: Any, flat_chosen: Any,
) -> None:  # fmt: skip
    """Steps `begin` to `end` of a Record. If `act` is 0 the actions are given.

    `seen` and `chosen` are the observation and action that the environment's functions get. In
    `marks`, the moment of a step is `(clock + t) × environments + position`.
    """
    params, count, size = Params(*values), len(table), memory.shape[1]
    for t in range(begin, end):
        if size and t % chunk == 0:
            for e in range(count):
                for i in range(size):
                    memory_starts[t // chunk, e, i] = memory[e, i]
        if act:
            given = address_of(obs, t), address_of(mask, t) if HAS_MASK else 0, address_of(noise, t)
            rest = address_of(memory, 0) if size else 0, key + t, count
            found = address_of(action, t), address_of(logp, t), address_of(value, t)
            call(act, (model,) + given + rest + found)  # noqa: RUF005
        for e in range(count):
            row = table[e]
            state, rng, elapsed = state_at(row), generator_at(row), elapsed_at(row)
            marks[0] = (clock + t) * count + e
            for i in range(len(flat_chosen)):  # ActionLeaf.decode
                x = np.tanh(action[t, e, i]) if SQUASHES else action[t, e, i]
                x = bounds[0, i] + bounds[1, i] * x
                flat_chosen[i] = min(max(x, bounds[2, i]), bounds[3, i])
            if ACTION_IS_INT:  # noqa: SIM108
                decoded = flat_chosen[0]
            else:
                decoded = chosen
            if HAS_INFO:
                reward[t, e], terminated = advance(state, decoded, params, rng, info[t, e])
            else:
                reward[t, e], terminated = advance(state, decoded, params, rng)
            elapsed[0] += 1
            over = TERMINATED if terminated else TRUNCATED if elapsed[0] >= limit else 0
            ending[t, e] = over
            mark_step(marks, over, reward[t, e])
            while True:
                for i in range(len(flat_seen)):
                    flat_seen[i] = 0
                observe(state, params, seen)
                target = final_obs[t, e] if over else obs[t + 1, e]
                for i in range(len(flat_seen)):
                    target[i] = flat_seen[i]
                if not over:
                    break
                for i in range(size):
                    final_memory[t, e, i], memory[e, i] = memory[e, i], 0
                elapsed[0], over = 0, 0
                clear(state)
                start(state, params, rng)
                settle(state)
            if HAS_MASK:
                legal(state, params, mask[t + 1, e])


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function that takes a tuple's integers and addresses, and returns one or nothing."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * len(arguments))
        function = builder.inttoptr(values[0], kind.as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, arguments), codegen


@intrinsic
def address_of(_: Any, array: Any, row: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        offset = builder.mul(values[1], builder.extract_value(view.strides, 0))
        return builder.add(builder.ptrtoint(view.data, _WORD), offset)

    return types.int64(array, types.int64), codegen


class _Stream(types.NumPyRandomGeneratorType):
    """A NumPy Generator whose `integers` takes a single bound, and floats, as in Python."""

    def __init__(self) -> None:
        super().__init__("rng")
        self.name = "rng"


STREAM: Any = _Stream()
register_model(_Stream)(NumPyRandomGeneratorTypeModel)


def generator_words(rng: np.random.Generator) -> list[int]:
    """What `generator_at` needs to draw from `rng` itself."""
    interface = rng.bit_generator.ctypes
    draws = [ctypes.cast(getattr(interface, name), ctypes.c_void_p).value or 0 for name in _DRAWS]
    return [interface.state_address, *draws]


@intrinsic
def generator_at(_: Any, row: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = _words(context, builder, row, values[0], range(_GENERATOR_WORDS))
        bits = cgutils.create_struct_proxy(types.NumPyRandomBitGeneratorType("bits"))(
            context, builder
        )
        bits.state = bits.state_address = words[0]
        for name, word in zip(_DRAWS, words[1:], strict=True):
            setattr(bits, f"fnptr_{name}", word)
        rng = cgutils.create_struct_proxy(STREAM)(context, builder)
        rng.bit_generator = bits._getvalue()
        return rng._getvalue()

    return STREAM(row), codegen


@intrinsic
def _plain(_: Any, rng: Any) -> Any:
    return _GENERATOR(rng), lambda context, builder, signature, values: values[0]


@overload_method(_Stream, "integers")
def _integers(rng: Any, low: Any, high: Any = None, size: Any = None) -> Any:
    def up_to(rng: Any, low: Any, high: Any = None, size: Any = None) -> Any:
        return _plain(rng).integers(0, np.int64(low), size)

    def between(rng: Any, low: Any, high: Any = None, size: Any = None) -> Any:
        return _plain(rng).integers(np.int64(low), np.int64(high), size)

    return up_to if cgutils.is_nonelike(high) else between


class _Simulation(types.NamedTuple):
    """The arrays of a `Simulation` that the environment's code names."""


register_model(_Simulation)(models.TupleModel)


@overload_method(_Simulation, "step")
def _step(state: Any, count: Any) -> Any:
    reads_forces = not _FORCES.isdisjoint(state.fields)

    def step(state: Any, count: Any) -> None:
        handles = state.handles
        state.refresh()
        for _ in range(count):
            call(handles[_STEP], (handles[0], handles[1]))
        if state.divergences[0] or state.divergences[1] or state.divergences[2]:
            raise FloatingPointError("the simulation has diverged")
        if reads_forces:
            call(handles[_UPDATE_FORCES], (handles[0], handles[1]))

    return step


@overload_method(_Simulation, "forward")
def _forward(state: Any) -> Any:
    def forward(state: Any) -> None:
        state.refresh()
        call(state.handles[_FORWARD], (state.handles[0], state.handles[1]))

    return forward


@overload_method(_Simulation, "reset")
def _reset(state: Any) -> Any:
    def reset(state: Any) -> None:
        call(state.handles[_RESET], (state.handles[0], state.handles[1]))

    return reset


@overload_method(_Simulation, "refresh")
def _refresh(state: Any) -> Any:
    def refresh(state: Any) -> None:
        handles, bodies, is_stale = state.handles, len(state.body_mass), False
        for i in range(len(state.settled)):
            present = state.body_mass[i] if i < bodies else state.qpos0[i - bodies]
            is_stale |= present != state.settled[i]
            state.settled[i] = present
        if is_stale:
            scratch = call(handles[_MAKE_DATA], (handles[0],))
            call(handles[_SET_CONSTANTS], (handles[0], scratch))
            call(handles[_DELETE_DATA], (scratch,))

    return refresh


def type_of_views(arrays: dict[str, np.ndarray]) -> Any:
    """One array, or else a simulation."""
    kinds = list(map(numba.typeof, arrays.values()))
    return kinds[0] if len(kinds) == 1 else _Simulation(kinds, namedtuple("state", arrays))


def viewer(arrays: dict[str, np.ndarray], kind: Any, first: int) -> Any:
    """A function from a row of addresses, from `first` on, to arrays shaped like `arrays`."""

    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        places = range(first, first + len(arrays))
        words = _words(context, builder, signature.args[0], values[0], places)
        kinds, views = kind if len(arrays) > 1 else [kind], []
        for word, like, array_kind in zip(words, arrays.values(), kinds, strict=True):
            view = context.make_array(array_kind)(context, builder)
            context.populate_array(
                view,
                data=builder.inttoptr(word, view.data.type),
                shape=list(map(_WORD, like.shape)),
                strides=list(map(_WORD, like.strides)),
                itemsize=like.itemsize,
                meminfo=None,
            )
            views.append(view._getvalue())
        return context.make_tuple(builder, kind, views) if len(arrays) > 1 else views[0]

    return intrinsic(lambda _, row: (kind(row), codegen))


def _words(context: Any, builder: Any, kind: Any, row: Any, places: range) -> list[Any]:
    data = context.make_array(kind)(context, builder, row).data
    return [builder.load(builder.gep(data, [_WORD(place)])) for place in places]
