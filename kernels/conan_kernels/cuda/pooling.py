"""Scores, softmax and weighted sum in one pass over the rows, and the step that ends a batch.

A softmax-weighted sum comes with a tally, float32 [TALLY], by which the sums of a long template's segments are joined.
"""

import triton
import triton.language as tl

from conan_kernels import status
from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.sorting import INF
from conan_kernels.cuda.table import LENGTH, ROLE, ROWS, VECTOR, WEIGHTS, number, pointer

PEAK = tl.constexpr(0)  # the largest logit
TOTAL = tl.constexpr(1)  # the sum of exp(logit - peak)
MASS = tl.constexpr(2)  # `weigh_kernel` only: the weighted mean norm of what was summed
NORMS = tl.constexpr(3)  # `weigh_kernel` only: the sum of the rows' norms, or -inf if one of them is zero
TALLY = tl.constexpr(4)

MAX_MAGNITUDE = tl.constexpr(status.MAX_MAGNITUDE)
MIN_MAGNITUDE = tl.constexpr(status.MIN_MAGNITUDE)
MIN_SURVIVAL = tl.constexpr(status.MIN_SURVIVAL)
MIN_NORM = tl.constexpr(status.MIN_NORM)
MAGNITUDE = tl.constexpr(status.Cause.MAGNITUDE.value)
VANISHING = tl.constexpr(status.Cause.VANISHING.value)
ZERO_ROW = tl.constexpr(status.Cause.ZERO_ROW.value)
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


@triton.jit(do_not_specialize=["segments"])
def weigh_kernel(
    table_ptr: tl.tensor,
    context_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tally_ptr: tl.tensor,
    temperature: tl.tensor,
    segments: tl.tensor,
    DIM: tl.constexpr,
    UNIT_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B,). Scores, softmax and weighted sum: [D] per template. Leaves the logits where the weights will be.

    Each context serves `segments` lines.
    """
    follow(CHAINED)
    line = tl.program_id(0).to(tl.int64)
    length = number(table_ptr, line, LENGTH)
    rows_ptr, logits_ptr = pointer(table_ptr, line, ROWS, 16 if DIM % 4 == 0 else 4), pointer(table_ptr, line, WEIGHTS)
    if length > 0:
        row = tl.arange(0, BLOCK_ROWS)[:, None]
        column = tl.arange(0, BLOCK_DIM)[None, :]
        context, _ = _unit(tl.load(context_ptr + line // segments * DIM + column, column < DIM, 0.0))
        peak = tl.full((1, 1), -INF, tl.float32)
        total, mass, norms = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
        pooled = tl.zeros_like(context)
        done = 0
        while done < length:
            present = done + row < length
            x = tl.load(rows_ptr + (done + row) * DIM + column, present & (column < DIM), 0.0)
            norm = tl.sqrt(tl.sum(x * x, 1, keep_dims=True))
            logits = tl.sum(x * context, 1, keep_dims=True) / (tl.maximum(norm, MIN_NORM) * temperature)
            tl.store(logits_ptr + done + row, logits, present)
            logits = tl.where(present, logits, -INF)
            higher = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
            shares, decay = tl.exp(logits - higher), tl.exp(peak - higher)
            total = total * decay + tl.sum(shares, 0, keep_dims=True)
            if UNIT_ROWS:
                shares /= tl.maximum(norm, MIN_NORM)
            pooled = pooled * decay + tl.sum(shares * x, 0, keep_dims=True)
            mass = mass * decay + tl.sum(shares * norm, 0, keep_dims=True)
            norms += tl.sum(tl.where(present & (norm <= MIN_NORM), -INF, norm), 0, keep_dims=True)
            peak = higher
            done += BLOCK_ROWS
        tl.store(out_ptr + line * DIM + column, pooled / total, column < DIM)
        slot = tl.arange(0, TALLY)[None, :]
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
    vector_ptr, weights_ptr = pointer(table_ptr, line, VECTOR), pointer(table_ptr, line, WEIGHTS)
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
        cause = tl.where(mean_norm < 0, ZERO_ROW, cause)
        cause = tl.where(magnitude > MIN_MAGNITUDE, cause, VANISHING)
        cause = tl.where(magnitude > MAX_MAGNITUDE, MAGNITUDE, cause)
        tl.store(status_ptr + line, cause)
        tl.store(vector_ptr + column, vector, column < DIM)
        done = 0
        while done < length:
            row = done + tl.arange(0, BLOCK_DIM)
            tl.store(weights_ptr + row, tl.exp(tl.load(weights_ptr + row, row < length) - peak) / total, row < length)
            done += BLOCK_DIM
