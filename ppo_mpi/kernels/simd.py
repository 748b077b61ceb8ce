"""Emit LLVM vector instructions, as wide as this CPU's."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ppo_mpi.kernels.cpu import LANES

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(F32, LANES)


class Emitter:
    """Vector instructions on float32 addresses. `columns` limits the lanes touched."""

    def __init__(self, builder: Any, columns: Any = None) -> None:
        self.builder, self.mask = builder, None
        if columns is not None:
            lanes = ir.Constant(ir.VectorType(I32, LANES), list(range(LANES)))
            self.mask = builder.icmp_signed("<", lanes, self.splat(builder.trunc(columns, I32)))

    def at(self, address: Any, index: Any, stride: Any = None) -> Any:
        builder, index = self.builder, I64(index) if isinstance(index, int) else index
        offset = index if stride is None else builder.mul(index, stride)
        return builder.add(address, builder.mul(offset, I64(4)))

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, I32(0))
        return self.shuffle(first, empty, [0] * LANES)

    def shuffle(self, left: Any, right: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(I32, len(order))(order))

    def read(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=4)

    def load(self, address: Any) -> Any:
        if self.mask is None:
            return self.read(address, VECTOR)
        pointer = self.builder.inttoptr(address, VECTOR.as_pointer())
        arguments = [pointer, I32(4), self.mask, VECTOR(None)]
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", VECTOR, arguments)

    def store(self, value: Any, address: Any) -> None:
        pointer = self.builder.inttoptr(address, VECTOR.as_pointer())
        if self.mask is None:
            self.builder.store(value, pointer, align=4)
        else:
            arguments = [value, pointer, I32(4), self.mask]
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), arguments)

    def call(self, name: str, result: Any, arguments: list[Any]) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, arguments)

    def multiply_add(self, left: Any, right: Any, addend: Any) -> Any:
        return self.call(f"llvm.fmuladd.v{LANES}f32", VECTOR, [left, right, addend])
