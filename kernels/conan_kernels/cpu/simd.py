"""A vector of LANES float32 values, for kernels. It is a generic LLVM vector, so one source serves every processor.

Kernels see memory through a `Pointer`, whose offsets count float32 values. An *address* is one held as an integer.
"""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import float32, int64, types, void
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from conan_kernels.cpu.compiler import LANES, kernel, primitive

Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Value: TypeAlias = Any
"""A value in LLVM IR. Functions that are named `emit_...` write IR with a `Builder`, and run while compiling."""
Builder: TypeAlias = Any

FLOAT, INT8, INT32, INT64 = ir.FloatType(), ir.IntType(8), ir.IntType(32), ir.IntType(64)
VECTOR, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
_READ_INTO_LEVEL_2 = INT32(0), INT32(2), INT32(1)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


register_model(VectorType)(_VectorModel)
vector, floats = VectorType(), types.CPointer(float32)


def _define_operator(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: vector if a == b == vector else None)
    lower_builtin(operation, VectorType, VectorType)(lambda _, builder, __, pair: getattr(builder, instruction)(*pair))


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), f"f{_name}")
    _define_operator(getattr(operator, f"i{_name}"), f"f{_name}")


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def emit_at(builder: Builder, pointer: Value, offset: Value | int) -> Value:
    return builder.gep(pointer, [INT64(offset) if isinstance(offset, int) else offset])


def emit_load(builder: Builder, pointer: Value, offset: Value | int, kind: Any = VECTOR) -> Value:
    return builder.load(builder.bitcast(emit_at(builder, pointer, offset), kind.as_pointer()), align=4)


def emit_store(builder: Builder, pointer: Value, offset: Value | int, value: Value) -> None:
    builder.store(value, builder.bitcast(emit_at(builder, pointer, offset), value.type.as_pointer()), align=4)


def emit_prefetch(builder: Builder, pointer: Value, offset: Value | int) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), emit_at(builder, pointer, offset), *_READ_INTO_LEVEL_2)


def emit_splat(builder: Builder, value: Value) -> Value:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, INT32(0)), empty, WORDS(None))


def emit_fma(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, a, b, c)


def emit_where_less(builder: Builder, a: Value, b: Value, then: Value, otherwise: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _fold_lanes(builder: Builder, value: Value, combine: Any) -> Value:
    width = LANES
    while width := width // 2:
        value = combine(value, builder.shuffle_vector(value, value, WORDS([lane ^ width for lane in range(LANES)])))
    return builder.extract_element(value, INT32(0))


def _larger_magnitude(builder: Builder, peak: Value, value: Value) -> Value:
    # As integers, magnitudes keep their order and NaN is above infinity, so no comparison can lose it.
    a, b = builder.bitcast(peak, WORDS), builder.and_(builder.bitcast(value, WORDS), WORDS([0x7FFFFFFF] * LANES))
    return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), VECTOR)


at = primitive(floats(floats, int64))(lambda builder, pointer, offset: emit_at(builder, pointer, offset))
load = primitive(vector(floats, int64))(lambda builder, pointer, offset: emit_load(builder, pointer, offset))
store = primitive(void(floats, int64, vector))(emit_store)
prefetch = primitive(void(floats, int64))(emit_prefetch)
splat = primitive(vector(float32))(emit_splat)
fma = primitive(vector(vector, vector, vector))(emit_fma)
where_less = primitive(vector(vector, vector, vector, vector))(emit_where_less)
larger_magnitude = primitive(vector(vector, vector))(_larger_magnitude)


@primitive(floats(int64))
def floats_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, FLOAT.as_pointer())


@primitive(types.CPointer(int64)(int64))
def longs_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, INT64.as_pointer())


@primitive(types.CPointer(types.int32)(int64))
def ints_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, INT32.as_pointer())


@primitive(vector(floats, int64))
def _load_halves(builder: Builder, pointer: Value, offset: Value) -> Value:
    """LANES float16 values. It works on their bits, as LLVM's own conversion needs a library on some processors."""
    bits = builder.sext(emit_load(builder, pointer, offset, ir.VectorType(ir.IntType(16), LANES)), WORDS)
    magnitude, sign = builder.and_(bits, WORDS(0x7FFF)), builder.and_(bits, WORDS(-1 << 31))
    is_finite = builder.icmp_signed("<", magnitude, WORDS(31 << 10))
    is_normal = builder.icmp_signed(">=", magnitude, WORDS(1 << 10))
    bias = builder.select(is_finite, WORDS(127 - 15 << 23), WORDS(255 - 31 << 23))
    normal = builder.add(builder.shl(magnitude, WORDS(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, VECTOR), VECTOR(2.0**-24)), WORDS)
    return builder.bitcast(builder.or_(builder.select(is_normal, normal, subnormal), sign), VECTOR)


@kernel
def widen(halves: Pointer, stride: int, count: int, out: Pointer) -> Pointer:
    """`count` vectors of float16 values, which are `stride` apart -> `out` [count, LANES], which is returned."""
    for i in range(count):
        store(out, i * LANES, _load_halves(halves, i * stride))
    return out


@primitive(float32(vector))
def lane_sum(builder: Builder, value: Value) -> Value:
    return _fold_lanes(builder, value, builder.fadd)


@primitive(float32(vector))
def lane_max(builder: Builder, value: Value) -> Value:
    return _fold_lanes(builder, value, lambda a, b: emit_where_less(builder, a, b, b, a))


@primitive(float32(vector))
def lane_peak(builder: Builder, value: Value) -> Value:
    """The largest magnitude, or NaN if there is one."""
    return _fold_lanes(builder, value, lambda a, b: _larger_magnitude(builder, a, b))


@kernel
def add_exactly(total: Vector, lost: Vector, value: Vector) -> tuple[Vector, Vector]:
    """One step of Kahan's sum, whose error doesn't grow with the number of terms. Start `total` and `lost` at zero."""
    value += lost
    after = total + value
    return after, value - (after - total)
