"""The tasks that read rows, and the status. Each takes one piece, and a template's last to end merges them all."""

from __future__ import annotations

import math
from typing import Any

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.pooling import (
    MASS,
    NORMS,
    PEAK,
    PIECE,
    dot_rows,
    exponentiate,
    measure_rows,
    merge_partials,
    scale_into,
    scaled_norm,
    sum_rows,
)
from conan_kernels.cpu.simd import Pointer, at, floats_at, fma, ints_at, load, longs_at, splat, store, widen
from conan_kernels.cpu.statistics import describe_columns
from conan_kernels.cpu.threads import count_up
from conan_kernels.status import MAX_MAGNITUDE, MIN_NORM, MIN_SURVIVAL, Cause

_MAGNITUDE, _VANISHING, _ROW_NORM = int(Cause.MAGNITUDE), int(Cause.VANISHING), int(Cause.ROW_NORM)
_ZERO_ROW, _OVERFLOW, _CANCELLED = int(Cause.ZERO_ROW), int(Cause.OVERFLOW), int(Cause.CANCELLED)


@kernel
def _locate(
    job: Any, model: Any, piece: int, worker: int
) -> tuple[int, int, int, int, Pointer, Pointer, Pointer, Pointer]:
    """The piece's template, its place among that one's pieces, their number, and the template's length and memory."""
    template = longs_at(job.owners)[piece]
    first = longs_at(job.first_pieces)[template]
    offset = longs_at(job.offsets)[template]
    length = longs_at(job.offsets)[template + 1] - offset
    pieces = (length + PIECE - 1) // PIECE
    rows = at(floats_at(job.rows), longs_at(job.starts)[template] * model.dim >> job.is_half)
    state = at(floats_at(job.state), longs_at(job.slots)[template] * model.stride)
    partials = at(floats_at(job.partials), (worker if pieces == 1 else job.workers + first) * model.partial_size)
    return template, piece - first, pieces, length, rows, state, partials, at(floats_at(job.weights), offset)


@kernel
def _piece(job: Any, rows: Pointer, length: int, dim: int, index: int, workspace: Pointer) -> tuple[int, Pointer]:
    """A piece's length, and its rows as float32. Those that were float16 follow its logits in the workspace."""
    count, own = min(length - index * PIECE, PIECE), at(rows, index * PIECE * dim >> job.is_half)
    return count, widen(own, LANES // 2, count * dim // LANES, at(workspace, PIECE)) if job.is_half else own


@kernel
def _is_last(job: Any, template: int, pieces: int) -> bool:
    return pieces == 1 or bool((count_up(job.arrivals + 8 * template) + 1) % pieces == 0)


@kernel
def _refuse(job: Any, template: int, cause: int) -> None:
    """Keeps the cause that `Cause` lists first. Causes are found in that order, except the probe layer's overflow."""
    status = ints_at(job.status)
    if status[template] == 0 or status[template] == _CANCELLED:
        status[template] = cause


@kernel
def summarise(job: Any, model: Any, piece: int, worker: int, workspace: Pointer) -> None:
    """Attention over the piece's rows, and the statistics of its share of the columns. Row norms wait in `weights`."""
    template, index, pieces, length, rows, state, partials, weights = _locate(job, model, piece, worker)
    dim, heads, role = model.dim, model.heads, ints_at(job.roles)[template]
    count, own_rows = _piece(job, rows, length, dim, index, workspace)
    partial, norms = at(partials, index * model.partial_size), at(weights, index * PIECE)

    partial[dim + PEAK] = measure_rows(own_rows, count, dim, norms)
    total = 0.0
    for i in range(count):
        total += norms[i] if norms[i] > MIN_NORM else -math.inf  # a zero row shows in the sum's sign
    partial[dim + NORMS] = total
    for head in range(heads):
        of_head = at(partial, head * (dim + LANES))
        dot_rows(own_rows, count, dim, at(floats_at(model.queries), (role * heads + head) * dim), workspace)
        exponentiate(workspace, count, at(of_head, dim))
        sum_rows(own_rows, count, dim, workspace, of_head)
    # Rounding up gives a long template's columns to its earlier pieces, so that no thread starts a sort last.
    strips = dim // LANES
    first, stop = (index * strips + pieces - 1) // pieces, ((index + 1) * strips + pieces - 1) // pieces
    places = longs_at(model.places)
    describe_columns(rows, length, dim, job.is_half, first * LANES, stop * LANES, state, places, workspace)
    if not _is_last(job, template, pieces):
        return

    peak = total = 0.0
    for i in range(pieces):
        scalars = at(partials, i * model.partial_size + dim)
        total += scalars[NORMS]
        peak = max(peak, scalars[PEAK]) if scalars[PEAK] <= MAX_MAGNITUDE else math.inf
    if peak > MAX_MAGNITUDE:
        _refuse(job, template, _MAGNITUDE)
    elif peak <= model.least_peak:
        _refuse(job, template, _VANISHING)
    elif not model.least_norm <= total / length <= model.most_norm:
        _refuse(job, template, _ZERO_ROW if total < 0 else _ROW_NORM)
    token = at(floats_at(model.tokens), role * dim)
    for head in range(heads):
        pooled, logit = at(state, model.pooled + head * dim), floats_at(model.token_logits)[role * heads + head]
        share = merge_partials(
            at(partials, head * (dim + LANES)), pieces, model.partial_size, dim, float(logit), pooled
        )
        for column in range(0, dim, LANES):
            store(pooled, column, fma(load(token, column), splat(share), load(pooled, column)))


@kernel
def weigh(job: Any, model: Any, step: Any, piece: int, worker: int, workspace: Pointer) -> None:
    """From the context at `step.source` to the weights, and their sum of the rows at `step.target`."""
    template, index, pieces, length, rows, state, partials, weights = _locate(job, model, piece, worker)
    dim = model.dim
    count, own_rows = _piece(job, rows, length, dim, index, workspace)
    partial, own_weights = at(partials, index * model.partial_size), at(weights, index * PIECE)

    context_norm = scaled_norm(at(state, step.source), dim)
    scale_into(at(state, step.source), dim, 1 / max(context_norm, MIN_NORM), partial)
    dot_rows(own_rows, count, dim, partial, workspace)
    for i in range(count):
        workspace[i] /= max(own_weights[i], MIN_NORM) * model.temperature
    exponentiate(workspace, count, at(partial, dim))
    total = 0.0
    for i in range(count):
        norm, own_weights[i] = own_weights[i], workspace[i]
        if model.pool_unit_rows:
            workspace[i] /= max(norm, MIN_NORM)
        total += workspace[i] * norm
    partial[dim + NORMS] = total
    sum_rows(own_rows, count, dim, workspace, partial)
    if not _is_last(job, template, pieces):
        return

    merge_partials(partials, pieces, model.partial_size, dim, -math.inf, at(state, step.target))
    total = 0.0
    for other in range(pieces):
        scalars = at(partials, other * model.partial_size + dim)
        factor = scalars[MASS]
        total += factor * scalars[NORMS]
        for i in range(other * PIECE, min((other + 1) * PIECE, length)):
            weights[i] *= factor
    if not math.isfinite(context_norm):
        _refuse(job, template, _OVERFLOW)
    elif scaled_norm(at(state, step.target), dim) <= MIN_SURVIVAL * total:
        _refuse(job, template, _CANCELLED)


@kernel
def finish(job: Any, model: Any, step: Any, template: int) -> None:
    """Normalises a gallery template's sum at `step.source`, or a probe's at `step.target`. A refused one gets zeros."""
    dim, place = model.dim, step.source if ints_at(job.roles)[template] else step.target
    pooled = at(floats_at(job.state), longs_at(job.slots)[template] * model.stride + place)
    out, norm = at(floats_at(job.vectors), template * dim), scaled_norm(pooled, dim)
    if not math.isfinite(norm):
        _refuse(job, template, _OVERFLOW)
    elif norm <= MIN_NORM:
        _refuse(job, template, _CANCELLED)
    if ints_at(job.status)[template] == 0:
        scale_into(pooled, dim, 1 / norm, out)
        return
    for column in range(dim):
        out[column] = 0
    for i in range(longs_at(job.offsets)[template], longs_at(job.offsets)[template + 1]):
        floats_at(job.weights)[i] = 0
