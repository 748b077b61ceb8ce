"""How kernels reach what is not a matrix: plain memory, and now and then Python."""

from typing import Any

from numba import types
from numba.core import cgutils

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.lanes import I64, primitive

WORD = types.int64
release_gil: Any = types.ExternalFunction("PyEval_SaveThread", WORD())
take_gil: Any = types.ExternalFunction("PyEval_RestoreThread", types.void(WORD))
_ensure_gil: Any = types.ExternalFunction("PyGILState_Ensure", types.intc())
_restore_gil: Any = types.ExternalFunction("PyGILState_Release", types.void(types.intc))
_pending_error: Any = types.ExternalFunction("PyErr_Occurred", WORD())
_call: Any = types.ExternalFunction("PyObject_CallNoArgs", WORD(WORD))
_drop: Any = types.ExternalFunction("Py_DecRef", types.void(WORD))


def _pointer_to(kind: Any) -> Any:
    @primitive
    def pointer(typing: Any, address: Any, skipped: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            first = builder.inttoptr(arguments[0], context.get_value_type(kind).as_pointer())
            return builder.gep(first, [arguments[1]])

        return types.CPointer(kind)(WORD, WORD), emit

    return pointer


# Each takes an address, and a count of items to skip.
words, floats, doubles, octets = map(_pointer_to, (WORD, types.float32, types.float64, types.uint8))


@primitive
def address_of(typing: Any, matrix: Any) -> Any:
    return WORD(matrix), lambda _, builder, __, given: builder.extract_value(given[0], 0)


@primitive
def zero_bytes(typing: Any, address: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t), arguments[1], 0)
        return context.get_dummy_value()

    return types.void(WORD, WORD), emit


@primitive
def copy_bytes(typing: Any, source: Any, target: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, target = (builder.inttoptr(a, cgutils.voidptr_t) for a in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(WORD, WORD, WORD), emit


@primitive
def publish(typing: Any, address: Any, word: Any) -> Any:
    """A process that `observe`s this word then sees all that was written before it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store_atomic(
            arguments[1], builder.inttoptr(arguments[0], I64.as_pointer()), "release", 8
        )
        return context.get_dummy_value()

    return types.void(WORD, WORD), emit


@primitive
def observe(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], I64.as_pointer()), "acquire", 8)

    return WORD(WORD), emit


@Kernel
def python_raises(function: int) -> int:
    """Call the function that has this `id`, unless an earlier one has raised.

    If either has, the kernels must return, and their caller in Python then gets the exception.
    """
    before = _ensure_gil()
    result = 0 if _pending_error() else _call(function)
    _drop(result)
    _restore_gil(before)
    return int(result == 0)
