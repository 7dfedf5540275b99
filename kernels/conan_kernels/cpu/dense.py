"""Dense layers in float32 and int8, on weights that are packed once, in the order in which `tiles` reads them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.simd import Pointer, at, floats_at, lane_max, lane_sum, load, splat, store, where_less
from conan_kernels.cpu.tiles import PANEL, TILE_ROWS, add_int8_tile, add_tile, store_codes

BLOCK = 512
"""The inputs that are summed before the next are read, so that their weights stay in the cache for all templates."""
TRAILER = 3
"""The float32 values that follow each block of codes."""

_LEAST_STEP = 1e-30


def pack(weight: NDArray[np.float32]) -> NDArray[np.float32]:
    """[panels * PANEL, inputs] -> a view [panels, inputs, PANEL]."""
    return weight.reshape(-1, PANEL, weight.shape[1]).transpose(0, 2, 1)


def pack_int8(weight: NDArray[np.float32], block: int) -> NDArray[np.float32]:
    """[panels * PANEL, blocks * block] -> [panels, blocks, block / 4 + TRAILER, PANEL], as words of four codes."""
    parts = weight.reshape(-1, PANEL, weight.shape[1] // block, block)
    steps = np.maximum(np.maximum(parts.max(-1), -parts.min(-1)) / 127, _LEAST_STEP)
    levels = parts / steps[..., None]
    np.rint(levels, out=levels)
    with np.errstate(over="ignore"):  # such weights give a context that is refused
        trailer = np.stack([steps, levels.sum(-1), parts.sum(-1)], -1)
    words = np.concatenate([levels.astype(np.int8, order="C").view(np.int32), trailer.view(np.int32)], -1)
    return words.view(np.float32).transpose(0, 2, 3, 1)


@kernel
def quantise(values: Pointer, blocks: int, block: int, out: Pointer) -> None:
    """One template's [blocks, block] -> [blocks, block / 4 + TRAILER]. Each block spreads its own range over 8 bits."""
    for index in range(blocks):
        source, target = at(values, index * block), at(out, index * (block // 4 + TRAILER))
        low = high = load(source, 0)
        total = code_total = splat(0)
        for i in range(0, block, LANES):
            value = load(source, i)
            low, high = where_less(value, low, value, low), where_less(high, value, value, high)
            total += value
        least = -lane_max(splat(0) - low)
        step = max((lane_max(high) - least) / 255, _LEAST_STEP)
        for i in range(0, block, LANES):
            level = (load(source, i) - splat(least)) * splat(1 / step)
            # NaN has no code. It reaches the outputs through the mean.
            code_total += store_codes(target, i // 4, where_less(level, splat(255), level, splat(255)))
        trailer = at(target, block // 4)
        trailer[0], trailer[1], trailer[2] = step, -step * lane_sum(code_total) / block, lane_sum(total) / block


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
            height, source, target = (
                min(count - row, TILE_ROWS),
                at(inputs, row * stride + first),
                at(out, row * stride),
            )
            # The first tiles each fetch a share of the next block. A lone tile has no time to spare for that.
            fetches = count > TILE_ROWS and tile < PANEL // LANES
            ahead = at(block, depth * (PANEL + tile * LANES)) if fetches else block
            if layer.is_int8:
                add_int8_tile(height, stride, source, block, depth - TRAILER, ahead, target)
            else:
                add_tile(height, stride, source, block, depth, ahead, target)
        first += depth

    if layer.slope != 1:
        for row in range(count):
            for place in range(row * stride, row * stride + PANEL, LANES):
                value = load(out, place)
                store(out, place, where_less(value, splat(0), value * splat(layer.slope), value))
