"""Sorting in registers, and what is read off sorted values.

Values come as a tuple of [THREADS] tensors: each thread holds up to 32 values of one column, one per register. A longer
column spreads over `lanes` neighbouring threads of a warp. One-dimensional tensors leave the compiler no layout to
choose, so a comparison is two instructions, an exchange between lanes is one shuffle, and no shared memory is used.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
REGISTERS = tl.constexpr(32)


@triton.constexpr_function
def _network(size: int, bitonic: bool, side: int) -> tuple[int, ...]:
    """The lower (side 0) or upper places of the comparisons that sort a bitonic sequence, or (by Batcher) any."""
    gaps = [size >> shift for shift in range(1, size.bit_length())]
    if bitonic:
        return tuple([i + side * gap for gap in gaps for i in range(size) if not i & gap])
    return tuple(
        [
            i + side * gap
            for half in gaps[::-1]
            for gap in gaps[gaps.index(half) :]
            for i in range(size - gap)
            if (i & gap > 0) == (gap < half) and i // (2 * half) == (i + gap) // (2 * half)
        ]
    )


@triton.jit
def sort_registers(x: tl.tuple, BITONIC: tl.constexpr) -> tl.tuple:
    """Sorts each thread's values, which takes fewer steps if they are known to be bitonic."""
    lows: tl.constexpr = _network(len(x), BITONIC, 0)
    highs: tl.constexpr = _network(len(x), BITONIC, 1)
    for i in tl.static_range(len(lows)):
        low, high = tl.minimum(x[lows[i]], x[highs[i]]), tl.maximum(x[lows[i]], x[highs[i]])
        x = x[: lows[i]] + (low,) + x[lows[i] + 1 : highs[i]] + (high,) + x[highs[i] + 1 :]
    return x


@triton.jit
def _exchange(x: tl.tuple, flip: tl.tensor, MIRROR: tl.constexpr) -> tl.tuple:
    thread = tl.arange(0, x[0].shape[0])
    partner = thread ^ flip
    out: tl.tuple = ()
    for i in tl.static_range(len(x)):
        other = tl.gather(x[len(x) - 1 - i if MIRROR else i], partner, 0)
        out += (tl.where(thread < partner, tl.minimum(x[i], other), tl.maximum(x[i], other)),)
    return out


@triton.jit
def merge_lanes(x: tl.tuple, lanes: tl.tensor) -> tl.tuple:
    """Merges the sorted values of each group of `lanes` threads, the smallest going to the first thread."""
    size = 2
    while size <= lanes:
        x = _exchange(x, size - 1, True)
        gap = size // 4
        while gap > 0:
            x = _exchange(x, gap, False)
            gap //= 2
        x = sort_registers(x, True)
        size *= 2
    return x


@triton.jit
def sum_lanes(value: tl.tensor, lanes: tl.tensor, APART: tl.constexpr = 1) -> tl.tensor:
    """Every thread gets the sum over its group, whose threads lie APART."""
    gap = APART
    while gap < lanes * APART:
        value += tl.gather(value, tl.arange(0, value.shape[0]) ^ gap, 0)
        gap *= 2
    return value


@triton.jit
def pick(x: tl.tuple, place: tl.tensor) -> tl.tensor:
    """x[place % len(x)], by halving, as registers can't be indexed at run time."""
    if len(x) == 1:
        return x[0]
    else:
        return tl.where(place & len(x) // 2 == 0, pick(x[: len(x) // 2], place), pick(x[len(x) // 2 :], place))


@triton.jit
def scan_runs(x: tl.tuple, state: tl.tuple) -> tl.tuple:
    """Walks on through sorted values. The state is (last value, its run's length, the longest run's length, its value).

    Values are compared by subtracting, which makes -0.0 equal to 0.0, and the padding, +inf, unequal to itself.
    """
    last, run, most, mode = state
    for i in tl.static_range(len(x)):
        run = tl.where(x[i] - last == 0, run + 1, 1.0)
        mode = tl.where(run > most, x[i], mode)
        most = tl.maximum(most, run)
        last = x[i]
    return last, run, most, mode


@triton.jit
def count_equal(x: tl.tuple, value: tl.tensor, count: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(x)):
        count += tl.where(x[i] - value == 0, 1.0, 0.0)
    return count


@triton.jit
def mode_of_lanes(
    first: tl.tensor, head: tl.tensor, state: tl.tuple, lanes: tl.tensor, APART: tl.constexpr = 1
) -> tl.tensor:
    """The mode, from each thread's `scan_runs`, first value and first run's length. A group's first thread gets it."""
    last, tail, most, mode = state
    gap = APART
    while gap < lanes * APART:
        right = tl.arange(0, first.shape[0]) ^ gap
        right_first, right_head = tl.gather(first, right, 0), tl.gather(head, right, 0)
        right_last, right_tail = tl.gather(last, right, 0), tl.gather(tail, right, 0)
        right_most = tl.gather(most, right, 0)
        across = tl.where(last - right_first == 0, tail + right_head, 0.0)
        mode = tl.where(
            right_most > tl.maximum(most, across), tl.gather(mode, right, 0), tl.where(across > most, last, mode)
        )
        most = tl.maximum(tl.maximum(most, across), right_most)
        head = tl.where(first - right_first == 0, head + right_head, head)
        tail = tl.where(last - right_last == 0, tail + right_tail, right_tail)
        last = right_last
        gap *= 2
    return mode
