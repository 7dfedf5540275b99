"""Sorting networks in registers, and the reductions that read the mode and median off sorted values.

Values come as a tuple of [THREADS] tensors: each thread holds up to 32 values of one column, one per register, and
sorts them with Batcher's network. A longer column spreads over `lanes` neighbouring threads of a warp, which join their
values with bitonic merges. One-dimensional tensors leave the compiler no layout to choose, so a comparator is two
instructions, an exchange between lanes is one warp shuffle, and no shared memory is used.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
REGISTERS = tl.constexpr(32)


@triton.constexpr_function
def _network(size: int, bitonic: bool, side: int) -> tuple[int, ...]:
    """Returns the lower (side 0) or upper indices of the comparators of a bitonic merge, or of Batcher's sort."""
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
def _exchange(x: tl.tuple, partner_mask: tl.tensor, MIRROR: tl.constexpr) -> tl.tuple:
    """Compares each value with that of thread `thread ^ partner_mask`. The lower thread keeps the smaller one."""
    thread = tl.arange(0, x[0].shape[0])
    partner = thread ^ partner_mask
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
def sum_lanes(value: tl.tensor, lanes: tl.tensor, THREAD_STRIDE: tl.constexpr = 1) -> tl.tensor:
    """Gives every thread the sum over its group of `lanes` threads, which lie THREAD_STRIDE apart."""
    gap = THREAD_STRIDE
    while gap < lanes * THREAD_STRIDE:
        value += tl.gather(value, tl.arange(0, value.shape[0]) ^ gap, 0)
        gap *= 2
    return value


@triton.jit
def select_register(x: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns x[index % len(x)] through a tree of selects, as registers can't be indexed at run time."""
    if len(x) == 1:
        return x[0]
    else:
        half: tl.constexpr = len(x) // 2
        return tl.where(index & half == 0, select_register(x[:half], index), select_register(x[half:], index))


@triton.jit
def scan_runs(x: tl.tuple, state: tl.tuple) -> tl.tuple:
    """Continues a scan for the longest run of equal values, and returns the new `state`.

    That is (the last value, the length of its run, the length of the longest run, that run's value). Values are
    compared by subtracting, which makes -0.0 equal to 0.0, and the +inf padding unequal to itself.
    """
    last, run, longest, mode = state
    for i in tl.static_range(len(x)):
        run = tl.where(x[i] - last == 0, run + 1, 1.0)
        mode = tl.where(run > longest, x[i], mode)
        longest = tl.maximum(longest, run)
        last = x[i]
    return last, run, longest, mode


@triton.jit
def count_equal(x: tl.tuple, value: tl.tensor, count: tl.tensor) -> tl.tensor:
    for i in tl.static_range(len(x)):
        count += tl.where(x[i] - value == 0, 1.0, 0.0)
    return count


@triton.jit
def mode_of_lanes(
    first: tl.tensor, head: tl.tensor, state: tl.tuple, lanes: tl.tensor, THREAD_STRIDE: tl.constexpr = 1
) -> tl.tensor:
    """Merges the lanes' runs, which may cross from one lane to the next. A group's first thread gets the mode.

    Each thread passes its `first` value, the length `head` of its first run, and its `state` from `scan_runs`.
    """
    last, tail, longest, mode = state
    gap = THREAD_STRIDE
    while gap < lanes * THREAD_STRIDE:
        right = tl.arange(0, first.shape[0]) ^ gap
        right_first, right_head = tl.gather(first, right, 0), tl.gather(head, right, 0)
        right_last, right_tail = tl.gather(last, right, 0), tl.gather(tail, right, 0)
        right_longest = tl.gather(longest, right, 0)
        across = tl.where(last - right_first == 0, tail + right_head, 0.0)
        right_wins = right_longest > tl.maximum(longest, across)
        mode = tl.where(right_wins, tl.gather(mode, right, 0), tl.where(across > longest, last, mode))
        longest = tl.maximum(tl.maximum(longest, across), right_longest)
        head = tl.where(first - right_first == 0, head + right_head, head)
        tail = tl.where(last - right_last == 0, tail + right_tail, right_tail)
        last = right_last
        gap *= 2
    return mode
