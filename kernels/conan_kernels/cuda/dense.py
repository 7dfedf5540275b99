"""Dense layers: cuBLAS GEMMs with a rescaling kernel between them, or a fused GEMV for one or two templates.

Every GEMM runs on float16 tensor cores, with float32 sums. Each template's inputs, and each output's weights, are first
scaled by a power of two to just under 2048, so nothing overflows and no template affects another.

With PARTS = 1 the scaled values are rounded to float16. With PARTS = 3 they keep float32 accuracy: a value is split
into an integer and a float16 remainder, and x w = x_rest w + x_whole w_rest + x_whole w_whole is one GEMM of three
times the width. Tensor cores truncate as they add, so the large terms are integers, which add exactly, and come last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from conan_kernels.cuda.gpu import Gpu, ceil_div, next_power_of_2
from conan_kernels.cuda.table import ROLE, load_int, wait_for_previous_kernel

SCALED_BITS = tl.constexpr(11)
GEMV_BATCH = 2
"""Up to this many templates, a layer is one `gemv_kernel`, which saves a launch. For more, cuBLAS is faster."""


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    """Returns the power of two that divides `largest` into the range from 1024 to 2048."""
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
def rescale_kernel(
    table_ptr: tl.tensor,
    in_ptr: tl.tensor,
    out_ptr: tl.tensor,
    row_scales_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    slope: tl.tensor,
    AFTER_MATMUL: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finishes the previous GEMM, if AFTER_MATMUL, with its scales, bias and activation. The grid is (B,).

    It then writes the next GEMM's float16 operand [B, PARTS * WIDTH] and its scale, or with PARTS = 0 plain float32.
    """
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(0).to(tl.int64)
    blocks: tl.tuple = ()
    largest = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(in_ptr + entry * WIDTH + column, column < WIDTH, 0.0)
        if AFTER_MATMUL:
            role = load_int(table_ptr, entry, ROLE)
            x = _activate(x * tl.load(row_scales_ptr + entry), column, role, scales_ptr, bias_ptr, slope, WIDTH)
        blocks += (x,)
        largest = tl.maximum(largest, tl.abs(x))
    if PARTS > 0:
        scale = _scale_for(tl.max(largest))
        tl.debug_barrier()  # every thread has read the old scale
        tl.store(row_scales_ptr + entry, scale)
        inverse = tl.div_rn(1.0, scale)
    for i in tl.static_range(len(blocks)):
        column = i * BLOCK + tl.arange(0, BLOCK)
        if PARTS == 0:
            tl.store(out_ptr + entry * WIDTH + column, blocks[i], column < WIDTH)
        elif PARTS == 1:
            tl.store(out_ptr + entry * WIDTH + column, blocks[i] * inverse, column < WIDTH)
        else:
            whole = tl.floor(blocks[i] * inverse + 0.5)
            tl.store(out_ptr + entry * 3 * WIDTH + column, blocks[i] * inverse - whole, column < WIDTH)
            tl.store(out_ptr + (entry * 3 + 1) * WIDTH + column, whole, column < WIDTH)
            tl.store(out_ptr + (entry * 3 + 2) * WIDTH + column, whole, column < WIDTH)


@triton.jit
def gemv_kernel(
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
    PDL: tl.constexpr,
) -> None:
    """Computes a whole layer, from float32 to float32, in one launch. The grid is (B, OUTPUTS / BLOCK_OUTPUTS)."""
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(0)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    weight_ptr += tl.minimum(output, OUTPUTS - 1).to(tl.int64) * (PARTS * INPUTS)
    role = load_int(table_ptr, entry, ROLE)
    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK), tl.float32)
    for start in tl.static_range(0, INPUTS, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        x = tl.load(in_ptr + entry * INPUTS + column, column < INPUTS, 0.0)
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
    tl.store(out_ptr + entry * OUTPUTS + output, y, output < OUTPUTS)


@dataclass(frozen=True, eq=False)
class Layer:
    """A layer's scaled and split weights, on the GPU."""

    weight: Tensor  # float16 [outputs, parts * inputs]
    scales: Tensor  # [outputs]
    bias: Tensor  # [2, outputs], by role
    slope: float  # of the LeakyReLU after it; 1 for none
    parts: int


class DenseLayers:
    """A stack of `layers`, each (weight [outputs, inputs], bias [2, outputs]), with LeakyReLU(`slope`) between them.

    `half` says for each whether it is rounded to float16.
    """

    def __init__(
        self,
        gpu: Gpu,
        layers: Sequence[tuple[NDArray[np.float32], NDArray[np.float32]]],
        slope: float,
        half: Sequence[bool],
    ) -> None:
        self._gpu = gpu
        slopes = [slope] * (len(layers) - 1) + [1.0]
        self._layers = [
            self._prepare(*layer, slope, is_half) for layer, slope, is_half in zip(layers, slopes, half, strict=True)
        ]

    def __call__(self, table: Tensor, x: Tensor) -> Tensor:
        """Launches the layers on contiguous float32 [B, inputs], and returns [B, outputs]."""
        if len(x) <= GEMV_BATCH:
            for layer in self._layers:
                x = self._gemv(table, x, layer)
            return x
        row_scales = self._gpu.empty(len(x))
        previous = None
        for layer in self._layers:
            x = self._gpu.matmul(self._rescale(table, x, row_scales, previous, layer.parts), layer.weight)
            previous = layer
        return self._rescale(table, x, row_scales, previous, 0)

    def _prepare(self, weight: NDArray[np.float32], bias: NDArray[np.float32], slope: float, half: bool) -> Layer:
        device = self._gpu.device
        exponents = np.frexp(np.abs(weight).max(axis=1))[1]
        scales = torch.tensor(np.ldexp(np.float32(1), np.maximum(exponents, -100) - SCALED_BITS.value), device=device)
        scaled = torch.tensor(weight, device=device) / scales[:, None]
        parts = [scaled] if half else [scaled, scaled - scaled.round(), scaled.round()]
        joined = torch.cat([part.half() for part in parts], 1)
        return Layer(joined, scales, torch.tensor(bias, device=device), slope, len(parts))

    def _rescale(self, table: Tensor, x: Tensor, row_scales: Tensor, previous: Layer | None, parts: int) -> Tensor:
        count, width = x.shape
        out = self._gpu.empty(count, parts * width, dtype=torch.float16) if parts else self._gpu.empty(count, width)
        layer = previous or self._layers[0]  # before the first GEMM, the kernel ignores it
        warps = min(next_power_of_2(ceil_div(width, 512)), 4 if width <= 8192 else 16)
        rescale_kernel[count,](
            *(table, x, out, row_scales, layer.scales, layer.bias, layer.slope),
            *(previous is not None, parts, width, 256 * warps),
            num_warps=warps,
            **self._gpu.launch_options,
        )
        return out

    def _gemv(self, table: Tensor, x: Tensor, layer: Layer) -> Tensor:
        count, inputs = x.shape
        outputs = len(layer.scales)
        out = self._gpu.empty(count, outputs)
        # About four programs for each streaming multiprocessor.
        block_outputs = min(next_power_of_2(ceil_div(outputs, 4 * self._gpu.sm_count)), 4 * self._gpu.warp // 32)
        gemv_kernel[count, ceil_div(outputs, block_outputs)](
            *(table, x, out, layer.weight, layer.scales, layer.bias, layer.slope),
            *(layer.parts, inputs, outputs, block_outputs, min(next_power_of_2(inputs), 1024)),
            **self._gpu.launch_options,
        )
        return out
