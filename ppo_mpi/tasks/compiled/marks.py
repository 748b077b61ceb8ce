"""Compiled code notes when each of its cases first comes up, so that the audit can go there.

A case is one outcome at one place: a condition that holds or fails, a product that overflows, or
the class of a power, a shift or a sum of truth values. Those are where Numba's arithmetic and
Python's part ways, and a sample of steps would miss the rare ones.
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
# Marking every whole number would make a tight loop several times slower.
_POWERS = operator.pow, operator.ipow, operator.lshift, operator.ilshift, pow
_PRODUCTS = operator.mul, operator.imul


class _MarkingLower(lowering.Lower):
    _marked = 0

    def lower_assign(self, kind: Any, assignment: Any) -> Any:
        value, source = super().lower_assign(kind, assignment), assignment.value
        is_computed = getattr(source, "op", None) in ("binop", "inplace_binop", "unary", "call")
        if not (is_computed and isinstance(kind, (types.Boolean, types.Integer))):
            return value
        names = [variable.name for variable in source.list_vars()]
        has_truth = types.boolean in map(self.typeof, names)
        if source.op == "call":  # every branch calls `bool`, most often on a case
            function = getattr(self.typeof(source.func.name), "typing_key", None)
            is_case = function in _POWERS or (kind == types.boolean and not has_truth)
        else:
            function = source.fn
            is_case = function in _POWERS or kind == types.boolean or has_truth
        if is_case:
            self._mark(self._as_word(value, kind))
        elif function in _PRODUCTS:
            factors = (self._as_word(self.loadvar(name), self.typeof(name)) for name in names[-2:])
            overflows = self.builder.extract_value(self.builder.smul_with_overflow(*factors), 1)
            with cgutils.if_unlikely(self.builder, overflows):
                self._mark(_WORD(0))
        return value

    def _as_word(self, value: Any, kind: Any) -> Any:
        return self.context.cast(self.builder, value, kind, types.int64)

    def _mark(self, number: Any) -> None:
        """Its class: negative, 0, 1 or more."""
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
