"""The tasks that read a template's rows and set its status.

A `summarise` or `weigh` task handles one segment, and leaves a partial (see `pooling`). An atomic counter tells each
task whether it is its template's last to end, and that one merges the partials, always in the same order.
"""

import math
from typing import Any

from conan_kernels.cpu import pooling
from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.pooling import MAX_ABS, NORM_SUM, RESCALE, SEGMENT, safe_norm
from conan_kernels.cpu.rows import ADDRESS, IS_HALF
from conan_kernels.cpu.simd import Pointer, at, floats_at, fma, int32s_at, int64s_at, load, splat, store, widen
from conan_kernels.cpu.statistics import column_statistics
from conan_kernels.cpu.threads import atomic_fetch_add
from conan_kernels.status import MAX_MAGNITUDE, MIN_NORM, MIN_SURVIVAL, Cause


@kernel
def _locate(job: Any, model: Any, segment: int, worker: int) -> tuple[int, int, int, int, Pointer, Pointer, Pointer]:
    """Returns a segment's template, its index there, and that template's segment count, length and pointers."""
    template = int64s_at(job.segment_templates)[segment]
    first = int64s_at(job.first_segments)[template]
    offset = int64s_at(job.offsets)[template]
    length = int64s_at(job.offsets)[template + 1] - offset
    segments = (length + SEGMENT - 1) // SEGMENT
    state = at(floats_at(job.state), int64s_at(job.state_rows)[template] * model.stride)
    partials = at(floats_at(job.partials), (worker if segments == 1 else job.workers + first) * model.partial_size)
    return template, segment - first, segments, length, state, partials, at(floats_at(job.weights), offset)


@kernel
def _rows(job: Any, template: int) -> tuple[Pointer, int]:
    """Returns a template's rows, and 1 if they are float16. Two such values count as one float32 in an offset."""
    table = int64s_at(job.row_table)
    return floats_at(table[2 * template + ADDRESS]), table[2 * template + IS_HALF]


@kernel
def _read_segment(
    rows: Pointer, is_half: int, length: int, dim: int, index: int, workspace: Pointer
) -> tuple[int, Pointer]:
    """Returns a segment's length and float32 rows. float16 rows are widened into the workspace, after the logits."""
    count = min(length - index * SEGMENT, SEGMENT)
    start = at(rows, index * SEGMENT * dim >> is_half)
    return count, widen(start, LANES // 2, count * dim // LANES, at(workspace, SEGMENT)) if is_half else start


@kernel
def _is_last(job: Any, template: int, segments: int) -> bool:
    return segments == 1 or bool((atomic_fetch_add(job.segments_done + 8 * template) + 1) % segments == 0)


@kernel
def _refuse(job: Any, template: int, cause: int) -> None:
    """Sets a status, keeping the cause that `Cause` lists first. Only the probe layer's overflow is found late."""
    status = int32s_at(job.status)
    if status[template] == 0 or status[template] == Cause.CANCELLED.value:
        status[template] = cause


@kernel
def summarise(job: Any, model: Any, segment: int, worker: int, workspace: Pointer) -> None:
    """Pools a segment for attention, and computes its part of the statistics. It leaves row norms in `weights`."""
    template, index, segments, length, state, partials, weights = _locate(job, model, segment, worker)
    rows, is_half = _rows(job, template)
    dim, heads = model.dim, model.heads
    role = int32s_at(job.roles)[template]
    count, segment_rows = _read_segment(rows, is_half, length, dim, index, workspace)
    partial = at(partials, index * model.partial_size)
    norms = at(weights, index * SEGMENT)

    partial[dim + MAX_ABS] = pooling.row_norms(segment_rows, count, dim, norms)
    norm_sum = 0.0
    for i in range(count):
        norm_sum += norms[i] if norms[i] > MIN_NORM else -math.inf  # a zero row shows in the sum's sign
    partial[dim + NORM_SUM] = norm_sum
    for head in range(heads):
        head_partial = at(partial, head * (dim + LANES))
        pooling.dot_rows(segment_rows, count, dim, at(floats_at(model.queries), (role * heads + head) * dim), workspace)
        pooling.exponentiate(workspace, count, at(head_partial, dim))
        pooling.sum_rows(segment_rows, count, dim, workspace, head_partial)
    # Sorts are split by column. Rounding up gives them to the earlier tasks, so that no thread starts one last.
    vectors = dim // LANES
    first = (index * vectors + segments - 1) // segments
    stop = ((index + 1) * vectors + segments - 1) // segments
    offsets = int64s_at(model.statistic_offsets)
    column_statistics(rows, length, dim, is_half, first * LANES, stop * LANES, state, offsets, workspace)
    if not _is_last(job, template, segments):
        return

    largest = norm_sum = 0.0
    for i in range(segments):
        scalars = at(partials, i * model.partial_size + dim)
        norm_sum += scalars[NORM_SUM]
        largest = max(largest, scalars[MAX_ABS]) if scalars[MAX_ABS] <= MAX_MAGNITUDE else math.inf
    if largest > MAX_MAGNITUDE:
        _refuse(job, template, Cause.MAGNITUDE.value)
    elif largest <= model.min_magnitude:
        _refuse(job, template, Cause.VANISHING.value)
    elif not model.min_norm <= norm_sum / length <= model.max_norm:
        _refuse(job, template, Cause.ZERO_ROW.value if norm_sum < 0 else Cause.ROW_NORM.value)
    token = at(floats_at(model.tokens), role * dim)
    for head in range(heads):
        pooled = at(state, model.pooled + head * dim)
        logit = floats_at(model.token_logits)[role * heads + head]
        head_partials = at(partials, head * (dim + LANES))
        token_weight = pooling.merge_partials(head_partials, segments, model.partial_size, dim, float(logit), pooled)
        for column in range(0, dim, LANES):
            store(pooled, column, fma(load(token, column), splat(token_weight), load(pooled, column)))


@kernel
def weigh(job: Any, model: Any, step: Any, segment: int, worker: int, workspace: Pointer) -> None:
    """Turns the context at `step.source` into the rows' weights, and puts the weighted sum at `step.target`."""
    template, index, segments, length, state, partials, weights = _locate(job, model, segment, worker)
    rows, is_half = _rows(job, template)
    dim = model.dim
    count, segment_rows = _read_segment(rows, is_half, length, dim, index, workspace)
    partial = at(partials, index * model.partial_size)
    segment_weights = at(weights, index * SEGMENT)

    context_norm = safe_norm(at(state, step.source), dim)
    pooling.scale_into(at(state, step.source), dim, 1 / max(context_norm, MIN_NORM), partial)
    pooling.dot_rows(segment_rows, count, dim, partial, workspace)
    for i in range(count):
        workspace[i] /= max(segment_weights[i], MIN_NORM) * model.temperature
    pooling.exponentiate(workspace, count, at(partial, dim))
    norm_sum = 0.0
    for i in range(count):
        norm, segment_weights[i] = segment_weights[i], workspace[i]
        if model.pool_unit_rows:
            workspace[i] /= max(norm, MIN_NORM)
        norm_sum += workspace[i] * norm
    partial[dim + NORM_SUM] = norm_sum
    pooling.sum_rows(segment_rows, count, dim, workspace, partial)
    if not _is_last(job, template, segments):
        return

    pooling.merge_partials(partials, segments, model.partial_size, dim, -math.inf, at(state, step.target))
    norm_sum = 0.0
    for other in range(segments):
        scalars = at(partials, other * model.partial_size + dim)
        factor = scalars[RESCALE]
        norm_sum += factor * scalars[NORM_SUM]
        for i in range(other * SEGMENT, min((other + 1) * SEGMENT, length)):
            weights[i] *= factor
    if not math.isfinite(context_norm):
        _refuse(job, template, Cause.OVERFLOW.value)
    elif safe_norm(at(state, step.target), dim) <= MIN_SURVIVAL * norm_sum:
        _refuse(job, template, Cause.CANCELLED.value)


@kernel
def finish(job: Any, model: Any, step: Any, template: int) -> None:
    """Normalises a gallery template's sum at `step.source`, or a probe's at `step.target`. A refused one gets zeros."""
    dim = model.dim
    offset = step.source if int32s_at(job.roles)[template] else step.target
    pooled = at(floats_at(job.state), int64s_at(job.state_rows)[template] * model.stride + offset)
    out = at(floats_at(job.vectors), template * dim)
    norm = safe_norm(pooled, dim)
    if not math.isfinite(norm):
        _refuse(job, template, Cause.OVERFLOW.value)
    elif norm <= MIN_NORM:
        _refuse(job, template, Cause.CANCELLED.value)
    if int32s_at(job.status)[template] == 0:
        pooling.scale_into(pooled, dim, 1 / norm, out)
        return
    for column in range(dim):
        out[column] = 0
    for i in range(int64s_at(job.offsets)[template], int64s_at(job.offsets)[template + 1]):
        floats_at(job.weights)[i] = 0
