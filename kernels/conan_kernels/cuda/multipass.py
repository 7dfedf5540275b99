"""The statistics of templates that are too long to sort in registers.

A bitonic sort runs through global memory, one launch for each pass. In a pass, each thread loads 32 rows of one column,
runs five stages of the network in registers, and stores them. One more kernel then scans the sorted columns.
"""

import triton
import triton.language as tl

from conan_kernels.cuda.sorting import INF, REGISTERS, count_equal, mode_of_lanes, scan_runs, sort_registers, sum_lanes
from conan_kernels.cuda.statistics import store_statistics
from conan_kernels.cuda.table import LENGTH, ROWS, load_int, load_pointer, wait_for_previous_kernel

LANES = tl.constexpr(64)
BLOCK_COLUMNS = tl.constexpr(8)  # columns that one program reads: a 32-byte sector of each row


def merge_passes(longest: int) -> list[tuple[int, int]]:
    """Returns (gap, mirror) for each launch of `sort_pass_kernel` after the first."""
    passes = []
    size = REGISTERS.value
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
    PDL: tl.constexpr,
) -> None:
    """Sorts groups of 32 rows, `gap` apart, into scratch [B, capacity, D]. The grid is (rows / 32, D / THREADS, B).

    Every comparator ascends (a merge starts by mirroring its upper half), so the +inf past the length is never stored.
    """
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(2).to(tl.int64)
    length = load_int(table_ptr, entry, LENGTH)
    column = tl.program_id(1) * THREADS + tl.arange(0, THREADS)
    offset = tl.program_id(0) % gap
    lower = (tl.program_id(0) // gap * gap * REGISTERS + offset).to(tl.int64)
    upper = lower + mirror * (gap - 1 - 2 * offset)
    target_ptr = scratch_ptr + entry * capacity * DIM + column
    source_ptr = target_ptr if MERGING else load_pointer(table_ptr, entry, ROWS) + column
    if lower < length:
        x: tl.tuple = ()
        for i in tl.static_range(REGISTERS):
            if i < REGISTERS // 2:
                row = lower + i * gap
            else:
                row = upper + (i + mirror * (REGISTERS * 3 // 2 - 1 - 2 * i)) * gap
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
    PDL: tl.constexpr,
) -> None:
    """Reads the statistics off sorted columns, each split among LANES threads. The grid is (D / BLOCK_COLUMNS, B)."""
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(1).to(tl.int64)
    length = load_int(table_ptr, entry, LENGTH).to(tl.int64)
    if length == 0:
        return
    thread = tl.arange(0, LANES * BLOCK_COLUMNS)
    column = tl.program_id(0) * BLOCK_COLUMNS + thread % BLOCK_COLUMNS
    lane = thread // BLOCK_COLUMNS
    column_ptr = scratch_ptr + entry * capacity * DIM + tl.minimum(column, DIM - 1)
    lane_rows = tl.cdiv(length, LANES * REGISTERS) * REGISTERS
    first = tl.load(column_ptr + lane * lane_rows * DIM, lane * lane_rows < length, INF)
    # The mean is within a standard deviation of the median, so moments about the median barely cancel.
    median = tl.load(column_ptr + (length - 1) // 2 * DIM)

    zero = tl.zeros(thread.shape, tl.float32)
    shift, squares = zero.to(tl.float64), zero.to(tl.float64)
    head = zero
    state = (first, zero, zero, first)
    done = lane_rows * 0
    while done < lane_rows:
        row = lane * lane_rows + done
        valid_rows = (length - row).to(tl.int32)
        x: tl.tuple = ()
        block_shift, block_squares = zero, zero
        for i in tl.static_range(REGISTERS):
            x += (tl.load(column_ptr + row * DIM + i * DIM, i < valid_rows, INF),)
            deviation = tl.where(i < valid_rows, x[i] - median, 0.0)
            block_shift += deviation
            block_squares += deviation * deviation
        shift += block_shift.to(tl.float64)
        squares += block_squares.to(tl.float64)
        state = scan_runs(x, state)
        head = count_equal(x, first, head)
        done += REGISTERS

    shift = sum_lanes(shift, LANES, BLOCK_COLUMNS) / length
    variance = (sum_lanes(squares, LANES, BLOCK_COLUMNS) / length - shift * shift).to(tl.float32)
    largest = tl.load(column_ptr + (length - 1) * DIM)
    mean = (median + shift).to(tl.float32)
    mode = mode_of_lanes(first, head, state, LANES, BLOCK_COLUMNS)
    statistics = (largest, first, mean, variance, mode, median)
    store_statistics(out_ptr + entry * out_stride + column, statistics, (lane == 0) & (column < DIM), DIM)
