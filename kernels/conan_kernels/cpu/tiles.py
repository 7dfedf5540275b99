"""The GEMM microkernels of the dense layers, in float32 and int8.

They use register tiling: the sums for up to TILE_ROWS templates and PANEL outputs stay in vector registers. For each
input, the loop loads one row of packed weights, broadcasts each template's value, and multiplies and adds. There is a
copy of the loop for each height of tile. All add in the same order, so a result never depends on its batch.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, void
from numba.core import cgutils

from conan_kernels.cpu import emit
from conan_kernels.cpu.compiler import FEATURES, HAS_ARM_DOT, LANES, REGISTERS, intrinsic
from conan_kernels.cpu.emit import FLOAT, INT8, INT32, INT64, INT_VECTOR, VECTOR, Builder, Value
from conan_kernels.cpu.simd import floats, vector

TILE_ROWS = 6
PANEL = LANES * REGISTERS // 8
"""The number of outputs in a panel. Their sums for TILE_ROWS templates take three quarters of the registers."""

_HAS_VNNI = "avx512vnni" in FEATURES or (LANES == 8 and "avxvnni" in FEATURES)
LOWEST_CODE = 0 if _HAS_VNNI else -128
"""Activations use the 256 codes from this one up. x86's dot product needs them unsigned."""

_COLUMNS = range(0, PANEL, LANES)
_BYTES = ir.VectorType(INT8, 4 * LANES)


def _emit_dot4(builder: Builder, codes: Value, weights: Value, sums: Value) -> Value:
    """Adds to each lane the dot product of its four bytes in `codes` and in `weights`."""
    if _HAS_VNNI:
        return emit.call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INT_VECTOR, sums, codes, weights)
    if HAS_ARM_DOT:
        pair = [builder.bitcast(value, _BYTES) for value in (codes, weights)]
        return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT_VECTOR, sums, *pair)
    shorts, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(INT32, 2 * LANES)
    for shift in (0, 8):  # the high and then the low byte of each 16 bits
        pair = [builder.shl(builder.bitcast(value, shorts), shorts(shift)) for value in (codes, weights)]
        pair = [builder.ashr(value, shorts(8)) for value in pair]
        products = builder.mul(*(builder.sext(value, wide) for value in pair))
        for first in (0, 1):
            lanes = INT_VECTOR(list(range(first, 2 * LANES, 2)))
            sums = builder.add(sums, builder.shuffle_vector(products, products, lanes))
    return sums


def _microkernel(
    sum_type: Any, multiply_add: Callable[..., Value], epilogue: Callable[..., Value]
) -> Callable[..., Any]:
    @intrinsic(void(int64, int64, floats, floats, int64, floats, floats))
    def tile(
        builder: Builder,
        height: Value,
        stride: Value,
        inputs: Value,
        weights: Value,
        depth: Value,
        prefetched: Value,
        out: Value,
    ) -> None:
        """Adds `inputs` [height, depth] @ `weights` [depth, PANEL] to `out` [height, PANEL].

        Rows of `inputs` and `out` are `stride` apart. Meanwhile it prefetches `depth` vectors from `prefetched`.
        """
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", height, INT64(rows))):
                offsets = [builder.mul(stride, INT64(row)) for row in range(rows)]
                sources = [emit.at(builder, inputs, offset) for offset in offsets]
                sums = _emit_products(builder, sum_type, multiply_add, sources, weights, depth, prefetched)
                after_weights = emit.at(builder, weights, builder.mul(depth, INT64(PANEL)))
                for offset, source, row_sums in zip(offsets, sources, sums, strict=True):
                    row = emit.at(builder, out, offset)
                    after_inputs = emit.at(builder, source, depth)
                    for column, value in zip(_COLUMNS, row_sums, strict=True):
                        trailers = after_inputs, emit.at(builder, after_weights, column)
                        total = epilogue(builder, emit.load(builder, row, column), value, *trailers)
                        emit.store(builder, row, column, total)

    return tile


def _emit_products(
    builder: Builder,
    sum_type: Any,
    multiply_add: Callable[..., Value],
    sources: list[Value],
    weights: Value,
    depth: Value,
    prefetched: Value,
) -> list[list[Value]]:
    """Emits the loop over `depth`, and returns each source's sums, one vector for each of _COLUMNS."""
    accumulators = [[cgutils.alloca_once_value(builder, sum_type(None)) for _ in _COLUMNS] for _ in sources]
    with cgutils.for_range(builder, depth) as loop:
        emit.prefetch(builder, prefetched, builder.mul(loop.index, INT64(LANES)))
        weight_row = emit.at(builder, weights, builder.mul(loop.index, INT64(PANEL)))
        factors = [emit.load(builder, weight_row, column, sum_type) for column in _COLUMNS]
        for source, row_accumulators in zip(sources, accumulators, strict=True):
            value = emit.splat(builder, emit.load(builder, source, loop.index, sum_type.element))
            for factor, accumulator in zip(factors, row_accumulators, strict=True):
                builder.store(multiply_add(builder, value, factor, builder.load(accumulator)), accumulator)
    return [[builder.load(accumulator) for accumulator in row_accumulators] for row_accumulators in accumulators]


def _emit_dequantise(builder: Builder, total: Value, sums: Value, input_trailer: Value, weight_trailer: Value) -> Value:
    """Dequantises a block's integer `sums`, and adds them to `total`.

    The input's trailer holds its scale, minus the scale times its mean code, and its true mean. The weights' trailer
    holds a PANEL each of scales, sums of codes and true sums. So the input's mean is multiplied by the true weights,
    and only its deviations from the mean by the rounded ones.
    """
    scale, shift, mean = (emit.splat(builder, emit.load(builder, input_trailer, i, FLOAT)) for i in range(3))
    weight_scales, code_sums, true_sums = (emit.load(builder, weight_trailer, i * PANEL) for i in range(3))
    centred = emit.fma(builder, builder.sitofp(sums, VECTOR), scale, builder.fmul(shift, code_sums))
    return emit.fma(builder, centred, weight_scales, emit.fma(builder, mean, true_sums, total))


gemm_tile = _microkernel(VECTOR, emit.fma, lambda builder, total, sums, *_: builder.fadd(total, sums))
int8_gemm_tile = _microkernel(INT_VECTOR, _emit_dot4, _emit_dequantise)
"""The int8 microkernel. Its `depth` counts words of four codes."""


@intrinsic(vector(floats, int64, vector))
def store_codes(builder: Builder, out: Value, word: Value, levels: Value) -> Value:
    """Rounds `levels` in 0..255 to codes, stores them from `word` on, and returns them as floats."""
    rounded = builder.fptosi(builder.fadd(levels, VECTOR(0.5)), INT_VECTOR)
    codes = builder.add(rounded, INT_VECTOR(LOWEST_CODE))
    emit.store(builder, out, word, builder.trunc(codes, ir.VectorType(INT8, LANES)))
    return builder.sitofp(codes, VECTOR)
