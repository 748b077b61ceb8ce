"""Compiled code notes when each of its cases first comes up, so that the audit can go there.

A case is one outcome at one place: a condition that holds or fails, a product that overflows, or
the class of a power, a shift or a sum of truth values. Those are where Numba's arithmetic and
Python's part ways, and a sample of steps would miss the rare ones.
"""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler, compiler_machinery, lowering, typed_passes
from numba.core.ir import Assign, Return, Yield

from ppo_mpi.kernels.compiler import inlined

_NEVER, _BITS = np.iinfo(np.int64).max, 64
# The present moment, and then the earliest at which each case has come up.
MARKS = np.full(2**16, _NEVER)
# A bit for each case of the functions that has not come up.
_UNSEEN = np.full(len(MARKS) // _BITS, -1)
# The cases of `mark_step` come first.
_ENDINGS, _REWARDS, _SIZES, _LOOP_WORDS = 1, 4, 32, 2
# The global by which a function knows its first word of cases.
FIRST_WORD = "__first_word__"

_WORD, _ARRAY = ir.IntType(_BITS), ir.ArrayType(ir.IntType(_BITS), 0)
binding.add_symbol("ppo_mpi_marks", MARKS.ctypes.data)
binding.add_symbol("ppo_mpi_unseen", _UNSEEN.ctypes.data)
# Marking every whole number would make a tight loop several times slower.
_POWERS = operator.pow, operator.ipow, operator.lshift, operator.ilshift, pow
_PRODUCTS = operator.mul, operator.imul


@inlined
def mark_step(marks: Any, ending: int, reward: float) -> None:
    """How it ends, and its reward's sign and power of 2."""
    size = min(max(math.frexp(reward)[1] + _SIZES // 4, 0), _SIZES - 1)
    for case in _ENDINGS + ending, _REWARDS + 2 * size + (reward > 0):
        marks[case] = min(marks[case], marks[0])


def clear(words: int) -> None:
    MARKS[: (_LOOP_WORDS + words) * _BITS], _UNSEEN[:] = _NEVER, -1


def earliest(words: int) -> dict[int, int]:
    """The moment of each case that has come up since `clear`."""
    cases = (MARKS[: (_LOOP_WORDS + words) * _BITS] != _NEVER).nonzero()[0][1:]
    return dict(zip(cases.tolist(), MARKS[cases].tolist(), strict=True))


class _MarkingLower(lowering.Lower):
    """A function gathers its cases as bits in registers, and writes the new ones as it ends."""

    def lower_function_body(self) -> Any:
        blocks = self.blocks.values()
        marked = [a for b in blocks for a in b.find_insts(Assign) if self._is_marked(a)]
        self._first_bit = {id(assignment): 4 * n for n, assignment in enumerate(marked)}
        bits = range(0, 4 * len(marked), _BITS)
        self._words = [cgutils.alloca_once(self.builder, _WORD) for _ in bits]
        return super().lower_function_body()

    def lower_inst(self, statement: Any) -> None:
        if isinstance(statement, Return) or isinstance(getattr(statement, "value", None), Yield):
            self._write_new_cases()
        super().lower_inst(statement)

    def lower_assign(self, kind: Any, assignment: Any) -> Any:
        value, builder = super().lower_assign(kind, assignment), self.builder
        if id(assignment) in self._first_bit:
            word, shift = divmod(self._first_bit[id(assignment)], _BITS)
            number, bit = self._outcome(assignment, value), _WORD(1 << shift)
            for least in range(3):  # its class: negative, 0, 1 or more
                reaches = builder.icmp_signed(">=", number, _WORD(least))
                bit = builder.select(reaches, _WORD(2 << shift + least), bit)
            builder.store(builder.or_(builder.load(self._words[word]), bit), self._words[word])
        return value

    def _is_marked(self, assignment: Any) -> bool:
        source, kind = assignment.value, self.typeof(assignment.target.name)
        is_computed = getattr(source, "op", None) in ("binop", "inplace_binop", "unary", "call")
        if not (is_computed and isinstance(kind, (types.Boolean, types.Integer))):
            return False
        has_truth = any(self.typeof(own.name) == types.boolean for own in source.list_vars())
        if source.op == "call":  # every branch calls `bool`, most often on a case
            function = getattr(self.typeof(source.func.name), "typing_key", None)
            return function in _POWERS or (kind == types.boolean and not has_truth)
        return source.fn in (*_POWERS, *_PRODUCTS) or kind == types.boolean or has_truth

    def _outcome(self, assignment: Any, value: Any) -> Any:
        """The value; or of a product, whether it overflows."""
        source, builder = assignment.value, self.builder

        def as_word(value: Any, variable: Any) -> Any:
            return self.context.cast(builder, value, self.typeof(variable.name), types.int64)

        if source.op == "call" or source.fn not in _PRODUCTS:
            return as_word(value, assignment.target)
        factors = (as_word(self.loadvar(own.name), own) for own in (source.lhs, source.rhs))
        return builder.zext(builder.extract_value(builder.smul_with_overflow(*factors), 1), _WORD)

    def _write_new_cases(self) -> None:
        builder, first = self.builder, self.func_ir.func_id.func.__globals__[FIRST_WORD]
        for number, gathered in enumerate(self._words, first):
            word = _LOOP_WORDS + number % (len(_UNSEEN) - _LOOP_WORDS)
            unseen = self._item("ppo_mpi_unseen", _WORD(word))
            new = builder.and_(builder.load(gathered), builder.load(unseen))
            with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, new)):
                builder.store(builder.xor(builder.load(unseen), new), unseen)
                now = builder.load(self._item("ppo_mpi_marks", _WORD(0)))
                with cgutils.for_range(builder, _WORD(_BITS)) as loop:
                    case = builder.add(_WORD(word * _BITS), loop.index)
                    is_new = builder.trunc(builder.lshr(new, loop.index), cgutils.bool_t)
                    with builder.if_then(is_new):
                        builder.store(now, self._item("ppo_mpi_marks", case))

    def _item(self, symbol: str, index: Any) -> Any:
        module = self.builder.module
        array = module.globals.get(symbol) or ir.GlobalVariable(module, _ARRAY, symbol)
        return self.builder.gep(array, [_WORD(0), index])


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Marking(typed_passes.NativeLowering):
    _name = "ppo_mpi_marking"
    lowering_class = _MarkingLower


class MarkingCompiler(compiler.Compiler):
    """For `njit`'s `pipeline_class`."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        usual = typed_passes.NativeLowering
        pipeline.passes = [(_Marking if p is usual else p, about) for p, about in pipeline.passes]
        return [pipeline]
