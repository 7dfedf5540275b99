"""Pooling a long template as many short ones, which fills the GPU and keeps float32 sums short."""

import triton
import triton.language as tl

from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.pooling import MASS, NORMS, PEAK, TALLY, TOTAL
from conan_kernels.cuda.sorting import INF
from conan_kernels.cuda.table import COLUMNS, FIRST, LENGTH, ROWS, WEIGHTS, number


@triton.jit
def cut_kernel(
    table_ptr: tl.tensor, out_ptr: tl.tensor, DIM: tl.constexpr, SEGMENT: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    """Grid (S, B). Writes a table of S lines per template, of which the last may be empty."""
    follow(CHAINED)
    line, first = tl.program_id(1), tl.program_id(0).to(tl.int64) * SEGMENT
    column = tl.arange(0, 8)
    value = tl.load(table_ptr + line * COLUMNS + column, column < COLUMNS, 0)
    value += first * tl.where(column == ROWS, 4 * DIM, tl.where(column == WEIGHTS, 4, tl.where(column == FIRST, 1, 0)))
    value = tl.where(column == LENGTH, tl.minimum(tl.maximum(value - first, 0), SEGMENT), value)
    tl.store(out_ptr + (line * tl.num_programs(0) + tl.program_id(0)) * COLUMNS + column, value, column < COLUMNS)


@triton.jit(do_not_specialize=["segments", "out_stride"])
def join_kernel(
    table_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    part_tallies_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    segments: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (D / BLOCK, H, B). Sums [B, S, H, D] and tallies [B, S, H, TALLY] -> [B, H, D] and [B, H, TALLY]."""
    follow(CHAINED)
    line, head, heads = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    used = tl.cdiv(number(table_ptr, line, LENGTH), SEGMENT)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    peak = tl.full((), -INF, tl.float32)
    total, mass, norms = tl.zeros((), tl.float64), tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    pooled = tl.zeros((BLOCK,), tl.float64)
    done = 0
    while done < used:
        segment = done + tl.arange(0, 32)
        present, slot = segment < used, (line * segments + segment) * heads + head
        peaks = tl.load(part_tallies_ptr + slot * TALLY + PEAK, present, -INF)
        higher = tl.maximum(peak, tl.max(peaks))
        shares = tl.load(part_tallies_ptr + slot * TALLY + TOTAL, present, 0.0) * tl.exp(peaks - higher)
        shares, decay = shares.to(tl.float64), tl.exp(peak - higher).to(tl.float64)
        parts = tl.load(
            parts_ptr + slot[:, None] * DIM + column[None, :], present[:, None] & (column < DIM)[None, :], 0.0
        )
        pooled = pooled * decay + tl.sum(shares[:, None] * parts, 0)
        total = total * decay + tl.sum(shares)
        mass = mass * decay + tl.sum(shares * tl.load(part_tallies_ptr + slot * TALLY + MASS, present, 0.0))
        norms += tl.sum(tl.load(part_tallies_ptr + slot * TALLY + NORMS, present, 0.0).to(tl.float64))
        peak = higher
        done += 32
    tl.store(out_ptr + line * out_stride + head * DIM + column, pooled / total, column < DIM)
    if tl.program_id(0) == 0:
        tally_ptr += (line * heads + head) * TALLY
        tl.store(tally_ptr + PEAK, peak)
        tl.store(tally_ptr + TOTAL, total)
        tl.store(tally_ptr + MASS, mass / total)
        tl.store(tally_ptr + NORMS, norms)
