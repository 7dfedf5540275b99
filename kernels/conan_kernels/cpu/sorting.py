"""Sorts LANES columns at once, one in each SIMD lane, with sorting networks.

A sorting network is a fixed list of comparators, each of which puts two rows in order with a vector minimum and
maximum, so nothing branches on a value. Blocks of up to 32 rows are sorted in registers by Batcher's network. Bitonic
merges then join the blocks, three stages (eight rows in registers) to each pass over memory, and depth first, so that
most passes stay in the cache. Every comparator sends the smaller value to the lower row, so rows past the end can count
as +inf without being stored, and the length need not be a power of two.
"""

import math
from collections.abc import Iterable, Iterator

from numba import int64, void

from conan_kernels.cpu import emit
from conan_kernels.cpu.compiler import LANES, intrinsic, kernel
from conan_kernels.cpu.emit import INT64, VECTOR, Builder, Value
from conan_kernels.cpu.simd import Pointer, at, floats, prefetch, splat, store, widen

BLOCK = 32
SPARE_ROWS = BLOCK + 1  # how many rows `sort_columns` may write past the sorted ones

_NETWORK_SIZES = (2, 3, 4, 6, 8, 12, 16, 20, 24, BLOCK)
_RADIX = 8

Comparators = Iterable[tuple[int, int]]


def merge_exchange(size: int) -> Iterator[tuple[int, int]]:
    """Yields the comparators of Batcher's sorting network for any size (Knuth, algorithm 5.2.2 M)."""
    top_bit = 1 << (size - 1).bit_length() >> 1
    bit = top_bit
    while bit:
        reach, wanted, distance = top_bit, 0, bit
        while distance:
            yield from ((i, i + distance) for i in range(size - distance) if i & bit == wanted)
            reach, wanted, distance = reach >> 1, bit, reach - bit
        bit >>= 1


def _half_cleaners(size: int, distance: int) -> Iterator[tuple[int, int]]:
    """Yields the comparators that sort each bitonic run of 2 * `distance` rows."""
    while distance:
        yield from ((i, i + distance) for i in range(size) if not i & distance)
        distance >>= 1


def _emit_network(builder: Builder, values: list[Value], comparators: Comparators) -> list[Value]:
    for low, high in comparators:
        a, b = values[low], values[high]
        # Two comparisons, as each is then exactly one minimum or maximum instruction.
        values[low], values[high] = emit.where_less(builder, a, b, a, b), emit.where_less(builder, b, a, a, b)
    return values


def _emit_in_place(builder: Builder, rows: Value, indices: list[Value], comparators: Comparators) -> None:
    offsets = [builder.mul(index, INT64(LANES)) for index in indices]
    values = _emit_network(builder, [emit.load(builder, rows, offset) for offset in offsets], comparators)
    for offset, value in zip(offsets, values, strict=True):
        emit.store(builder, rows, offset, value)


def _emit_min(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@intrinsic(void(floats, int64, int64, floats))
def _sort_block(builder: Builder, source: Value, stride: Value, count: Value, target: Value) -> None:
    """Sorts 1 to BLOCK rows into `target`, with the smallest network that holds them, padded with +inf."""
    last = builder.sub(count, INT64(1))
    done = builder.append_basic_block()
    switch = builder.switch(count, done)
    for previous_size, size in zip((0, *_NETWORK_SIZES), _NETWORK_SIZES, strict=False):
        builder.position_at_end(builder.append_basic_block())
        for case in range(previous_size + 1, size + 1):
            switch.add_case(INT64(case), builder.block)
        values = [emit.load(builder, source, builder.mul(INT64(i), stride)) for i in range(previous_size + 1)]
        for i in map(INT64, range(previous_size + 1, size)):
            value = emit.load(builder, source, builder.mul(_emit_min(builder, i, last), stride))
            values.append(builder.select(builder.icmp_signed("<", i, count), value, VECTOR([math.inf] * LANES)))
        for i, value in enumerate(_emit_network(builder, values, merge_exchange(size))):
            emit.store(builder, target, i * LANES, value)
        builder.branch(done)
    builder.position_at_end(done)


@intrinsic(void(floats, int64, int64, int64, int64))
def _first_stages(builder: Builder, rows: Value, low: Value, high: Value, spacing: Value, end: Value) -> None:
    """Runs the first three stages of a bitonic merge, on four rows of each sorted half."""
    indices = [builder.add(first, builder.mul(spacing, INT64(i))) for first in (low, high) for i in range(_RADIX // 2)]
    mirror = [(i, _RADIX - 1 - i) for i in range(_RADIX // 2)]
    _emit_in_place(builder, rows, [_emit_min(builder, i, end) for i in indices], [*mirror, *_half_cleaners(_RADIX, 2)])


@intrinsic(void(floats, int64, int64, int64))
def _middle_stages(builder: Builder, rows: Value, first: Value, spacing: Value, end: Value) -> None:
    """Runs three later stages of a merge, on eight rows that are `spacing` apart."""
    indices = [_emit_min(builder, builder.add(first, builder.mul(spacing, INT64(i))), end) for i in range(_RADIX)]
    _emit_in_place(builder, rows, indices, _half_cleaners(_RADIX, _RADIX // 2))


@intrinsic(void(floats, int64))
def _last_stages(builder: Builder, rows: Value, count: Value) -> None:
    """Runs the remaining stages of a merge, on 8, 16 or 32 adjacent rows."""
    for size in (BLOCK // 4, BLOCK // 2, BLOCK):
        with builder.if_then(builder.icmp_signed("==", count, INT64(size))):
            _emit_in_place(builder, rows, [INT64(i) for i in range(size)], _half_cleaners(size, size // 2))


@kernel
def _merge(rows: Pointer, size: int, end: int) -> None:
    """Merges the two sorted halves of `size` rows. Row `end` holds +inf, and stands in for all later rows."""
    spacing = size >> 3
    for i in range(spacing):
        _first_stages(rows, i, size // 2 + spacing - 1 - i, spacing, end)
    leaf = spacing
    while leaf > BLOCK:
        leaf >>= 3
    first = 0
    while first < min(size, end):
        span = spacing
        while span > leaf:
            if first & (span - 1) == 0:
                for i in range(first, min(first + (span >> 3), end)):
                    _middle_stages(rows, i, span >> 3, end)
            span >>= 3
        _last_stages(at(rows, first * LANES), leaf)
        first += leaf


@kernel
def sort_columns(source: Pointer, stride: int, count: int, is_half: int, target: Pointer) -> None:
    """Sorts each column of [count, LANES], whose rows are `stride` apart, into `target` [count + SPARE_ROWS, LANES]."""
    end = (count + BLOCK - 1) & -BLOCK
    if count > BLOCK:
        for i in range(count, end + 1):
            store(target, i * LANES, splat(math.inf))
    for first in range(0, count, BLOCK):
        rows = at(source, first * stride)
        size = min(count - first, BLOCK)
        block = at(target, first * LANES)
        _sort_block(widen(rows, stride, size, block) if is_half else rows, LANES if is_half else stride, size, block)
        # Rows are too far apart for the hardware prefetcher. An unaligned vector lies in two cache lines.
        for i in range(first + BLOCK, min(first + 2 * BLOCK, count)):
            prefetch(source, i * stride)
            prefetch(source, i * stride + (LANES >> is_half) - 1)
        size = 2 * BLOCK  # merge every run that this block completes
        while size < 2 * end and ((first + BLOCK) & (size - 1) == 0 or first + BLOCK == end):
            base = first & -size
            if base + size // 2 < end:
                _merge(at(target, base * LANES), size, end - base)
            size *= 2
