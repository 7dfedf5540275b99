"""The six statistics from one sort, in one launch, for templates of up to LARGEST_TILE rows."""

import triton
import triton.language as tl

from conan_kernels import cuda
from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.sorting import (
    INF,
    REGISTERS,
    count_equal,
    merge_lanes,
    mode_of_lanes,
    pick,
    scan_runs,
    sort_registers,
    sum_lanes,
)
from conan_kernels.cuda.table import LENGTH, ROWS, number, pointer

LARGEST_TILE = tl.constexpr(cuda.LARGEST_TILE)


@triton.jit
def store_six(out_ptr: tl.tensor, six: tl.tuple, mask: tl.tensor, DIM: tl.constexpr) -> None:
    for i in tl.static_range(6):
        tl.store(out_ptr + i * DIM, six[i], mask)


@triton.jit
def share() -> tl.tuple:
    """(template, which of its programs). A template's programs start together, as they share cache lines."""
    started = tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return started // tl.num_programs(1), (started % tl.num_programs(1)).to(tl.int32)


@triton.jit
def _with_tile(
    rows_ptr: tl.tensor,
    length: tl.tensor,
    out_ptr: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    spread: tl.tensor,
    HELD: tl.constexpr,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """One of `parts` shares of the columns. A column takes 2 ** spread threads, of HELD rows each."""
    thread = tl.arange(0, THREADS)
    lanes = 1 << spread
    lane = thread & (lanes - 1)
    own = length - lane * HELD
    count = length.to(tl.float32)
    zero = tl.zeros((THREADS,), tl.float32)
    first_column = part * (THREADS >> spread)
    while first_column < DIM:
        column = first_column + (thread >> spread)
        column_ptr = rows_ptr + (lane * HELD * DIM + tl.minimum(column, DIM - 1))
        loaded: tl.tuple = ()
        total = zero
        for i in tl.static_range(HELD):
            loaded += (tl.load(column_ptr + i * DIM, i < own, 0.0),)
            total += loaded[i]

        # Two passes, and the second also mends the rounding of the first: a large offset costs no accuracy.
        rough = sum_lanes(total, lanes) / count
        x: tl.tuple = ()
        shift, squares = zero, zero
        for i in tl.static_range(HELD):
            apart = tl.where(i < own, loaded[i] - rough, 0.0)
            shift += apart
            squares += apart * apart
            x += (tl.where(i < own, loaded[i], INF),)
        shift = tl.div_rn(sum_lanes(shift, lanes), count)
        variance = tl.maximum(tl.div_rn(sum_lanes(squares, lanes), count) - shift * shift, 0.0)

        x = sort_registers(x, False)
        if lanes > 1:
            x = merge_lanes(x, lanes)
        largest, median = pick(x, length - 1), pick(x, (length - 1) // 2)
        state = scan_runs(x[1:], (x[0], zero + 1, zero + 1, x[0]))
        mode = state[3]
        if lanes > 1:
            largest = tl.gather(largest, thread - lane + (length - 1) // HELD, 0)
            median = tl.gather(median, thread - lane + (length - 1) // 2 // HELD, 0)
            mode = mode_of_lanes(x[0], count_equal(x, x[0], zero), state, lanes)
        six = (largest, x[0], rough + shift, variance, mode, median)
        store_six(out_ptr + column, six, (lane == 0) & (column < DIM), DIM)
        first_column += parts * (THREADS >> spread)


@triton.jit
def with_best_tile(
    rows_ptr: tl.tensor,
    length: tl.tensor,
    out_ptr: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Each program takes the smallest tile that holds its template, so a long one costs its batch-mates nothing."""
    if length <= 8:
        _with_tile(rows_ptr, length, out_ptr, part, parts, 0, 8, DIM, THREADS)
    elif length <= 16:
        _with_tile(rows_ptr, length, out_ptr, part, parts, 0, 16, DIM, THREADS)
    else:
        spread = 0
        while (length - 1) >> spread >= REGISTERS:
            spread += 1
        _with_tile(rows_ptr, length, out_ptr, part, parts, spread, REGISTERS, DIM, THREADS)


@triton.jit(do_not_specialize=["out_stride"])
def statistics_kernel(
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Grid (B, programs per template). A NaN makes its mean NaN."""
    follow(CHAINED)
    line, part = share()
    length = number(table_ptr, line, LENGTH)
    rows_ptr = pointer(table_ptr, line, ROWS)
    if length > 0:
        with_best_tile(rows_ptr, length, out_ptr + line * out_stride, part, tl.num_programs(1), DIM, THREADS)


@triton.jit
def padded_statistics_kernel(
    embeddings_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    width: tl.tensor,
    out_ptr: tl.tensor,
    DIM: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """The same for [B, width, D] and int32 lengths, which it clamps. Its parameters are in TensorRT's order."""
    line, part = share()
    length = tl.minimum(tl.maximum(tl.load(lengths_ptr + line), 1), tl.minimum(width, LARGEST_TILE))
    with_best_tile(
        embeddings_ptr + line * width * DIM, length, out_ptr + line * 6 * DIM, part, tl.num_programs(1), DIM, THREADS
    )
