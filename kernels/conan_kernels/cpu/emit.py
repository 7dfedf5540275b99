"""Helpers that write LLVM IR with llvmlite, for use inside an `@intrinsic`.

They run at compile time: each appends instructions to `builder`, and takes and returns IR values, not numbers. A Python
loop over them is therefore unrolled, and a Python list of vectors ends up in registers.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from conan_kernels.cpu.compiler import LANES

Builder: TypeAlias = Any
Value: TypeAlias = Any

FLOAT, INT8, INT32, INT64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
VECTOR, INT_VECTOR = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
_READ_INTO_L2_CACHE = INT32(0), INT32(2), INT32(1)


def call(builder: Builder, name: str, return_type: Any, *values: Value) -> Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    function_type = ir.FunctionType(return_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def at(builder: Builder, pointer: Value, offset: Value | int) -> Value:
    return builder.gep(pointer, [INT64(offset) if isinstance(offset, int) else offset])


def load(builder: Builder, pointer: Value, offset: Value | int, ir_type: Any = VECTOR) -> Value:
    """Loads from any address, as a caller's rows may not even be aligned to their item size."""
    return builder.load(builder.bitcast(at(builder, pointer, offset), ir_type.as_pointer()), align=1)


def store(builder: Builder, pointer: Value, offset: Value | int, value: Value) -> None:
    builder.store(value, builder.bitcast(at(builder, pointer, offset), value.type.as_pointer()), align=4)


def prefetch(builder: Builder, pointer: Value, offset: Value | int) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), at(builder, pointer, offset), *_READ_INTO_L2_CACHE)


def splat(builder: Builder, value: Value) -> Value:
    """Broadcasts a scalar to every lane."""
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, INT32(0)), empty, INT_VECTOR(None))


def fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def where_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)
