"""A stack of dense layers: its weights in the form that `dense` describes, and its launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conan_kernels.cuda.dense import SCALED_BITS, layer_kernel, stage_kernel
from conan_kernels.cuda.gpu import Gpu, blocks, power_of_two

FEW = 2
"""Up to this many templates, a layer is one kernel of ours, which saves a launch. Beyond, cuBLAS is faster."""


@dataclass(frozen=True, eq=False)
class Layer:
    weight: Tensor  # float16 [outputs, parts * inputs]
    scales: Tensor  # [outputs]
    bias: Tensor  # [2, outputs], by role
    slope: float  # of the LeakyReLU after it; 1 for none


class Layers:
    def __init__(
        self, gpu: Gpu, layers: Sequence[tuple[NDArray[np.float32], NDArray[np.float32]]], slope: float, half: bool
    ) -> None:
        """`layers` are (weight [outputs, inputs], bias [2, outputs]), with LeakyReLU(`slope`) between them."""
        self._gpu, self._parts = gpu, 1 if half else 3
        slopes = [slope] * (len(layers) - 1) + [1.0]
        self._layers = [self._prepare(*layer, slope) for layer, slope in zip(layers, slopes, strict=True)]

    def __call__(self, table: Tensor, x: Tensor) -> Tensor:
        """Contiguous float32 [B, inputs] -> [B, outputs]."""
        if len(x) <= FEW:
            for layer in self._layers:
                x = self._fused(table, x, layer)
            return x
        row_scales, previous = self._gpu.empty(len(x)), None
        for layer in self._layers:
            x = self._gpu.product(self._stage(table, x, row_scales, previous, self._parts), layer.weight)
            previous = layer
        return self._stage(table, x, row_scales, previous, 0)

    def _prepare(self, weight: NDArray[np.float32], bias: NDArray[np.float32], slope: float) -> Layer:
        device = self._gpu.device
        exponents = np.frexp(np.abs(weight).max(axis=1))[1]
        scales = torch.tensor(np.ldexp(np.float32(1), np.maximum(exponents, -100) - SCALED_BITS.value), device=device)
        scaled = torch.tensor(weight, device=device) / scales[:, None]
        parts = [scaled] if self._parts == 1 else [scaled, scaled - scaled.round(), scaled.round()]
        return Layer(torch.cat([part.half() for part in parts], 1), scales, torch.tensor(bias, device=device), slope)

    def _stage(self, table: Tensor, x: Tensor, row_scales: Tensor, after: Layer | None, parts: int) -> Tensor:
        count, width = x.shape
        out = self._gpu.empty(count, parts * width, dtype=torch.float16) if parts else self._gpu.empty(count, width)
        layer = after or self._layers[0]  # before the first product, nothing of it is read
        warps = min(power_of_two(blocks(width, 512)), 4 if width <= 8192 else 16)
        stage_kernel[count,](
            *(table, x, out, row_scales, layer.scales, layer.bias, layer.slope),
            *(after is not None, parts, width, 256 * warps),
            num_warps=warps,
            **self._gpu.chaining,
        )
        return out

    def _fused(self, table: Tensor, x: Tensor, layer: Layer) -> Tensor:
        (count, inputs), outputs = x.shape, len(layer.scales)
        out = self._gpu.empty(count, outputs)
        # About four programs for each processor.
        block_outputs = min(power_of_two(blocks(outputs, 4 * self._gpu.processors)), 4 * self._gpu.warp // 32)
        layer_kernel[count, blocks(outputs, block_outputs)](
            *(table, x, out, layer.weight, layer.scales, layer.bias, layer.slope),
            *(self._parts, inputs, outputs, block_outputs, min(power_of_two(inputs), 1024)),
            **self._gpu.chaining,
        )
        return out
