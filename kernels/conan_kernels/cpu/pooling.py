"""Softmax-weighted sums of rows, for attention and for the final vector.

A template is pooled in pieces, so that threads can share a long one and no float32 sum grows long. Each piece leaves a
*partial*: its unnormalised sum [dim], then the scalars named below.
"""

from __future__ import annotations

import math

import numpy as np

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.simd import (
    Pointer,
    add_exactly,
    at,
    fma,
    lane_peak,
    lane_sum,
    larger_magnitude,
    load,
    splat,
    store,
)

PIECE = 128
"""The most rows in a piece."""
TOP, MASS, NORMS, PEAK = range(4)
"""After a partial's sum: its largest logit, the sum of exp(logit - top), a sum of row norms, the largest magnitude."""

_RUN = 16
_NEGLIGIBLE = -60.0  # smaller exponents would lead to subnormal products, which are slow


@kernel
def measure_rows(rows: Pointer, count: int, dim: int, norms: Pointer) -> float:
    """Writes each row's norm, and returns the largest magnitude, or NaN if there is one."""
    peak = splat(0)
    for i in range(count):
        squares = splat(0)
        for column in range(i * dim, (i + 1) * dim, LANES):
            value = load(rows, column)
            peak = larger_magnitude(peak, value)
            squares = fma(value, value, squares)
        norms[i] = math.sqrt(lane_sum(squares))
    return float(lane_peak(peak))


@kernel
def scaled_norm(values: Pointer, dim: int) -> float:
    """The norm of any finite values, whose squares may overflow. It isn't finite if one of them isn't."""
    peak = squares = splat(0)
    for column in range(0, dim, LANES):
        peak = larger_magnitude(peak, load(values, column))
    scale = np.float32(1 / min(max(lane_peak(peak), 1e-30), 1e30))
    for column in range(0, dim, LANES):
        value = load(values, column) * splat(scale)
        squares = fma(value, value, squares)
    return float(math.sqrt(np.float64(lane_sum(squares))) / scale)


@kernel
def scale_into(values: Pointer, dim: int, factor: float, out: Pointer) -> None:
    for column in range(0, dim, LANES):
        store(out, column, load(values, column) * splat(factor))


@kernel
def dot_rows(rows: Pointer, count: int, dim: int, query: Pointer, out: Pointer) -> None:
    """`out` [count, rounded up to 4] = rows @ query."""
    last = count - 1
    for i in range(0, count, 4):
        row0, row1 = at(rows, i * dim), at(rows, min(i + 1, last) * dim)
        row2, row3 = at(rows, min(i + 2, last) * dim), at(rows, min(i + 3, last) * dim)
        sum0 = sum1 = sum2 = sum3 = splat(0)
        for column in range(0, dim, LANES):
            factor = load(query, column)
            sum0, sum1 = fma(load(row0, column), factor, sum0), fma(load(row1, column), factor, sum1)
            sum2, sum3 = fma(load(row2, column), factor, sum2), fma(load(row3, column), factor, sum3)
        out[i], out[i + 1], out[i + 2], out[i + 3] = lane_sum(sum0), lane_sum(sum1), lane_sum(sum2), lane_sum(sum3)


@kernel
def decay(logit: float, top: float) -> float:
    """exp(logit - top), for logit <= top."""
    gap = np.float32(logit - top)
    return 0.0 if gap < _NEGLIGIBLE else math.exp(gap)


@kernel
def exponentiate(logits: Pointer, count: int, scalars: Pointer) -> None:
    """Turns `logits` into exp(logit - top), and writes TOP and MASS."""
    top, mass = logits[0], 0.0
    for i in range(count):
        top = max(top, logits[i])
    for i in range(count):
        logits[i] = decay(logits[i], top)
        mass += logits[i]
    scalars[TOP], scalars[MASS] = top, mass


@kernel
def sum_rows(rows: Pointer, count: int, dim: int, factors: Pointer, out: Pointer) -> None:
    """`out` [dim] = factors @ rows."""
    last = dim - LANES
    for start in range(0, count, _RUN):
        for column0 in range(0, dim, 4 * LANES):
            # Past the last vector, that one is repeated: it is stored again with the same value.
            column1, column2 = min(column0 + LANES, last), min(column0 + 2 * LANES, last)
            column3 = min(column0 + 3 * LANES, last)
            sum0 = sum1 = sum2 = sum3 = splat(0)
            for i in range(start, min(start + _RUN, count)):
                row, factor = at(rows, i * dim), splat(factors[i])
                sum0, sum1 = fma(load(row, column0), factor, sum0), fma(load(row, column1), factor, sum1)
                sum2, sum3 = fma(load(row, column2), factor, sum2), fma(load(row, column3), factor, sum3)
            if start:
                sum0, sum1 = sum0 + load(out, column0), sum1 + load(out, column1)
                sum2, sum3 = sum2 + load(out, column2), sum3 + load(out, column3)
            store(out, column0, sum0)
            store(out, column1, sum1)
            store(out, column2, sum2)
            store(out, column3, sum3)


@kernel
def merge_partials(partials: Pointer, count: int, stride: int, dim: int, other_logit: float, out: Pointer) -> float:
    """Writes the softmax-weighted sum to `out` [dim], and replaces each MASS by the factor that its piece got.

    The softmax is over the rows and `other_logit`, whose weight is returned.
    """
    top = other_logit
    for piece in range(count):
        top = max(top, partials[piece * stride + dim + TOP])
    other = mass = decay(other_logit, top)
    for piece in range(count):
        scalars = at(partials, piece * stride + dim)
        mass += scalars[MASS] * decay(scalars[TOP], top)
    for piece in range(count):
        scalars = at(partials, piece * stride + dim)
        scalars[MASS] = decay(scalars[TOP], top) / mass
    for column in range(0, dim, LANES):
        total, lost = load(partials, column) * splat(partials[dim + MASS]), splat(0)
        for piece in range(1, count):
            partial = at(partials, piece * stride)
            total, lost = add_exactly(total, lost, load(partial, column) * splat(partial[dim + MASS]))
        store(out, column, total)
    return other / mass
