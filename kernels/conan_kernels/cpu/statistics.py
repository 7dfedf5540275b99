"""The six statistics of each column, from one sort and one pass over the sorted values."""

from typing import Any

from conan_kernels.cpu.compiler import LANES, kernel
from conan_kernels.cpu.simd import Pointer, at, fma, kahan_add, load, splat, store, where_less
from conan_kernels.cpu.sorting import sort_columns

_SUM_BLOCK = 16  # terms that are summed plainly before they are added to a compensated sum


@kernel
def column_statistics(
    rows: Pointer,
    count: int,
    dim: int,
    is_half: int,
    first: int,
    stop: int,
    out: Pointer,
    out_offsets: Any,
    scratch: Pointer,
) -> None:
    """Writes statistic s of columns first..stop of `rows` [count, dim] to `out[out_offsets[s] + column]`."""
    zero, one, inverse_count = splat(0), splat(1), splat(1 / count)
    for column in range(first, stop, LANES):
        sort_columns(at(rows, column >> is_half), dim >> is_half, count, is_half, scratch)
        minimum = load(scratch, 0)
        median = load(scratch, (count - 1) // 2 * LANES)
        mode = previous = minimum
        run_length = longest_run = total = total_error = squares = squares_error = zero
        for start in range(0, count, _SUM_BLOCK):
            block_total = block_squares = zero
            for i in range(start, min(start + _SUM_BLOCK, count)):
                value = load(scratch, i * LANES)
                run_length = where_less(previous, value, one, run_length + one)
                mode = where_less(longest_run, run_length, value, mode)
                longest_run = where_less(longest_run, run_length, run_length, longest_run)
                previous = value
                # The median is within a standard deviation of the mean, so moments about it lose at most one bit.
                value -= median
                block_total += value
                block_squares = fma(value, value, block_squares)
            total, total_error = kahan_add(total, total_error, block_total)
            squares, squares_error = kahan_add(squares, squares_error, block_squares)
        shift = total * inverse_count
        variance = squares * inverse_count - shift * shift
        store(out, out_offsets[0] + column, previous)
        store(out, out_offsets[1] + column, minimum)
        store(out, out_offsets[2] + column, median + shift)
        store(out, out_offsets[3] + column, where_less(variance, zero, zero, variance))
        store(out, out_offsets[4] + column, mode)
        store(out, out_offsets[5] + column, median)
