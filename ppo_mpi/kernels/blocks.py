"""Run a Tape's kernels in turn, on blocks of rows that stay in the cache.

An item is a row of the caller's arrays: one step, or one sequence. Each share is cut into pieces at
multiples of the block's capacity, and a block takes as many whole pieces as fit. Kernels that add
over rows run once for each piece, so a share's sums do not depend on the other shares.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ppo_mpi.kernels.compiler import Kernel
from ppo_mpi.kernels.lanes import I64, primitive
from ppo_mpi.kernels.matrix import MATRIX
from ppo_mpi.kernels.pointers import WORD, release_gil, take_gil, words, zero_bytes

# A linked tape is int64 words. Its header has counts, then the addresses of its tables.
CAPACITY, ARRAYS, CALLS, FILLED, PIECES, ARRAY_TABLE, CALL_TABLE, PIECE_TABLE, VIEW = range(9)
# For each of the caller's arrays: the bytes of an item, or else of the sum that it receives.
# Then come the address and the bytes of the array at hand.
ITEM_BYTES, SUM_BYTES, ADDRESS, BYTES, ARRAY_WORDS = range(5)
# For each piece: where it starts in the block, its items, and its address in each array.
START, ITEMS, ADDRESSES = range(3)
# For each call: its kernel, its rows to an item, and how many operands move from piece to piece.
FUNCTION, REPEAT, MOVING, OPERANDS = range(4)
MAX_OPERANDS = 10
# After the operands comes the origin of each: an offset into an array, or a place in the block.
ORIGINS = OPERANDS + 4 * MAX_OPERANDS
ARRAY, OFFSET, ITEM_STRIDE, ORIGIN_WORDS = range(4)
CALL_WORDS = ORIGINS + ORIGIN_WORDS * MAX_OPERANDS
# Python's Py_buffer begins with these, and PyBUF_ND asks for a contiguous one.
_DATA, _LENGTH, VIEW_WORDS, _CONTIGUOUS = 0, 2, 16, 8

_list_item: Any = types.ExternalFunction("PyList_GetItem", WORD(WORD, WORD))
_get_buffer: Any = types.ExternalFunction("PyObject_GetBuffer", types.intc(WORD, WORD, types.intc))
_release_buffer: Any = types.ExternalFunction("PyBuffer_Release", types.void(WORD))


@primitive
def _invoke(typing: Any, call: Any, rows: Any) -> Any:
    """A C function ignores the arguments that it does not take, so one form of call serves all."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        call, rows = arguments
        kind = ir.FunctionType(ir.VoidType(), [I64, *[MATRIX] * MAX_OPERANDS])
        function = builder.inttoptr(builder.load(call), kind.as_pointer())
        first = builder.bitcast(builder.gep(call, [I64(OPERANDS)]), MATRIX.as_pointer())
        operands = [builder.load(builder.gep(first, [I64(i)])) for i in range(MAX_OPERANDS)]
        builder.call(function, [rows, *operands])
        return context.get_dummy_value()

    return types.void(call, WORD), emit


@Kernel
def run_block(address: int) -> None:
    tape = words(address, 0)
    for index in range(tape[CALLS] if tape[FILLED] else 0):
        call = words(tape[CALL_TABLE], index * CALL_WORDS)
        if call[MOVING] == 0:
            _invoke(call, tape[FILLED] * call[REPEAT])
            continue
        for number in range(tape[PIECES]):
            piece = words(tape[PIECE_TABLE], number * (ADDRESSES + tape[ARRAYS]))
            for operand in range(call[MOVING]):
                origin = ORIGINS + ORIGIN_WORDS * operand
                array, stride = call[origin + ARRAY], call[origin + ITEM_STRIDE]
                base = piece[START] * stride if array < 0 else piece[ADDRESSES + array]
                call[OPERANDS + 4 * operand] = base + call[origin + OFFSET]
            _invoke(call, piece[ITEMS] * call[REPEAT])
    tape[FILLED] = tape[PIECES] = 0


@Kernel
def add_share(address: int, items: int) -> None:
    """Of the arrays whose addresses are in the table. Its last piece is left waiting."""
    tape = words(address, 0)
    for index in range(tape[ARRAYS]):
        array = words(tape[ARRAY_TABLE], index * ARRAY_WORDS)
        zero_bytes(array[ADDRESS], array[SUM_BYTES])
    done = 0
    while done < items:
        count = min(items - done, tape[CAPACITY])
        if tape[FILLED] + count > tape[CAPACITY]:
            run_block(address)
        piece = words(tape[PIECE_TABLE], tape[PIECES] * (ADDRESSES + tape[ARRAYS]))
        piece[START], piece[ITEMS] = tape[FILLED], count
        for index in range(tape[ARRAYS]):
            array = words(tape[ARRAY_TABLE], index * ARRAY_WORDS)
            piece[ADDRESSES + index] = array[ADDRESS] + done * array[ITEM_BYTES]
        tape[FILLED] += count
        tape[PIECES] += 1
        done += count


@Kernel
def find_buffer(address: int, arrays: int, position: int, out: int) -> int:
    """Write the address and the bytes of an array in a Python list. 0 if it is not contiguous."""
    view = words(address, 0)[VIEW]
    if _get_buffer(_list_item(arrays, position), view, _CONTIGUOUS):
        return 0
    words(out, 0)[0], words(out, 0)[1] = words(view, 0)[_DATA], words(view, 0)[_LENGTH]
    _release_buffer(view)
    return 1


@Kernel
def run(address: int, arrays: int, count: int) -> int:
    """`arrays` is a Python list with each share's arrays in turn; the first gives its items.

    Returns −1, or the index of an array that has the wrong size or is not contiguous.
    """
    tape, items = words(address, 0), 0
    tape[FILLED] = tape[PIECES] = 0
    for position in range(count):
        index = position % tape[ARRAYS]
        entry = tape[ARRAY_TABLE] + 8 * index * ARRAY_WORDS
        if not find_buffer(address, arrays, position, entry + 8 * ADDRESS):
            return position
        array = words(entry, 0)
        size = array[BYTES]
        if index == 0:
            items = size // array[ITEM_BYTES]
        if size < array[SUM_BYTES] if array[SUM_BYTES] else size != items * array[ITEM_BYTES]:
            return position
        if index == tape[ARRAYS] - 1:
            thread = release_gil()
            add_share(address, items)
            if position == count - 1:
                run_block(address)
            take_gil(thread)
    return -1


@Kernel
def act(
    model: int,
    obs: int,
    mask: int,
    noise: int,
    memory: int,
    key: int,
    rows: int,
    action: int,
    logp: int,
    value: int,
) -> None:
    """An acting tape, for compiled callers, who give the arrays by address."""
    table = words(words(model, 0)[ARRAY_TABLE], ADDRESS)
    for index, address in enumerate((obs, mask, noise, memory, action, logp, value)):
        table[index * ARRAY_WORDS] = address
    add_share(model, rows)
    run_block(model)
