"""The kernels that weigh and sum a template's rows, and the one that ends a batch.

They use an online softmax: one pass over the rows keeps a running maximum of the logits, and rescales its sums whenever
that rises. A weighted sum comes with its softmax *state*, the float32 fields below. A long template is pooled as many
segments, which fills the GPU and keeps float32 sums short, and `merge_kernel` then combines them by their states.
"""

import triton
import triton.language as tl

from conan_kernels import status
from conan_kernels.cuda.sorting import INF
from conan_kernels.cuda.table import (
    LENGTH,
    ROLE,
    ROWS,
    VECTOR,
    WEIGHTS,
    load_int,
    load_pointer,
    wait_for_previous_kernel,
)

MAX_LOGIT = tl.constexpr(0)
EXP_SUM = tl.constexpr(1)  # the sum of exp(logit - MAX_LOGIT)
WEIGHTED_NORM = tl.constexpr(2)  # `weigh_kernel` only: the weighted mean norm of what was summed
NORM_SUM = tl.constexpr(3)  # `weigh_kernel` only: the sum of the rows' norms, or -inf if one of them is zero
STATE_SIZE = tl.constexpr(4)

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
def _normalise(x: tl.tensor) -> tl.tuple:
    """Returns x / max(norm, MIN_NORM) and the norm, scaling first so that no square overflows."""
    scale = tl.maximum(tl.max(tl.abs(x)), MIN_NORM)
    x /= scale
    scaled_norm = tl.sqrt_rn(tl.sum(x * x))
    return x / tl.maximum(scaled_norm, tl.div_rn(MIN_NORM, scale)), scaled_norm * scale


@triton.jit(do_not_specialize=["segments"])
def weigh_kernel(
    table_ptr: tl.tensor,
    context_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    temperature: tl.tensor,
    segments: tl.tensor,
    DIM: tl.constexpr,
    UNIT_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes each entry's cosines, softmax and weighted sum [D]. The grid is (B,).

    It leaves the logits where the weights will be. Each context serves `segments` consecutive entries.
    """
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(0).to(tl.int64)
    length = load_int(table_ptr, entry, LENGTH)
    rows_ptr = load_pointer(table_ptr, entry, ROWS, 16 if DIM % 4 == 0 else 4)
    logits_ptr = load_pointer(table_ptr, entry, WEIGHTS)
    if length > 0:
        row = tl.arange(0, BLOCK_ROWS)[:, None]
        column = tl.arange(0, BLOCK_DIM)[None, :]
        context, _ = _normalise(tl.load(context_ptr + entry // segments * DIM + column, column < DIM, 0.0))
        max_logit = tl.full((1, 1), -INF, tl.float32)
        exp_sum, weighted_norm, norm_sum = tl.zeros_like(max_logit), tl.zeros_like(max_logit), tl.zeros_like(max_logit)
        pooled = tl.zeros_like(context)
        done = 0
        while done < length:
            present = done + row < length
            x = tl.load(rows_ptr + (done + row) * DIM + column, present & (column < DIM), 0.0)
            norm = tl.sqrt(tl.sum(x * x, 1, keep_dims=True))
            logits = tl.sum(x * context, 1, keep_dims=True) / (tl.maximum(norm, MIN_NORM) * temperature)
            tl.store(logits_ptr + done + row, logits, present)
            logits = tl.where(present, logits, -INF)
            new_max = tl.maximum(max_logit, tl.max(logits, 0, keep_dims=True))
            exps, rescale = tl.exp(logits - new_max), tl.exp(max_logit - new_max)
            exp_sum = exp_sum * rescale + tl.sum(exps, 0, keep_dims=True)
            if UNIT_ROWS:
                exps /= tl.maximum(norm, MIN_NORM)
            pooled = pooled * rescale + tl.sum(exps * x, 0, keep_dims=True)
            weighted_norm = weighted_norm * rescale + tl.sum(exps * norm, 0, keep_dims=True)
            norm_sum += tl.sum(tl.where(present & (norm <= MIN_NORM), -INF, norm), 0, keep_dims=True)
            max_logit = new_max
            done += BLOCK_ROWS
        tl.store(out_ptr + entry * DIM + column, pooled / exp_sum, column < DIM)
        field = tl.arange(0, STATE_SIZE)[None, :]
        state = tl.where(field == WEIGHTED_NORM, weighted_norm / exp_sum, norm_sum)
        state = tl.where(field == MAX_LOGIT, max_logit, tl.where(field == EXP_SUM, exp_sum, state))
        tl.store(state_ptr + entry * STATE_SIZE + field, state)


@triton.jit
def finish_kernel(
    table_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    pooled_ptr: tl.tensor,
    probed_ptr: tl.tensor,
    state_ptr: tl.tensor,
    status_ptr: tl.tensor,
    min_norm: tl.tensor,
    max_norm: tl.tensor,
    statistics_stride: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes the unit vector and the status, and turns the logits into weights. The grid is (B,)."""
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(0).to(tl.int64)
    length, role = load_int(table_ptr, entry, LENGTH), load_int(table_ptr, entry, ROLE)
    vector_ptr, weights_ptr = load_pointer(table_ptr, entry, VECTOR), load_pointer(table_ptr, entry, WEIGHTS)
    column = tl.arange(0, BLOCK_DIM)
    columns_ptr = statistics_ptr + entry * statistics_stride + column
    largest, smallest = tl.load(columns_ptr, column < DIM, 0.0), tl.load(columns_ptr + DIM, column < DIM, 0.0)
    mean = tl.load(columns_ptr + 2 * DIM, column < DIM, 0.0)
    pooled = tl.load(pooled_ptr + entry * DIM + column, column < DIM, 0.0)
    probed = tl.load(probed_ptr + entry * DIM + column, column < DIM, 0.0)
    state_ptr += entry * STATE_SIZE
    max_logit, exp_sum = tl.load(state_ptr + MAX_LOGIT), tl.load(state_ptr + EXP_SUM)
    weighted_norm = tl.load(state_ptr + WEIGHTED_NORM)
    mean_norm = tl.load(state_ptr + NORM_SUM) / length
    if length > 0:
        magnitude = tl.max(tl.where(mean == mean, tl.maximum(tl.abs(largest), tl.abs(smallest)), INF))
        vector, norm = _normalise(tl.where(role == 0, probed, pooled))
        survives = (tl.sqrt(tl.sum(pooled * pooled)) > weighted_norm * MIN_SURVIVAL) & (norm > MIN_NORM)
        cause = tl.where(survives, 0, CANCELLED)
        cause = tl.where(norm < INF, cause, OVERFLOW)
        cause = tl.where((mean_norm < min_norm) | (mean_norm > max_norm), ROW_NORM, cause)
        cause = tl.where(mean_norm < 0, ZERO_ROW, cause)
        cause = tl.where(magnitude > MIN_MAGNITUDE, cause, VANISHING)
        cause = tl.where(magnitude > MAX_MAGNITUDE, MAGNITUDE, cause)
        tl.store(status_ptr + entry, cause)
        tl.store(vector_ptr + column, vector, column < DIM)
        done = 0
        while done < length:
            row = done + tl.arange(0, BLOCK_DIM)
            logits = tl.load(weights_ptr + row, row < length)
            tl.store(weights_ptr + row, tl.exp(logits - max_logit) / exp_sum, row < length)
            done += BLOCK_DIM


@triton.jit(do_not_specialize=["segments", "out_stride"])
def merge_kernel(
    table_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    partial_states_ptr: tl.tensor,
    out_ptr: tl.tensor,
    state_ptr: tl.tensor,
    segments: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merges S segments' sums [B, S, H, D] and states in float64, into [B, H, D]. The grid is (D / BLOCK, H, B)."""
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(2).to(tl.int64)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    used = tl.cdiv(load_int(table_ptr, entry, LENGTH), SEGMENT)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    max_logit = tl.full((), -INF, tl.float32)
    exp_sum, weighted_norm, norm_sum = tl.zeros((), tl.float64), tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    pooled = tl.zeros((BLOCK,), tl.float64)
    done = 0
    while done < used:
        segment = done + tl.arange(0, 32)
        present = segment < used
        index = (entry * segments + segment) * heads + head
        max_logits = tl.load(partial_states_ptr + index * STATE_SIZE + MAX_LOGIT, present, -INF)
        new_max = tl.maximum(max_logit, tl.max(max_logits))
        exps = tl.load(partial_states_ptr + index * STATE_SIZE + EXP_SUM, present, 0.0) * tl.exp(max_logits - new_max)
        exps = exps.to(tl.float64)
        rescale = tl.exp(max_logit - new_max).to(tl.float64)
        block_ptr = partials_ptr + index[:, None] * DIM + column[None, :]
        partials = tl.load(block_ptr, present[:, None] & (column < DIM)[None, :], 0.0)
        pooled = pooled * rescale + tl.sum(exps[:, None] * partials, 0)
        exp_sum = exp_sum * rescale + tl.sum(exps)
        weighted_norm = weighted_norm * rescale + tl.sum(
            exps * tl.load(partial_states_ptr + index * STATE_SIZE + WEIGHTED_NORM, present, 0.0)
        )
        norm_sum += tl.sum(tl.load(partial_states_ptr + index * STATE_SIZE + NORM_SUM, present, 0.0).to(tl.float64))
        max_logit = new_max
        done += 32
    tl.store(out_ptr + entry * out_stride + head * DIM + column, pooled / exp_sum, column < DIM)
    if tl.program_id(0) == 0:
        state_ptr += (entry * heads + head) * STATE_SIZE
        tl.store(state_ptr + MAX_LOGIT, max_logit)
        tl.store(state_ptr + EXP_SUM, exp_sum)
        tl.store(state_ptr + WEIGHTED_NORM, weighted_norm / exp_sum)
        tl.store(state_ptr + NORM_SUM, norm_sum)
