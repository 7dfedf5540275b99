"""SIMD intrinsics for Numba kernels: a `Vector` of LANES float32 values, with arithmetic, loads and reductions.

Numba has no vector type, so this module registers one. It lowers to a generic LLVM vector, which LLVM maps to AVX-512,
AVX2, SSE2 or NEON. Kernels reach memory through a raw `Pointer`, with no bounds checks: `at(pointer, n)` is n float32
values further on. An *address* is a pointer held as an integer, which `floats_at` and its like turn back into one.
"""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import float32, int32, int64, types, void
from numba.extending import lower_builtin, models, register_model, type_callable

from conan_kernels.cpu import emit
from conan_kernels.cpu.compiler import HAS_FLOAT16_CONVERSION, LANES, intrinsic, kernel
from conan_kernels.cpu.emit import FLOAT, INT32, INT64, INT_VECTOR, VECTOR, Builder, Value

Pointer: TypeAlias = Any
Vector: TypeAlias = Any


class _VectorType(types.Type):  # type: ignore[misc]
    pass


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, VECTOR))
vector, floats = _VectorType(f"float32x{LANES}"), types.CPointer(float32)


def _define_operator(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: vector if a == b == vector else None)
    lower_builtin(operation, vector, vector)(lambda _, builder, __, pair: getattr(builder, instruction)(*pair))


for _name in ("add", "sub", "mul"):
    _define_operator(getattr(operator, _name), f"f{_name}")
    _define_operator(getattr(operator, f"i{_name}"), f"f{_name}")


def address_cast(numba_type: Any, pointee: Any) -> Any:
    """Returns an intrinsic that casts an address to `numba_type`, which in LLVM is a pointer to `pointee`."""
    return intrinsic(numba_type(int64))(lambda builder, address: builder.inttoptr(address, pointee.as_pointer()))


def _emit_reduce(builder: Builder, value: Value, combine: Any) -> Value:
    """Combines all lanes into a scalar, with a butterfly of shuffles."""
    distance = LANES
    while distance := distance // 2:
        partners = INT_VECTOR([lane ^ distance for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, INT32(0))


def _emit_max_abs(builder: Builder, largest: Value, value: Value) -> Value:
    # As integers, magnitudes keep their order and NaN is above infinity, so no comparison can lose it.
    a = builder.bitcast(largest, INT_VECTOR)
    b = builder.and_(builder.bitcast(value, INT_VECTOR), INT_VECTOR(0x7FFFFFFF))
    return builder.bitcast(builder.select(builder.icmp_signed(">", a, b), a, b), VECTOR)


at = intrinsic(floats(floats, int64))(emit.at)
load = intrinsic(vector(floats, int64))(lambda builder, pointer, offset: emit.load(builder, pointer, offset))
store = intrinsic(void(floats, int64, vector))(emit.store)
prefetch = intrinsic(void(floats, int64))(emit.prefetch)
splat = intrinsic(vector(float32))(emit.splat)
fma = intrinsic(vector(vector, vector, vector))(emit.fma)
where_less = intrinsic(vector(vector, vector, vector, vector))(emit.where_less)
max_abs = intrinsic(vector(vector, vector))(_emit_max_abs)
floats_at = address_cast(floats, FLOAT)
int32s_at = address_cast(types.CPointer(int32), INT32)
int64s_at = address_cast(types.CPointer(int64), INT64)


@intrinsic(vector(floats, int64))
def _load_float16(builder: Builder, pointer: Value, offset: Value) -> Value:
    """Loads LANES float16 values. Without an instruction for that, LLVM would need a library, so it converts bits."""
    if HAS_FLOAT16_CONVERSION:
        return builder.fpext(emit.load(builder, pointer, offset, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
    bits = builder.sext(emit.load(builder, pointer, offset, ir.VectorType(ir.IntType(16), LANES)), INT_VECTOR)
    magnitude = builder.and_(bits, INT_VECTOR(0x7FFF))
    sign = builder.and_(bits, INT_VECTOR(-1 << 31))
    is_finite = builder.icmp_signed("<", magnitude, INT_VECTOR(31 << 10))
    is_normal = builder.icmp_signed(">=", magnitude, INT_VECTOR(1 << 10))
    exponent_bias = builder.select(is_finite, INT_VECTOR(127 - 15 << 23), INT_VECTOR(255 - 31 << 23))
    normal = builder.add(builder.shl(magnitude, INT_VECTOR(13)), exponent_bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(magnitude, VECTOR), VECTOR(2.0**-24)), INT_VECTOR)
    return builder.bitcast(builder.or_(builder.select(is_normal, normal, subnormal), sign), VECTOR)


@kernel
def widen(halves: Pointer, stride: int, count: int, out: Pointer) -> Pointer:
    """Converts `count` vectors of float16, `stride` apart, into float32 `out` [count, LANES], and returns `out`."""
    for i in range(count):
        store(out, i * LANES, _load_float16(halves, i * stride))
    return out


@intrinsic(float32(vector))
def reduce_sum(builder: Builder, value: Value) -> Value:
    return _emit_reduce(builder, value, builder.fadd)


@intrinsic(float32(vector))
def reduce_max(builder: Builder, value: Value) -> Value:
    return _emit_reduce(builder, value, lambda a, b: emit.where_less(builder, a, b, b, a))


@intrinsic(float32(vector))
def reduce_max_abs(builder: Builder, value: Value) -> Value:
    """Returns the largest magnitude in any lane, or NaN if a lane holds one."""
    return _emit_reduce(builder, value, lambda a, b: _emit_max_abs(builder, a, b))


@kernel
def kahan_add(total: Vector, error: Vector, value: Vector) -> tuple[Vector, Vector]:
    """Adds `value` to a compensated (Kahan) sum, and returns the new total and rounding error. Both start at zero."""
    value += error
    new_total = total + value
    return new_total, value - (new_total - total)
