"""Attention pooling of the role's token and a template's rows, in one pass: [HEADS, D] per template."""

import triton
import triton.language as tl

from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.pooling import PEAK, TALLY, TOTAL
from conan_kernels.cuda.sorting import INF
from conan_kernels.cuda.statistics import share, with_best_tile
from conan_kernels.cuda.table import FIRST, LENGTH, ROLE, ROWS, number, pointer


@triton.jit
def _attend(
    table_ptr: tl.tensor,
    line: tl.tensor,
    group: tl.tensor,
    tokens_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    token_logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    length, role = number(table_ptr, line, LENGTH), number(table_ptr, line, ROLE)
    has_token = number(table_ptr, line, FIRST) == 0
    rows_ptr = pointer(table_ptr, line, ROWS, 16 if DIM % 4 == 0 else 4)
    if length > 0:
        head = group * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
        row = tl.arange(0, BLOCK_ROWS)[None, :, None]
        column = tl.arange(0, BLOCK_DIM)[None, None, :]
        query = tl.load(queries_ptr + (role * HEADS + head) * DIM + column, column < DIM, 0.0)
        peak = tl.where(has_token, tl.load(token_logits_ptr + role * HEADS + head), -INF)
        total = tl.full((BLOCK_HEADS, 1, 1), 1.0, tl.float32)
        pooled = tl.load(tokens_ptr + (role * DIM + head * 0) + column, column < DIM, 0.0)
        left = length
        while left > 0:
            x = tl.load(rows_ptr + row * DIM + column, (row < left) & (column < DIM), 0.0)
            logits = tl.where(row < left, tl.sum(x * query, 2, keep_dims=True), -INF)
            higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
            shares, decay = tl.exp(logits - higher), tl.exp(peak - higher)
            total = total * decay + tl.sum(shares, 1, keep_dims=True)
            pooled = pooled * decay + tl.sum(shares * x, 1, keep_dims=True)
            peak = higher
            rows_ptr += BLOCK_ROWS * DIM
            left -= BLOCK_ROWS
        tl.store(out_ptr + head * DIM + column, pooled / total, column < DIM)
        tl.store(tally_ptr + (line * HEADS + head) * TALLY + PEAK, peak)
        tl.store(tally_ptr + (line * HEADS + head) * TALLY + TOTAL, total)


@triton.jit
def attend_kernel(
    table_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    token_logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B, HEADS / BLOCK_HEADS + any). Any further programs, of THREADS threads, put the statistics after it.

    Sorting is bound by arithmetic and pooling by memory, so side by side they overlap, and the rows are fetched once.
    """
    follow(CHAINED)
    line, part = share()
    groups: tl.constexpr = HEADS // BLOCK_HEADS
    out_ptr += line * out_stride
    if part < groups:
        _attend(
            table_ptr,
            line,
            part,
            tokens_ptr,
            queries_ptr,
            token_logits_ptr,
            out_ptr,
            tally_ptr,
            DIM,
            HEADS,
            BLOCK_HEADS,
            BLOCK_ROWS,
            BLOCK_DIM,
        )
    elif THREADS > 0:
        length, rows_ptr = number(table_ptr, line, LENGTH), pointer(table_ptr, line, ROWS)
        if length > 0:
            with_best_tile(
                rows_ptr, length, out_ptr + HEADS * DIM, part - groups, tl.num_programs(1) - groups, DIM, THREADS
            )
