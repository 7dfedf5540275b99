"""The six statistics of templates of up to LARGEST_TILE rows, from one sort in one launch.

A program is one warp, and takes a part of one template's columns. It loads them into registers, computes the mean and
variance there, sorts them (see `sorting`), and reads off the other four. A *tile* is the rows that it sorts at once.
"""

import triton
import triton.language as tl

from conan_kernels import cuda
from conan_kernels.cuda import sorting
from conan_kernels.cuda.sorting import INF, REGISTERS, select_register, sum_lanes
from conan_kernels.cuda.table import LENGTH, ROWS, load_int, load_pointer, wait_for_previous_kernel

LARGEST_TILE = tl.constexpr(cuda.LARGEST_TILE)


@triton.jit
def store_statistics(out_ptr: tl.tensor, statistics: tl.tuple, mask: tl.tensor, DIM: tl.constexpr) -> None:
    for i in tl.static_range(6):
        tl.store(out_ptr + i * DIM, statistics[i], mask)


@triton.jit
def program_indices() -> tl.tuple:
    """Returns this program's entry and its index there. An entry's programs start together, to share cache lines."""
    launch_index = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return launch_index // tl.num_programs(1), (launch_index % tl.num_programs(1)).to(tl.int32)


@triton.jit
def _statistics_in_registers(
    rows_ptr: tl.tensor,
    length: tl.tensor,
    out_ptr: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    log2_lanes: tl.tensor,
    THREAD_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Computes one of `parts` parts of the columns. Each column takes 2 ** log2_lanes threads of THREAD_ROWS rows."""
    thread = tl.arange(0, THREADS)
    lanes = 1 << log2_lanes
    lane = thread & (lanes - 1)
    valid_rows = length - lane * THREAD_ROWS
    count = length.to(tl.float32)
    zero = tl.zeros((THREADS,), tl.float32)
    first_column = part * (THREADS >> log2_lanes)
    while first_column < DIM:
        column = first_column + (thread >> log2_lanes)
        column_ptr = rows_ptr + (lane * THREAD_ROWS * DIM + tl.minimum(column, DIM - 1))
        loaded: tl.tuple = ()
        total = zero
        for i in tl.static_range(THREAD_ROWS):
            loaded += (tl.load(column_ptr + i * DIM, i < valid_rows, 0.0),)
            total += loaded[i]

        # The corrected two-pass algorithm, with which a large offset costs no accuracy.
        rough_mean = sum_lanes(total, lanes) / count
        x: tl.tuple = ()
        shift, squares = zero, zero
        for i in tl.static_range(THREAD_ROWS):
            deviation = tl.where(i < valid_rows, loaded[i] - rough_mean, 0.0)
            shift += deviation
            squares += deviation * deviation
            x += (tl.where(i < valid_rows, loaded[i], INF),)
        shift = tl.div_rn(sum_lanes(shift, lanes), count)
        variance = tl.maximum(tl.div_rn(sum_lanes(squares, lanes), count) - shift * shift, 0.0)

        x = sorting.sort_registers(x, False)
        if lanes > 1:
            x = sorting.merge_lanes(x, lanes)
        largest, median = select_register(x, length - 1), select_register(x, (length - 1) // 2)
        state = sorting.scan_runs(x[1:], (x[0], zero + 1, zero + 1, x[0]))
        mode = state[3]
        if lanes > 1:
            largest = tl.gather(largest, thread - lane + (length - 1) // THREAD_ROWS, 0)
            median = tl.gather(median, thread - lane + (length - 1) // 2 // THREAD_ROWS, 0)
            mode = sorting.mode_of_lanes(x[0], sorting.count_equal(x, x[0], zero), state, lanes)
        statistics = (largest, x[0], rough_mean + shift, variance, mode, median)
        store_statistics(out_ptr + column, statistics, (lane == 0) & (column < DIM), DIM)
        first_column += parts * (THREADS >> log2_lanes)


@triton.jit
def tile_statistics(
    rows_ptr: tl.tensor,
    length: tl.tensor,
    out_ptr: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Uses the smallest tile that holds this template, so that a long one doesn't slow the rest of its batch."""
    if length <= 8:
        _statistics_in_registers(rows_ptr, length, out_ptr, part, parts, 0, 8, DIM, THREADS)
    elif length <= 16:
        _statistics_in_registers(rows_ptr, length, out_ptr, part, parts, 0, 16, DIM, THREADS)
    else:
        log2_lanes = 0
        while (length - 1) >> log2_lanes >= REGISTERS:
            log2_lanes += 1
        _statistics_in_registers(rows_ptr, length, out_ptr, part, parts, log2_lanes, REGISTERS, DIM, THREADS)


@triton.jit(do_not_specialize=["out_stride"])
def statistics_kernel(
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes each entry's statistics [6, D]. A NaN makes its mean NaN. The grid is (B, programs per template)."""
    wait_for_previous_kernel(PDL)
    entry, part = program_indices()
    length = load_int(table_ptr, entry, LENGTH)
    rows_ptr = load_pointer(table_ptr, entry, ROWS)
    if length > 0:
        tile_statistics(rows_ptr, length, out_ptr + entry * out_stride, part, tl.num_programs(1), DIM, THREADS)


@triton.jit
def padded_statistics_kernel(
    embeddings_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    width: tl.tensor,
    out_ptr: tl.tensor,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Does the same for [B, width, D] and int32 lengths, which it clamps. The parameters are in TensorRT's order."""
    entry, part = program_indices()
    length = tl.minimum(tl.maximum(tl.load(lengths_ptr + entry), 1), tl.minimum(width, LARGEST_TILE))
    rows_ptr = embeddings_ptr + entry * width * DIM
    tile_statistics(rows_ptr, length, out_ptr + entry * 6 * DIM, part, tl.num_programs(1), DIM, THREADS)
