"""Softmax-weighted sums of rows, for attention and for the final vector.

A template is split into segments, so that threads can share a long one and no float32 sum has many terms. As in an
online softmax, each segment subtracts its own largest logit, and `merge_partials` rescales the results to a common one.
A segment's result is a *partial*: its unnormalised weighted sum [dim], followed by the scalars below.
"""

import math

import numpy as np

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.simd import Pointer, at, fma, kahan_add, load, max_abs, reduce_max_abs, reduce_sum, splat, store

SEGMENT = 128
"""The largest number of rows in a segment."""
MAX_LOGIT, EXP_SUM, NORM_SUM, MAX_ABS = range(4)
"""A partial's scalars: its largest logit, the sum of exp(logit - that), a sum of row norms, its largest magnitude."""
RESCALE = EXP_SUM  # where `merge_partials` leaves the factor that it gave the segment

_SUM_BLOCK = 16  # rows that are summed in registers before they are added to the total
_MIN_EXPONENT = -60.0  # smaller exponents would lead to subnormal products, which are slow


@kernel
def row_norms(rows: Pointer, count: int, dim: int, norms: Pointer) -> float:
    """Writes each row's norm, and returns the largest magnitude, or NaN if there is one."""
    largest = splat(0)
    for i in range(count):
        squares = splat(0)
        for column in range(i * dim, (i + 1) * dim, LANES):
            value = load(rows, column)
            largest = max_abs(largest, value)
            squares = fma(value, value, squares)
        norms[i] = math.sqrt(reduce_sum(squares))
    return float(reduce_max_abs(largest))


@kernel
def safe_norm(values: Pointer, dim: int) -> float:
    """Returns the L2 norm, scaling first so that no square overflows. It is finite only if all the values are."""
    largest = squares = splat(0)
    for column in range(0, dim, LANES):
        largest = max_abs(largest, load(values, column))
    scale = np.float32(1 / min(max(reduce_max_abs(largest), 1e-30), 1e30))
    for column in range(0, dim, LANES):
        value = load(values, column) * splat(scale)
        squares = fma(value, value, squares)
    return float(math.sqrt(np.float64(reduce_sum(squares))) / scale)


@kernel
def scale_into(values: Pointer, dim: int, factor: float, out: Pointer) -> None:
    for column in range(0, dim, LANES):
        store(out, column, load(values, column) * splat(factor))


@kernel
def dot_rows(rows: Pointer, count: int, dim: int, query: Pointer, out: Pointer) -> None:
    """Computes `out` = rows @ query, four rows at a time. `out` needs room for `count` rounded up to 4."""
    last = count - 1
    for i in range(0, count, 4):
        row0, row1 = at(rows, i * dim), at(rows, min(i + 1, last) * dim)
        row2, row3 = at(rows, min(i + 2, last) * dim), at(rows, min(i + 3, last) * dim)
        sum0 = sum1 = sum2 = sum3 = splat(0)
        for column in range(0, dim, LANES):
            factor = load(query, column)
            sum0, sum1 = fma(load(row0, column), factor, sum0), fma(load(row1, column), factor, sum1)
            sum2, sum3 = fma(load(row2, column), factor, sum2), fma(load(row3, column), factor, sum3)
        out[i], out[i + 1], out[i + 2], out[i + 3] = (
            reduce_sum(sum0),
            reduce_sum(sum1),
            reduce_sum(sum2),
            reduce_sum(sum3),
        )


@kernel
def shifted_exp(logit: float, max_logit: float) -> float:
    """Returns exp(logit - max_logit), or 0 where that is negligible."""
    exponent = np.float32(logit - max_logit)
    return 0.0 if exponent < _MIN_EXPONENT else math.exp(exponent)


@kernel
def exponentiate(logits: Pointer, count: int, scalars: Pointer) -> None:
    """Replaces `logits` by exp(logit - the largest), and writes MAX_LOGIT and EXP_SUM to `scalars`."""
    max_logit = logits[0]
    exp_sum = 0.0
    for i in range(count):
        max_logit = max(max_logit, logits[i])
    for i in range(count):
        logits[i] = shifted_exp(logits[i], max_logit)
        exp_sum += logits[i]
    scalars[MAX_LOGIT], scalars[EXP_SUM] = max_logit, exp_sum


@kernel
def sum_rows(rows: Pointer, count: int, dim: int, factors: Pointer, out: Pointer) -> None:
    """Computes `out` [dim] = factors @ rows, four vectors of columns at a time."""
    last = dim - LANES
    for start in range(0, count, _SUM_BLOCK):
        for column0 in range(0, dim, 4 * LANES):
            # Past the last vector, that one is repeated: it is stored again with the same value.
            column1, column2 = min(column0 + LANES, last), min(column0 + 2 * LANES, last)
            column3 = min(column0 + 3 * LANES, last)
            sum0 = sum1 = sum2 = sum3 = splat(0)
            for i in range(start, min(start + _SUM_BLOCK, count)):
                row = at(rows, i * dim)
                factor = splat(factors[i])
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
def merge_partials(partials: Pointer, count: int, stride: int, dim: int, extra_logit: float, out: Pointer) -> float:
    """Merges `count` partials into the softmax-weighted sum `out` [dim], and writes each one's RESCALE.

    The softmax is over the rows and `extra_logit`, whose weight is returned.
    """
    max_logit = extra_logit
    for segment in range(count):
        max_logit = max(max_logit, partials[segment * stride + dim + MAX_LOGIT])
    extra = exp_sum = shifted_exp(extra_logit, max_logit)
    for segment in range(count):
        scalars = at(partials, segment * stride + dim)
        exp_sum += scalars[EXP_SUM] * shifted_exp(scalars[MAX_LOGIT], max_logit)
    for segment in range(count):
        scalars = at(partials, segment * stride + dim)
        scalars[RESCALE] = shifted_exp(scalars[MAX_LOGIT], max_logit) / exp_sum
    for column in range(0, dim, LANES):
        total = load(partials, column) * splat(partials[dim + RESCALE])
        error = splat(0)
        for segment in range(1, count):
            partial = at(partials, segment * stride)
            total, error = kahan_add(total, error, load(partial, column) * splat(partial[dim + RESCALE]))
        store(out, column, total)
    return extra / exp_sum
