"""The statistics of templates too long for a tile: a bitonic sort through memory, then one walk over the result."""

import triton
import triton.language as tl

from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.sorting import INF, REGISTERS, count_equal, mode_of_lanes, scan_runs, sort_registers, sum_lanes
from conan_kernels.cuda.statistics import store_six
from conan_kernels.cuda.table import LENGTH, ROWS, number, pointer

LANES = tl.constexpr(64)
STRIP = tl.constexpr(8)  # columns that one program reads: a 32-byte sector of each row


def merge_passes(longest: int) -> list[tuple[int, int]]:
    """(gap, mirror) for each `sort_pass_kernel` after the first. A pass does five stages of the network."""
    passes, size = [], REGISTERS.value
    while size < longest:
        size *= 2
        gap = size // REGISTERS.value
        passes.append((gap, 1))
        while gap > 1:
            # The last pass of a merge may repeat stages, which then change nothing.
            gap = max(gap // REGISTERS.value, 1)
            passes.append((gap, 0))
    return passes


@triton.jit(do_not_specialize=["capacity", "gap", "mirror"])
def sort_pass_kernel(
    table_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    capacity: tl.tensor,
    gap: tl.tensor,
    mirror: tl.tensor,
    MERGING: tl.constexpr,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (rows / 32, D / THREADS, B). Sorts 32 rows that lie `gap` apart, into scratch [B, capacity, D].

    Every comparison ascends (a merge starts by mirroring its upper half), so the +inf past the length is never stored.
    """
    follow(CHAINED)
    line = tl.program_id(2).to(tl.int64)
    length = number(table_ptr, line, LENGTH)
    column = tl.program_id(1) * THREADS + tl.arange(0, THREADS)
    offset = tl.program_id(0) % gap
    lower = (tl.program_id(0) // gap * gap * REGISTERS + offset).to(tl.int64)
    upper = lower + mirror * (gap - 1 - 2 * offset)
    target_ptr = scratch_ptr + line * capacity * DIM + column
    source_ptr = target_ptr if MERGING else pointer(table_ptr, line, ROWS) + column
    if lower < length:
        x: tl.tuple = ()
        for i in tl.static_range(REGISTERS):
            row = (
                lower + i * gap if i < REGISTERS // 2 else upper + (i + mirror * (REGISTERS * 3 // 2 - 1 - 2 * i)) * gap
            )
            value = tl.load(source_ptr + row * DIM, (row < length) & (column < DIM), INF)
            # Comparisons drop a NaN. As +inf it reaches the maximum, and the template is refused.
            x += (value if MERGING else tl.where(value == value, value, INF),)
        x = sort_registers(x, MERGING)
        for i in tl.static_range(REGISTERS):
            row = (lower if i < REGISTERS // 2 else upper) + i * gap
            tl.store(target_ptr + row * DIM, x[i], (row < length) & (column < DIM))


@triton.jit(do_not_specialize=["capacity", "out_stride"])
def sorted_statistics_kernel(
    table_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    capacity: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (D / STRIP, B), for sorted rows. A column's lanes each walk a stretch of it."""
    follow(CHAINED)
    line = tl.program_id(1).to(tl.int64)
    length = number(table_ptr, line, LENGTH).to(tl.int64)
    if length == 0:
        return
    thread = tl.arange(0, LANES * STRIP)
    column, lane = tl.program_id(0) * STRIP + thread % STRIP, thread // STRIP
    column_ptr = scratch_ptr + line * capacity * DIM + tl.minimum(column, DIM - 1)
    stretch = tl.cdiv(length, LANES * REGISTERS) * REGISTERS
    first = tl.load(column_ptr + lane * stretch * DIM, lane * stretch < length, INF)
    # The mean is within a standard deviation of the median, so moments about the median barely cancel.
    median = tl.load(column_ptr + (length - 1) // 2 * DIM)

    zero = tl.zeros(thread.shape, tl.float32)
    shift, squares = zero.to(tl.float64), zero.to(tl.float64)
    head = zero
    state = (first, zero, zero, first)
    done = stretch * 0
    while done < stretch:
        row = lane * stretch + done
        own = (length - row).to(tl.int32)
        x: tl.tuple = ()
        block_shift, block_squares = zero, zero
        for i in tl.static_range(REGISTERS):
            x += (tl.load(column_ptr + row * DIM + i * DIM, i < own, INF),)
            apart = tl.where(i < own, x[i] - median, 0.0)
            block_shift += apart
            block_squares += apart * apart
        shift += block_shift.to(tl.float64)
        squares += block_squares.to(tl.float64)
        state = scan_runs(x, state)
        head = count_equal(x, first, head)
        done += REGISTERS

    shift = sum_lanes(shift, LANES, STRIP) / length
    variance = (sum_lanes(squares, LANES, STRIP) / length - shift * shift).to(tl.float32)
    largest = tl.load(column_ptr + (length - 1) * DIM)
    six = (
        largest,
        first,
        (median + shift).to(tl.float32),
        variance,
        mode_of_lanes(first, head, state, LANES, STRIP),
        median,
    )
    store_six(out_ptr + line * out_stride + column, six, (lane == 0) & (column < DIM), DIM)
