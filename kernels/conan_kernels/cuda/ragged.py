"""Launches of the kernels that read rows, with the extra passes for long templates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from conan_kernels.cuda import LARGEST_TILE, multipass, pooling, table
from conan_kernels.cuda.gpu import Gpu, blocks, power_of_two
from conan_kernels.cuda.sorting import REGISTERS
from conan_kernels.cuda.statistics import statistics_kernel

ROWS, LENGTH, ROLE, WEIGHTS, FIRST, COLUMNS = (
    constant.value for constant in (table.ROWS, table.LENGTH, table.ROLE, table.WEIGHTS, table.FIRST, table.COLUMNS)
)
PEAK, TOTAL, MASS, NORMS, TALLY = (
    constant.value for constant in (pooling.PEAK, pooling.TOTAL, pooling.MASS, pooling.NORMS, pooling.TALLY)
)
Lines = NDArray[np.int64]


@dataclass(frozen=True)
class Tile:
    """How a pooling kernel walks a template: `rows` at a time, for `heads` at once, with `warps`."""

    heads: int
    rows: int
    warps: int
    strip: int

    @classmethod
    def choose(cls, dim: int, few: bool) -> Tile:
        """With `few` templates the GPU is mostly idle, so each gets more threads and takes fewer steps."""
        block = power_of_two(dim)
        if few:
            return cls(
                heads=1, rows=min(max(16384 // block, 1), 32), warps=min(max(block // 64, 1), 8), strip=min(block, 128)
            )
        return cls(heads=4 if block <= 2048 else 1, rows=4, warps=min(max(block // 256, 1), 8), strip=block)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A batch: its table on the GPU and, unless every template fits a tile, the same `lines` on the host."""

    gpu: Gpu
    dim: int
    table: Tensor
    lines: Lines | None = None

    @classmethod
    def upload(cls, gpu: Gpu, dim: int, lines: Lines) -> Ragged:
        return cls(gpu, dim, gpu.upload(lines), lines if lines[:, LENGTH].max() > LARGEST_TILE else None)

    @classmethod
    def fetch(cls, gpu: Gpu, dim: int, pinned: Tensor) -> Ragged:
        """A batch with no long template, whose lines are read from `pinned` when the GPU gets to them."""
        fetched, size, block = gpu.empty(*pinned.shape, dtype=torch.int64), pinned.numel(), 4 * gpu.warp
        table.copy_kernel[blocks(size, block),](pinned, fetched, size, block, **gpu.chaining)
        return cls(gpu, dim, fetched)

    def __len__(self) -> int:
        return self.table.shape[0]

    def statistics(self, out: Tensor) -> None:
        """Fills `out` [B, 6 D], whose lines may lie apart. A NaN leaves a NaN mean or an infinite maximum."""
        gpu, dim = self.gpu, self.dim
        # Enough programs to fill the GPU, but with many templates no more than those of 32 rows can use.
        least = blocks(dim, gpu.warp)
        programs = min(max(least, 32 * gpu.processors // len(self)), least * LARGEST_TILE // REGISTERS.value)
        statistics_kernel[len(self), programs](
            self.table, out, out.stride(0), dim, gpu.warp, num_warps=1, **gpu.chaining
        )
        for indices, lines in self._long():
            out[indices] = self._long_statistics(lines)

    def attend(self, tokens: Tensor, queries: Tensor, token_logits: Tensor, out: Tensor, tallies: Tensor) -> None:
        """Fills `out` [B, H D], whose lines may lie apart, and `tallies` [B, H, TALLY]."""
        heads, tile = queries.shape[1], self._tile()
        together = math.gcd(heads, tile.heads)
        pooling.attend_kernel[len(self), heads // together](
            *(self.table, tokens, queries, token_logits, out, tallies, out.stride(0)),
            *(self.dim, heads, LARGEST_TILE, together, tile.rows, power_of_two(self.dim)),
            num_warps=tile.warps,
            **self.gpu.chaining,
        )
        for indices, lines in self._long():
            segments, parts, part_tallies = self._segments(lines, heads)
            segments.attend(tokens, queries, token_logits, parts.view(len(segments), -1), part_tallies)
            out[indices] = _join(parts, part_tallies)[0].flatten(1)

    def weigh(self, context: Tensor, temperature: float, unit_rows: bool) -> tuple[Tensor, Tensor]:
        """The weighted sums [B, D] and their tallies [B, TALLY]."""
        out, tallies = self.gpu.empty(len(self), self.dim), self.gpu.empty(len(self), TALLY)
        self._weigh(context, temperature, unit_rows, out, tallies)
        for indices, lines in self._long():
            segments, parts, part_tallies = self._segments(lines, 1)
            contexts = context[indices].repeat_interleave(parts.shape[1], 0)
            segments._weigh(contexts, temperature, unit_rows, parts, part_tallies)
            out[indices], tallies[indices] = (joined[:, 0] for joined in _join(parts, part_tallies))
        return out, tallies

    def finish(
        self,
        six: Tensor,
        pooled: Tensor,
        probed: Tensor,
        tallies: Tensor,
        vectors: Tensor,
        status: Tensor,
        row_norm: tuple[float, float],
    ) -> None:
        """Writes `vectors` [B, D], `status` [B], and the weights where the table says."""
        block = max(power_of_two(self.dim), 128)
        pooling.finish_kernel[len(self),](
            *(self.table, six, pooled, probed, tallies, vectors, status, *row_norm, six.stride(0), self.dim, block),
            num_warps=min(block // 128, 4),
            **self.gpu.chaining,
        )

    def _tile(self) -> Tile:
        return Tile.choose(self.dim, few=len(self) <= self.gpu.processors)

    def _weigh(self, context: Tensor, temperature: float, unit_rows: bool, out: Tensor, tallies: Tensor) -> None:
        tile = self._tile()
        pooling.weigh_kernel[len(self),](
            *(self.table, context, out, tallies, temperature),
            *(self.dim, unit_rows, LARGEST_TILE, tile.rows, power_of_two(self.dim), tile.strip),
            num_warps=tile.warps,
            **self.gpu.chaining,
        )

    def _long(self) -> Iterator[tuple[Tensor, Lines]]:
        """The templates that no tile holds, in groups whose lengths are within a factor of two."""
        if self.lines is not None:
            buckets = np.frexp((self.lines[:, LENGTH] - 1) // LARGEST_TILE)[1]
            for bucket in np.unique(buckets[buckets > 0]):
                indices = np.flatnonzero(buckets == bucket)
                yield self.gpu.upload(indices), self.lines[indices]

    def _long_statistics(self, lines: Lines) -> Tensor:
        gpu, dim, lengths = self.gpu, self.dim, lines[:, LENGTH]
        scratch, out = gpu.empty(int(lengths.sum()), dim), gpu.empty(len(lines), 6 * dim)
        sorted_lines = lines.copy()
        sorted_lines[:, ROWS] = scratch.data_ptr() + (lengths.cumsum() - lengths) * (4 * dim)
        source, target = gpu.upload(lines), gpu.upload(sorted_lines)
        longest, threads = int(lengths.max()), 4 * gpu.warp
        for step, (gap, mirror) in enumerate([(1, 0), *multipass.merge_passes(longest)]):
            grid = (blocks(longest, gap * REGISTERS.value) * gap, blocks(dim, threads), len(lines))
            multipass.sort_pass_kernel[grid](target if step else source, target, gap, mirror, step > 0, dim, threads)
        grid = (blocks(dim * multipass.LANES.value, gpu.warp), len(lines), 1)
        multipass.sorted_statistics_kernel[grid](target, out, dim, gpu.warp, num_warps=1)
        return out

    def _segments(self, lines: Lines, heads: int) -> tuple[Ragged, Tensor, Tensor]:
        """T long templates as T S short ones (some empty), with zeroed [T, S, heads, D] and [T, S, heads, TALLY]."""
        first = np.arange(0, lines[:, LENGTH].max(), LARGEST_TILE)
        cut = np.repeat(lines[:, None], len(first), axis=1)
        cut[..., ROWS] += first * (4 * self.dim)
        cut[..., WEIGHTS] += first * 4
        cut[..., LENGTH] = np.clip(cut[..., LENGTH] - first, 0, LARGEST_TILE)
        cut[..., FIRST] = first
        parts, tallies = (self.gpu.empty(*cut.shape[:2], heads, width).zero_() for width in (self.dim, TALLY))
        return Ragged(self.gpu, self.dim, self.gpu.upload(cut.reshape(-1, COLUMNS))), parts, tallies


def _join(parts: Tensor, tallies: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax-weighted sums of segments [T, S, H, ...] -> those of whole templates [T, H, ...]."""
    peaks, totals, masses, norms = tallies.double().unbind(-1)
    peaks = peaks.where(totals != 0, -torch.inf)
    peak = peaks.amax(1)
    shares = totals * (peaks - peak[:, None]).exp()
    total = shares.sum(1)
    shares /= total[:, None]
    tally = torch.stack([peak, total, (shares * masses).sum(1), norms.sum(1)], -1)
    return (shares[..., None] * parts).sum(1).float(), tally.float()
