"""The six statistics, from one sort."""

from __future__ import annotations

from typing import Any

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.simd import Pointer, add_exactly, at, fma, load, splat, store, where_less
from conan_kernels.cpu.sorting import sort_columns

_RUN = 16
"""The terms that are summed plainly, before they join a compensated sum."""


@kernel
def describe_columns(
    rows: Pointer,
    count: int,
    dim: int,
    is_half: int,
    first: int,
    stop: int,
    out: Pointer,
    places: Any,
    scratch: Pointer,
) -> None:
    """Statistic s of columns first..stop of `rows` [count, dim] goes to `out[places[s] + column]`."""
    zero, one, share = splat(0), splat(1), splat(1 / count)
    for column in range(first, stop, LANES):
        sort_columns(at(rows, column >> is_half), dim >> is_half, count, is_half, scratch)
        least, median = load(scratch, 0), load(scratch, (count - 1) // 2 * LANES)
        mode = previous = least
        run = longest = total = total_lost = squares = squares_lost = zero
        for start in range(0, count, _RUN):
            some = some_squares = zero
            for i in range(start, min(start + _RUN, count)):
                value = load(scratch, i * LANES)
                run = where_less(previous, value, one, run + one)
                mode = where_less(longest, run, value, mode)
                longest = where_less(longest, run, run, longest)
                previous = value
                # The median is within one deviation of the mean, so moments about it lose at most a bit.
                value -= median
                some += value
                some_squares = fma(value, value, some_squares)
            total, total_lost = add_exactly(total, total_lost, some)
            squares, squares_lost = add_exactly(squares, squares_lost, some_squares)
        shift = total * share
        variance = squares * share - shift * shift
        store(out, places[0] + column, previous)
        store(out, places[1] + column, least)
        store(out, places[2] + column, median + shift)
        store(out, places[3] + column, where_less(variance, zero, zero, variance))
        store(out, places[4] + column, mode)
        store(out, places[5] + column, median)
