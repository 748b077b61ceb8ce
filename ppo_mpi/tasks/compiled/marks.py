"""Compiled code notes when each of its cases first comes up, so that the audit can go there.

A case is one outcome at one place: a condition that holds or fails, or a whole number that is
negative, 0, 1 or more. Those are where Numba's arithmetic and Python's part ways, and a sample of
steps would miss the rare ones.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, compiler, compiler_machinery, lowering, typed_passes

NEVER = np.iinfo(np.int64).max
# The present moment, and then the earliest at which each case has come up.
MARKS = np.full(2**16, NEVER)
# The rollout loop's own cases come first: how a step ends, and its reward's sign and power of 2.
ENDINGS, REWARDS, SIZES = 1, 4, 32
OF_FUNCTIONS = REWARDS + 2 * SIZES
# The global by which a function knows the place of its first case.
FIRST_MARK = "__first_mark__"

_SYMBOL, _WORD = "ppo_mpi_marks", ir.IntType(64)
binding.add_symbol(_SYMBOL, MARKS.ctypes.data)
# On whole numbers these are mostly counts and indices, which would slow every loop.
_SUMS = operator.add, operator.sub, operator.iadd, operator.isub


class _MarkingLower(lowering.Lower):
    _marked = 0

    def lower_assign(self, kind: Any, assignment: Any) -> Any:
        value, source = super().lower_assign(kind, assignment), assignment.value
        operation = getattr(source, "op", None)
        if operation in ("binop", "inplace_binop") and source.fn in _SUMS:
            is_case = types.boolean in (self.typeof(name.name) for name in source.list_vars())
        else:
            is_case = operation in ("binop", "inplace_binop", "unary", "call")
        if is_case and isinstance(kind, (types.Boolean, types.Integer)):
            self._mark(self.context.cast(self.builder, value, kind, types.int64))
        return value

    def _mark(self, number: Any) -> None:
        builder, first = self.builder, self.func_ir.func_id.func.__globals__[FIRST_MARK]
        if (marks := builder.module.globals.get(_SYMBOL)) is None:
            marks = ir.GlobalVariable(builder.module, ir.ArrayType(_WORD, len(MARKS)), _SYMBOL)
        place = _WORD(OF_FUNCTIONS + (first + self._marked) % (len(MARKS) - OF_FUNCTIONS - 3))
        self._marked += 4
        for least in range(3):
            reaches = builder.icmp_signed(">=", number, _WORD(least))
            place = builder.add(place, builder.zext(reaches, _WORD))
        now = builder.load(builder.gep(marks, [_WORD(0), _WORD(0)]))
        earliest = builder.gep(marks, [_WORD(0), place])
        with cgutils.if_unlikely(builder, builder.icmp_signed("<", now, builder.load(earliest))):
            builder.store(now, earliest)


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
