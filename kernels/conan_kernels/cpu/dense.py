"""Dense layers in float32 and int8: weight packing, quantisation, and the cache blocking around `tiles`.

Weights are packed once into panels of PANEL outputs, in the order in which the microkernel reads them. int8 is
quantised by block of inputs: weights symmetrically, and activations with a scale and an offset for each template.
Four 8-bit *codes* share a 32-bit *word*, and each block of codes is followed by a *trailer* that dequantises it.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.simd import Pointer, at, floats_at, load, reduce_max, reduce_sum, splat, store, where_less
from conan_kernels.cpu.tiles import PANEL, TILE_ROWS, gemm_tile, int8_gemm_tile, store_codes

BLOCK = 512
"""The number of inputs in a cache block, whose weights stay in the cache while every template is multiplied by them."""
TRAILER = 3  # float32 values; `tiles._emit_dequantise` says what they are

_MIN_SCALE = 1e-30


def pack(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns `weight` [panels * PANEL, inputs] as a view [panels, inputs, PANEL]."""
    return weight.reshape(-1, PANEL, weight.shape[1]).transpose(0, 2, 1)


def pack_int8(weight: NDArray[np.float32], block: int) -> NDArray[np.float32]:
    """Quantises `weight` [panels * PANEL, blocks * block] into words [panels, blocks, block / 4 + TRAILER, PANEL]."""
    blocks = weight.reshape(-1, PANEL, weight.shape[1] // block, block)
    scales = np.maximum(np.maximum(blocks.max(-1), -blocks.min(-1)) / 127, _MIN_SCALE)
    levels = blocks / scales[..., None]
    np.rint(levels, out=levels)
    with np.errstate(over="ignore"):  # a sum that overflows makes the context infinite: status OVERFLOW
        trailer = np.stack([scales, levels.sum(-1), blocks.sum(-1)], -1)
    words = np.concatenate([levels.astype(np.int8, order="C").view(np.int32), trailer.view(np.int32)], -1)
    return words.view(np.float32).transpose(0, 2, 3, 1)


@kernel
def quantise(values: Pointer, blocks: int, block: int, out: Pointer) -> None:
    """Quantises one template's `values` [blocks, block] into the words `out` [blocks, block / 4 + TRAILER]."""
    for index in range(blocks):
        source = at(values, index * block)
        target = at(out, index * (block // 4 + TRAILER))
        low = high = load(source, 0)
        total = code_total = splat(0)
        for i in range(0, block, LANES):
            value = load(source, i)
            low, high = where_less(value, low, value, low), where_less(high, value, value, high)
            total += value
        minimum = -reduce_max(splat(0) - low)
        scale = max((reduce_max(high) - minimum) / 255, _MIN_SCALE)
        for i in range(0, block, LANES):
            level = (load(source, i) - splat(minimum)) * splat(1 / scale)
            # NaN has no code. It reaches the outputs through the mean.
            code_total += store_codes(target, i // 4, where_less(level, splat(255), level, splat(255)))
        trailer = at(target, block // 4)
        shift = -scale * reduce_sum(code_total) / block
        mean = reduce_sum(total) / block
        trailer[0], trailer[1], trailer[2] = scale, shift, mean


@kernel
def apply_panel(layer: Any, panel: int, state: Pointer, stride: int, count: int, probes: int) -> None:
    """Computes one panel of a layer for `count` templates, of which the first `probes` are probes."""
    out = at(state, layer.target + panel * PANEL)
    for row in range(count):
        bias = at(floats_at(layer.bias), ((row >= probes) * layer.panels + panel) * PANEL)
        for column in range(0, PANEL, LANES):
            store(out, row * stride + column, load(bias, column))

    inputs = at(state, layer.source + panel // layer.group_panels * layer.words)
    weights = at(floats_at(layer.weights), panel * layer.words * PANEL)
    first = 0
    while first < layer.words:
        depth = min(layer.block_words, layer.words - first)
        block = at(weights, first * PANEL)
        for tile in range((count + TILE_ROWS - 1) // TILE_ROWS):
            row = tile * TILE_ROWS
            height = min(count - row, TILE_ROWS)
            source = at(inputs, row * stride + first)
            target = at(out, row * stride)
            # The first tiles each prefetch a part of the next block. A single tile has no time to spare for that.
            prefetches = count > TILE_ROWS and tile < PANEL // LANES
            prefetched = at(block, depth * (PANEL + tile * LANES)) if prefetches else block
            if layer.is_int8:
                int8_gemm_tile(height, stride, source, block, depth - TRAILER, prefetched, target)
            else:
                gemm_tile(height, stride, source, block, depth, prefetched, target)
        first += depth

    if layer.slope != 1:
        for row in range(count):
            for offset in range(row * stride, row * stride + PANEL, LANES):
                value = load(out, offset)
                store(out, offset, where_less(value, splat(0), value * splat(layer.slope), value))
