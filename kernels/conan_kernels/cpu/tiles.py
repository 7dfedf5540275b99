"""The innermost loops of the dense layers: up to TILE_ROWS templates times one panel of outputs, in registers.

A template's sums run in the same order in a tile of any height, so its result never depends on its batch-mates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, void
from numba.core import cgutils

from conan_kernels.cpu.compiler import FEATURES, HAS_ARM_DOT, LANES, REGISTERS, primitive
from conan_kernels.cpu.simd import (
    FLOAT,
    INT8,
    INT32,
    INT64,
    VECTOR,
    WORDS,
    Builder,
    Value,
    call,
    emit_at,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    floats,
    vector,
)

TILE_ROWS = 6
PANEL = LANES * REGISTERS // 8
"""The outputs in a panel. Its sums for TILE_ROWS templates take three quarters of the registers."""

_HAS_VNNI = "avx512vnni" in FEATURES or (LANES == 8 and "avxvnni" in FEATURES)
LOWEST_CODE = 0 if _HAS_VNNI else -128
"""Activations take the 256 codes from here up: x86's dot product wants them unsigned."""

_COLUMNS = range(0, PANEL, LANES)
_BYTES = ir.VectorType(INT8, 4 * LANES)


def _emit_dot4(builder: Builder, codes: Value, weights: Value, sums: Value) -> Value:
    """Adds to each lane the dot product of its four bytes in `codes` and in `weights`."""
    if _HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, codes, weights)
    if HAS_ARM_DOT:
        pair = [builder.bitcast(value, _BYTES) for value in (codes, weights)]
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, sums, *pair)
    shorts, wide = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(INT32, 2 * LANES)
    for shift in (0, 8):  # the high and then the low byte of each 16 bits
        pair = [builder.shl(builder.bitcast(value, shorts), shorts(shift)) for value in (codes, weights)]
        pair = [builder.ashr(value, shorts(8)) for value in pair]
        products = builder.mul(*(builder.sext(value, wide) for value in pair))
        for first in (0, 1):
            lanes = WORDS(list(range(first, 2 * LANES, 2)))
            sums = builder.add(sums, builder.shuffle_vector(products, products, lanes))
    return sums


def _tile(kind: Any, multiply_add: Callable[..., Value], add_sums: Callable[..., Value]) -> Callable[..., Any]:
    @primitive(void(int64, int64, floats, floats, int64, floats, floats))
    def tile(
        builder: Builder,
        height: Value,
        stride: Value,
        inputs: Value,
        weights: Value,
        depth: Value,
        ahead: Value,
        out: Value,
    ) -> None:
        """`out` [height, PANEL] += `inputs` [height, depth] @ `weights` [depth, PANEL], with rows `stride` apart.

        Meanwhile `depth` vectors at `ahead` are fetched into the cache.
        """
        for rows in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", height, INT64(rows))):
                offsets = [builder.mul(stride, INT64(row)) for row in range(rows)]
                sources = [emit_at(builder, inputs, offset) for offset in offsets]
                sums = _emit_products(builder, kind, multiply_add, sources, weights, depth, ahead)
                after_weights = emit_at(builder, weights, builder.mul(depth, INT64(PANEL)))
                for offset, source, row_sums in zip(offsets, sources, sums, strict=True):
                    row, after_inputs = emit_at(builder, out, offset), emit_at(builder, source, depth)
                    for column, value in zip(_COLUMNS, row_sums, strict=True):
                        trailers = after_inputs, emit_at(builder, after_weights, column)
                        total = add_sums(builder, emit_load(builder, row, column), value, *trailers)
                        emit_store(builder, row, column, total)

    return tile


def _emit_products(
    builder: Builder,
    kind: Any,
    multiply_add: Callable[..., Value],
    sources: list[Value],
    weights: Value,
    depth: Value,
    ahead: Value,
) -> list[list[Value]]:
    """The loop over `depth`. Gives the sums of each source, a vector for each of _COLUMNS."""
    slots = [[cgutils.alloca_once_value(builder, kind(None)) for _ in _COLUMNS] for _ in sources]
    with cgutils.for_range(builder, depth) as loop:
        emit_prefetch(builder, ahead, builder.mul(loop.index, INT64(LANES)))
        step = emit_at(builder, weights, builder.mul(loop.index, INT64(PANEL)))
        factors = [emit_load(builder, step, column, kind) for column in _COLUMNS]
        for source, row_slots in zip(sources, slots, strict=True):
            value = emit_splat(builder, emit_load(builder, source, loop.index, kind.element))
            for factor, slot in zip(factors, row_slots, strict=True):
                builder.store(multiply_add(builder, value, factor, builder.load(slot)), slot)
    return [[builder.load(slot) for slot in row_slots] for row_slots in slots]


def _emit_add_scaled(builder: Builder, total: Value, sums: Value, of_inputs: Value, of_weights: Value) -> Value:
    """Adds sums of products of codes to `total`, by the trailers that follow each block of codes.

    A template's trailer has its step, minus the step times its mean code, and its true mean. The weights' has a PANEL
    each of steps, sums of codes, and true sums. So the inputs' mean meets the true weights, and only what varies about
    it meets the rounded ones.
    """
    step, shift, mean = (emit_splat(builder, emit_load(builder, of_inputs, i, FLOAT)) for i in range(3))
    steps, code_sums, true_sums = (emit_load(builder, of_weights, i * PANEL) for i in range(3))
    varying = emit_fma(builder, builder.sitofp(sums, VECTOR), step, builder.fmul(shift, code_sums))
    return emit_fma(builder, varying, steps, emit_fma(builder, mean, true_sums, total))


add_tile = _tile(VECTOR, emit_fma, lambda builder, total, sums, *_: builder.fadd(total, sums))
add_int8_tile = _tile(WORDS, _emit_dot4, _emit_add_scaled)
"""Each of its `depth` words holds four codes."""


@primitive(vector(floats, int64, vector))
def store_codes(builder: Builder, out: Value, word: Value, levels: Value) -> Value:
    """Rounds `levels` in 0..255 to codes, stores them from `word` on, and returns them as floats."""
    whole = builder.fptosi(builder.fadd(levels, VECTOR(0.5)), WORDS)
    codes = builder.add(whole, WORDS(LOWEST_CODE))
    emit_store(builder, out, word, builder.trunc(codes, ir.VectorType(INT8, LANES)))
    return builder.sitofp(codes, VECTOR)
