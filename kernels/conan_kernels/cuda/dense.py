"""What surrounds cuBLAS in a dense layer, and the whole layer for a few templates.

Every product runs on half-precision tensor cores, with float32 sums. Each template's inputs, and each output's
weights, are first scaled by a power of two to just under 2048, so nothing overflows and no template affects another.

With PARTS = 1 the scaled values are rounded to float16. With PARTS = 3 they keep float32 accuracy: a value is an
integer plus a float16 remainder, and x w = x_rest w + x_whole w_rest + x_whole w_whole is one product over three
times the width. Tensor cores truncate as they add, so the large terms are integers, which add exactly, and come last.
"""

import triton
import triton.language as tl

from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.table import ROLE, number

SCALED_BITS = tl.constexpr(11)


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    """The power of two that `largest` is 1024 to 2048 times."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 2 * SCALED_BITS)
    return ((exponent - (SCALED_BITS - 1)) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _activate(
    product: tl.tensor,
    output: tl.tensor,
    role: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slope: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> tl.tensor:
    inside = output < OUTPUTS
    y = product * tl.load(scales_ptr + output, inside, 0.0) + tl.load(bias_ptr + role * OUTPUTS + output, inside, 0.0)
    return tl.where(y > 0, y, y * slope)


@triton.jit
def stage_kernel(
    table_ptr: tl.tensor,
    in_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slope: tl.tensor,
    AFTER_PRODUCT: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B,). AFTER_PRODUCT, it undoes the scales, adds the bias and activates.

    It then writes the next product's float16 operand [B, PARTS WIDTH] and its scale, or with PARTS = 0 float32.
    """
    follow(CHAINED)
    line = tl.program_id(0).to(tl.int64)
    blocks: tl.tuple = ()
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(in_ptr + line * WIDTH + column, column < WIDTH, 0.0)
        if AFTER_PRODUCT:
            role = number(table_ptr, line, ROLE)
            x = _activate(x * tl.load(row_scales_ptr + line), column, role, scales_ptr, bias_ptr, slope, WIDTH)
        blocks += (x,)
        largest = tl.maximum(largest, tl.abs(x))
    if PARTS > 0:
        scale = _scale_for(tl.max(largest))
        tl.debug_barrier()  # every thread has read the old scale
        tl.store(row_scales_ptr + line, scale)
        inverse = tl.div_rn(1.0, scale)
    for i in tl.static_range(len(blocks)):
        column = i * BLOCK + tl.arange(0, BLOCK)
        if PARTS == 0:
            tl.store(out_ptr + line * WIDTH + column, blocks[i], column < WIDTH)
        elif PARTS == 1:
            tl.store(out_ptr + line * WIDTH + column, blocks[i] * inverse, column < WIDTH)
        else:
            whole = tl.floor(blocks[i] * inverse + 0.5)
            tl.store(out_ptr + line * 3 * WIDTH + column, blocks[i] * inverse - whole, column < WIDTH)
            tl.store(out_ptr + (line * 3 + 1) * WIDTH + column, whole, column < WIDTH)
            tl.store(out_ptr + (line * 3 + 2) * WIDTH + column, whole, column < WIDTH)


@triton.jit
def layer_kernel(
    table_ptr: tl.tensor,
    in_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slope: tl.tensor,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B, OUTPUTS / BLOCK_OUTPUTS). A layer in one launch, float32 in and out, for when launches cost the most."""
    follow(CHAINED)
    line = tl.program_id(0)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    weight_ptr += tl.minimum(output, OUTPUTS - 1).to(tl.int64) * (PARTS * INPUTS)
    role = number(table_ptr, line, ROLE)
    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK), tl.float32)
    for start in tl.static_range(0, INPUTS, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(in_ptr + line * INPUTS + column, column < INPUTS, 0.0)
        if PARTS == 1:
            # Round to float16's 11 bits, as a larger batch would, so that a result doesn't depend on the batch's size.
            bits = x.to(tl.int32, bitcast=True)
            x = tl.where(x == x, ((bits + 0xFFF + (bits >> 13 & 1)) >> 13 << 13).to(tl.float32, bitcast=True), x)
            weight = tl.load(weight_ptr + column, column < INPUTS, 0.0).to(tl.float32)
        else:
            weight = tl.load(weight_ptr + INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
            weight += tl.load(weight_ptr + 2 * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
        sums += x * weight
    y = _activate(tl.sum(sums, 1, keep_dims=True), output, role, scales_ptr, bias_ptr, slope, OUTPUTS)
    tl.store(out_ptr + line * OUTPUTS + output, y, output < OUTPUTS)
