"""Launches of the kernels that read rows. They depend only on a batch's size and capacity, as a graph needs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from conan_kernels.cuda import LARGEST_TILE, multipass, pooling, segments
from conan_kernels.cuda.attention import attend_kernel
from conan_kernels.cuda.gpu import Gpu, blocks, power_of_two
from conan_kernels.cuda.sorting import REGISTERS
from conan_kernels.cuda.statistics import statistics_kernel

SEGMENT = 128
"""The rows of a long template that one program pools."""

_TALLY = pooling.TALLY.value


@dataclass(frozen=True)
class Tile:
    """How a pooling kernel walks a template: `rows` at a time, for `heads` at once, with `warps`."""

    heads: int
    rows: int
    warps: int
    registers: int | None = None  # left to itself, the assembler spills a few values to fit more programs

    @classmethod
    def choose(cls, dim: int, few: bool) -> Tile:
        """With `few` templates the GPU is mostly idle, so each gets more threads and takes fewer steps."""
        block = power_of_two(dim)
        if few:
            return cls(heads=1, rows=16 if block <= 2048 else 2, warps=min(max(block // 128, 1), 8), registers=255)
        if block == 512:  # one warp, in as few registers as the sorting programs beside it
            return cls(heads=2, rows=2, warps=1)
        return cls(heads=4 if block <= 2048 else 1, rows=4, warps=min(max(block // 256, 1), 8))


@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch: its table on the GPU, with no length above `capacity`. Past LARGEST_TILE it takes several passes."""

    gpu: Gpu
    dim: int
    table: Tensor
    capacity: int

    def __len__(self) -> int:
        return self.table.shape[0]

    def statistics(self, out: Tensor) -> None:
        """Fills `out` [B, 6 D], whose lines may lie apart. A NaN leaves a NaN mean or an infinite maximum."""
        gpu, dim, capacity = self.gpu, self.dim, self.capacity
        if capacity <= LARGEST_TILE:
            grid = len(self), self._sorters()
            statistics_kernel[grid](self.table, out, out.stride(0), dim, gpu.warp, num_warps=1, **gpu.chaining)
            return
        rows, threads = (self.table, gpu.empty(len(self), capacity, dim), capacity), 4 * gpu.warp
        for step, (gap, mirror) in enumerate([(1, 0), *multipass.merge_passes(capacity)]):
            groups = blocks(capacity, gap * REGISTERS.value) * gap
            multipass.sort_pass_kernel[groups, blocks(dim, threads), len(self)](
                *rows, gap, mirror, step > 0, dim, threads, **gpu.chaining
            )
        multipass.sorted_statistics_kernel[blocks(dim, multipass.STRIP.value), len(self)](
            *rows, out, out.stride(0), dim, num_warps=16, maxnreg=128, **gpu.chaining
        )

    def summarise(self, tokens: Tensor, queries: Tensor, token_logits: Tensor) -> Tensor:
        """[B, (H + 6) D]: each head's attention pooling, then the statistics."""
        gpu, dim, heads = self.gpu, self.dim, queries.shape[1]
        out, pooled = gpu.empty(len(self), (heads + 6) * dim), self._cut()
        parts = out if pooled is self else gpu.empty(len(pooled), heads * dim)
        tallies, tile = gpu.empty(len(pooled), heads, _TALLY), pooled._tile()
        together = math.gcd(heads, tile.heads)
        # A sorting program is one warp, so it shares a launch only with pooling programs of one warp.
        sorters = self._sorters() if pooled is self and tile.warps == 1 else 0
        attend_kernel[len(pooled), heads // together + sorters](
            *(pooled.table, tokens, queries, token_logits, parts, tallies, parts.stride(0)),
            *(dim, heads, together, tile.rows, power_of_two(dim), gpu.warp if sorters else 0),
            num_warps=tile.warps,
            maxnreg=tile.registers,
            **gpu.chaining,
        )
        if pooled is not self:
            self._join(parts, tallies, out)
        if not sorters:
            self.statistics(out[:, heads * dim :])
        return out

    def weigh(self, context: Tensor, temperature: float, unit_rows: bool) -> tuple[Tensor, Tensor]:
        """The weighted sums [B, D] and their tallies."""
        gpu, dim, pooled = self.gpu, self.dim, self._cut()
        parts, tallies, tile = gpu.empty(len(pooled), dim), gpu.empty(len(pooled), 1, _TALLY), pooled._tile()
        pooling.weigh_kernel[len(pooled),](
            *(pooled.table, context, parts, tallies, temperature, len(pooled) // len(self)),
            *(dim, unit_rows, max(tile.rows, 4), power_of_two(dim)),
            num_warps=tile.warps,
            maxnreg=tile.registers,
            **gpu.chaining,
        )
        if pooled is self:
            return parts, tallies
        out = gpu.empty(len(self), dim)
        return out, self._join(parts, tallies, out)

    def finish(
        self,
        six: Tensor,
        pooled: Tensor,
        probed: Tensor,
        tallies: Tensor,
        status: Tensor,
        row_norm: tuple[float, float],
    ) -> None:
        """Writes `status` [B], and the vectors and weights where the table says."""
        block = max(power_of_two(self.dim), 128)
        pooling.finish_kernel[len(self),](
            *(self.table, six, pooled, probed, tallies, status, *row_norm, six.stride(0), self.dim, block),
            num_warps=self._tile().warps,
            **self.gpu.chaining,
        )

    def _tile(self) -> Tile:
        return Tile.choose(self.dim, few=len(self) <= self.gpu.processors)

    def _sorters(self) -> int:
        """Programs per template: enough to fill the GPU, and that a long template doesn't trail far behind."""
        least, most = blocks(self.dim, 2 * self.gpu.warp), blocks(self.dim * 32, self.gpu.warp)
        return min(max(least, 32 * self.gpu.processors // len(self)), most)

    def _cut(self) -> Ragged:
        if self.capacity <= LARGEST_TILE:
            return self
        each = blocks(self.capacity, SEGMENT)
        cut = self.gpu.empty(len(self) * each, self.table.shape[1], dtype=torch.int64)
        segments.cut_kernel[each, len(self)](self.table, cut, self.dim, SEGMENT, num_warps=1, **self.gpu.chaining)
        return Ragged(self.gpu, self.dim, cut, SEGMENT)

    def _join(self, parts: Tensor, part_tallies: Tensor, out: Tensor) -> Tensor:
        """Fills the start of each line of `out` from its segments, and returns the tallies."""
        gpu, heads = self.gpu, part_tallies.shape[1]
        tallies = gpu.empty(len(self), heads, _TALLY)
        segments.join_kernel[blocks(self.dim, gpu.warp), heads, len(self)](
            *(self.table, parts, part_tallies, out, tallies, len(parts) // len(self), out.stride(0)),
            *(self.dim, SEGMENT, gpu.warp),
            **gpu.chaining,
        )
        return tallies
