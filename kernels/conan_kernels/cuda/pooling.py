"""The two softmax-weighted sums of a template's rows, each in one pass, and the step that ends a batch.

Both sums skip templates longer than LONGEST. Those are cut into segments, whose results the caller joins by their
tallies: float32 [..., TALLY], with the largest logit (PEAK) and the sum of exp(logit - peak) (TOTAL).
"""

import triton
import triton.language as tl

from conan_kernels import status
from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.sorting import INF
from conan_kernels.cuda.table import FIRST, LENGTH, ROLE, ROWS, WEIGHTS, number, pointer

PEAK = tl.constexpr(0)
TOTAL = tl.constexpr(1)
MASS = tl.constexpr(2)  # `weigh_kernel` only: the weighted mean norm of what was summed
NORMS = tl.constexpr(3)  # `weigh_kernel` only: the sum of the rows' norms
TALLY = tl.constexpr(4)

MAX_MAGNITUDE = tl.constexpr(status.MAX_MAGNITUDE)
MIN_MAGNITUDE = tl.constexpr(status.MIN_MAGNITUDE)
MIN_SURVIVAL = tl.constexpr(status.MIN_SURVIVAL)
MIN_NORM = tl.constexpr(status.MIN_NORM)
MAGNITUDE = tl.constexpr(status.Cause.MAGNITUDE.value)
VANISHING = tl.constexpr(status.Cause.VANISHING.value)
ROW_NORM = tl.constexpr(status.Cause.ROW_NORM.value)
OVERFLOW = tl.constexpr(status.Cause.OVERFLOW.value)
CANCELLED = tl.constexpr(status.Cause.CANCELLED.value)


@triton.jit
def _unit(x: tl.tensor) -> tl.tuple:
    """(x / max(norm, MIN_NORM), norm), with no overflow in the squares."""
    size = tl.maximum(tl.max(tl.abs(x)), MIN_NORM)
    x /= size
    length = tl.sqrt_rn(tl.sum(x * x))
    return x / tl.maximum(length, tl.div_rn(MIN_NORM, size)), length * size


@triton.jit
def _row_sums(strips: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(strips, 1, keep_dims=True), 2, keep_dims=True)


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
    LONGEST: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B, HEADS / BLOCK_HEADS). Attention pooling of the token and the rows: [HEADS, D] per template."""
    follow(CHAINED)
    line = tl.program_id(0).to(tl.int64)
    length, role = number(table_ptr, line, LENGTH), number(table_ptr, line, ROLE)
    has_token = number(table_ptr, line, FIRST) == 0
    rows_ptr = pointer(table_ptr, line, ROWS, 16 if DIM % 4 == 0 else 4)
    if (length > 0) & (length <= LONGEST):
        head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None, None]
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
        tl.store(out_ptr + line * out_stride + head * DIM + column, pooled / total, column < DIM)
        tl.store(tally_ptr + (line * HEADS + head) * TALLY + PEAK, peak)
        tl.store(tally_ptr + (line * HEADS + head) * TALLY + TOTAL, total)


@triton.jit
def weigh_kernel(
    table_ptr: tl.tensor,
    context_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    temperature: tl.tensor,
    DIM: tl.constexpr,
    UNIT_ROWS: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    STRIP: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B,). Scores, softmax and weighted sum: [D] per template. Leaves the logits where the weights will be.

    A row is read in strips. Strips as narrow as one warp's load make the warps share out the rows, not the columns.
    """
    follow(CHAINED)
    line = tl.program_id(0).to(tl.int64)
    length = number(table_ptr, line, LENGTH)
    rows_ptr, logits_ptr = pointer(table_ptr, line, ROWS, 16 if DIM % 4 == 0 else 4), pointer(table_ptr, line, WEIGHTS)
    if (length > 0) & (length <= LONGEST):
        row = tl.arange(0, BLOCK_ROWS)[:, None, None]
        column = tl.arange(0, BLOCK_DIM // STRIP)[None, :, None] * STRIP + tl.arange(0, STRIP)[None, None, :]
        context, _ = _unit(tl.load(context_ptr + line * DIM + column, column < DIM, 0.0))
        peak = tl.full((1, 1, 1), -INF, tl.float32)
        total, mass, norms = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
        pooled = tl.zeros_like(context)
        done = 0
        while done < length:
            present = done + row < length
            x = tl.load(rows_ptr + (done + row) * DIM + column, present & (column < DIM), 0.0)
            norm = tl.sqrt(_row_sums(x * x))
            logits = _row_sums(x * context) / (tl.maximum(norm, MIN_NORM) * temperature)
            tl.store(logits_ptr + done + row, logits, present)
            logits = tl.where(present, logits, -INF)
            higher = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
            shares, decay = tl.exp(logits - higher), tl.exp(peak - higher)
            total = total * decay + tl.sum(shares, 0, keep_dims=True)
            if UNIT_ROWS:
                shares /= tl.maximum(norm, MIN_NORM)
            pooled = pooled * decay + tl.sum(shares * x, 0, keep_dims=True)
            mass = mass * decay + tl.sum(shares * norm, 0, keep_dims=True)
            norms += tl.sum(norm, 0, keep_dims=True)
            peak = higher
            done += BLOCK_ROWS
        tl.store(out_ptr + line * DIM + column, pooled / total, column < DIM)
        slot = tl.arange(0, TALLY)[None, None, :]
        tally = tl.where(
            slot == PEAK, peak, tl.where(slot == TOTAL, total, tl.where(slot == MASS, mass / total, norms))
        )
        tl.store(tally_ptr + line * TALLY + slot, tally)


@triton.jit
def finish_kernel(
    table_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    pooled_ptr: tl.tensor,
    probed_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    status_ptr: tl.tensor,
    low_norm: tl.tensor,
    high_norm: tl.tensor,
    statistics_stride: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B,). Writes the unit vector and the status, and turns the logits into weights."""
    follow(CHAINED)
    line = tl.program_id(0).to(tl.int64)
    length, role = number(table_ptr, line, LENGTH), number(table_ptr, line, ROLE)
    weights_ptr = pointer(table_ptr, line, WEIGHTS)
    column = tl.arange(0, BLOCK_DIM)
    six_ptr = statistics_ptr + line * statistics_stride + column
    largest, smallest = tl.load(six_ptr, column < DIM, 0.0), tl.load(six_ptr + DIM, column < DIM, 0.0)
    mean = tl.load(six_ptr + 2 * DIM, column < DIM, 0.0)
    pooled = tl.load(pooled_ptr + line * DIM + column, column < DIM, 0.0)
    probed = tl.load(probed_ptr + line * DIM + column, column < DIM, 0.0)
    tally_ptr += line * TALLY
    peak, total = tl.load(tally_ptr + PEAK), tl.load(tally_ptr + TOTAL)
    mass, mean_norm = tl.load(tally_ptr + MASS), tl.load(tally_ptr + NORMS) / length
    if length > 0:
        magnitude = tl.max(tl.where(mean == mean, tl.maximum(tl.abs(largest), tl.abs(smallest)), INF))
        vector, norm = _unit(tl.where(role == 0, probed, pooled))
        survives = (tl.sqrt(tl.sum(pooled * pooled)) > mass * MIN_SURVIVAL) & (norm > MIN_NORM)
        cause = tl.where(survives, 0, CANCELLED)
        cause = tl.where(norm < INF, cause, OVERFLOW)
        cause = tl.where((mean_norm < low_norm) | (mean_norm > high_norm), ROW_NORM, cause)
        cause = tl.where(magnitude > MIN_MAGNITUDE, cause, VANISHING)
        cause = tl.where(magnitude > MAX_MAGNITUDE, MAGNITUDE, cause)
        tl.store(status_ptr + line, cause)
        tl.store(vectors_ptr + line * DIM + column, vector, column < DIM)
        done = 0
        while done < length:
            row = done + tl.arange(0, BLOCK_DIM)
            tl.store(weights_ptr + row, tl.exp(tl.load(weights_ptr + row, row < length) - peak) / total, row < length)
            done += BLOCK_DIM
