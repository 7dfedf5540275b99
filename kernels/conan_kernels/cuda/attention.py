"""Attention pooling of the role's token and a template's rows, which gives [HEADS, D] for each template.

The queries are constants, so a head's logits are one dot product for each row. A program reads the rows once for
BLOCK_HEADS heads, with an online softmax (see `pooling`) that starts from the token.
"""

import triton
import triton.language as tl

from conan_kernels.cuda.pooling import EXP_SUM, MAX_LOGIT, STATE_SIZE
from conan_kernels.cuda.sorting import INF
from conan_kernels.cuda.statistics import program_indices, tile_statistics
from conan_kernels.cuda.table import FIRST_ROW, LENGTH, ROLE, ROWS, load_int, load_pointer, wait_for_previous_kernel


@triton.jit
def attention_kernel(
    table_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    token_logits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Pools attention. The grid is (B, HEADS / BLOCK_HEADS + S), where S may be 0.

    The S further programs, of THREADS threads, write the statistics after the attention. Sorting is compute-bound and
    pooling is memory-bound, so in one launch they overlap, and the rows are fetched once.
    """
    wait_for_previous_kernel(PDL)
    entry, part = program_indices()
    groups: tl.constexpr = HEADS // BLOCK_HEADS
    out_ptr += entry * out_stride
    if part < groups:
        length, role = load_int(table_ptr, entry, LENGTH), load_int(table_ptr, entry, ROLE)
        has_token = load_int(table_ptr, entry, FIRST_ROW) == 0
        rows_ptr = load_pointer(table_ptr, entry, ROWS, 16 if DIM % 4 == 0 else 4)
        if length > 0:
            head = part * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
            row = tl.arange(0, BLOCK_ROWS)[None, :, None]
            column = tl.arange(0, BLOCK_DIM)[None, None, :]
            query = tl.load(queries_ptr + (role * HEADS + head) * DIM + column, column < DIM, 0.0)
            max_logit = tl.where(has_token, tl.load(token_logits_ptr + role * HEADS + head), -INF)
            exp_sum = tl.full((BLOCK_HEADS, 1, 1), 1.0, tl.float32)
            pooled = tl.load(tokens_ptr + (role * DIM + head * 0) + column, column < DIM, 0.0)
            remaining = length
            while remaining > 0:
                x = tl.load(rows_ptr + row * DIM + column, (row < remaining) & (column < DIM), 0.0)
                logits = tl.where(row < remaining, tl.sum(x * query, 2, keep_dims=True), -INF)
                new_max = tl.maximum(max_logit, tl.max(logits, 1, keep_dims=True))
                exps, rescale = tl.exp(logits - new_max), tl.exp(max_logit - new_max)
                exp_sum = exp_sum * rescale + tl.sum(exps, 1, keep_dims=True)
                pooled = pooled * rescale + tl.sum(exps * x, 1, keep_dims=True)
                max_logit = new_max
                rows_ptr += BLOCK_ROWS * DIM
                remaining -= BLOCK_ROWS
            tl.store(out_ptr + head * DIM + column, pooled / exp_sum, column < DIM)
            tl.store(state_ptr + (entry * HEADS + head) * STATE_SIZE + MAX_LOGIT, max_logit)
            tl.store(state_ptr + (entry * HEADS + head) * STATE_SIZE + EXP_SUM, exp_sum)
    elif THREADS > 0:
        length = load_int(table_ptr, entry, LENGTH)
        rows_ptr = load_pointer(table_ptr, entry, ROWS)
        if length > 0:
            sorter, sorters = part - groups, tl.num_programs(1) - groups
            tile_statistics(rows_ptr, length, out_ptr + HEADS * DIM, sorter, sorters, DIM, THREADS)
