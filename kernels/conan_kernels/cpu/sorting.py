"""Sorts LANES columns at once, each in its own lane, with networks that never branch on a value.

Blocks of up to 32 rows are sorted in registers. Longer runs are joined by bitonic merges, three stages to each pass
over memory, and depth first, so that most passes stay in the cache. Every comparator sends the smaller value to the
lower row, so rows past the end act as infinity, and need neither room nor a power of two.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from numba import int64, void

from conan_kernels.cpu.compiler import LANES, kernel, primitive
from conan_kernels.cpu.simd import (
    INT64,
    VECTOR,
    Builder,
    Pointer,
    Value,
    at,
    emit_load,
    emit_store,
    emit_where_less,
    floats,
    prefetch,
    splat,
    store,
    widen,
)

BLOCK = 32
SPARE_ROWS = BLOCK + 1
"""What `sort_columns` writes past the sorted rows."""

_NETWORK_SIZES = (2, 3, 4, 6, 8, 12, 16, 20, 24, BLOCK)
_RADIX = 8

Comparators = Iterable[tuple[int, int]]


def merge_exchange(size: int) -> Iterator[tuple[int, int]]:
    """Batcher's sorting network for any size (Knuth, algorithm 5.2.2 M)."""
    top = 1 << (size - 1).bit_length() >> 1
    bit = top
    while bit:
        reach, wanted, distance = top, 0, bit
        while distance:
            yield from ((i, i + distance) for i in range(size - distance) if i & bit == wanted)
            reach, wanted, distance = reach >> 1, bit, reach - bit
        bit >>= 1


def _halvings(size: int, distance: int) -> Iterator[tuple[int, int]]:
    """Sorts each bitonic run of 2 * `distance` rows."""
    while distance:
        yield from ((i, i + distance) for i in range(size) if not i & distance)
        distance >>= 1


def _emit_network(builder: Builder, values: list[Value], comparators: Comparators) -> list[Value]:
    for low, high in comparators:
        a, b = values[low], values[high]
        # Two comparisons, as each is then exactly one minimum or maximum instruction.
        values[low], values[high] = emit_where_less(builder, a, b, a, b), emit_where_less(builder, b, a, a, b)
    return values


def _emit_in_place(builder: Builder, rows: Value, indices: list[Value], comparators: Comparators) -> None:
    offsets = [builder.mul(index, INT64(LANES)) for index in indices]
    values = _emit_network(builder, [emit_load(builder, rows, offset) for offset in offsets], comparators)
    for offset, value in zip(offsets, values, strict=True):
        emit_store(builder, rows, offset, value)


def _emit_min(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@primitive(void(floats, int64, int64, floats))
def _sort_block(builder: Builder, source: Value, stride: Value, count: Value, target: Value) -> None:
    last = builder.sub(count, INT64(1))
    done = builder.append_basic_block()
    switch = builder.switch(count, done)
    for smaller, size in zip((0, *_NETWORK_SIZES), _NETWORK_SIZES, strict=False):
        builder.position_at_end(builder.append_basic_block())
        for fitting in range(smaller + 1, size + 1):
            switch.add_case(INT64(fitting), builder.block)
        values = [emit_load(builder, source, builder.mul(INT64(i), stride)) for i in range(smaller + 1)]
        for i in map(INT64, range(smaller + 1, size)):
            value = emit_load(builder, source, builder.mul(_emit_min(builder, i, last), stride))
            values.append(builder.select(builder.icmp_signed("<", i, count), value, VECTOR([math.inf] * LANES)))
        for i, value in enumerate(_emit_network(builder, values, merge_exchange(size))):
            emit_store(builder, target, i * LANES, value)
        builder.branch(done)
    builder.position_at_end(done)


@primitive(void(floats, int64, int64, int64, int64))
def _join(builder: Builder, rows: Value, low: Value, high: Value, step: Value, end: Value) -> None:
    """The first three stages of a merge, on four rows of each sorted half."""
    indices = [builder.add(first, builder.mul(step, INT64(i))) for first in (low, high) for i in range(_RADIX // 2)]
    mirror = [(i, _RADIX - 1 - i) for i in range(_RADIX // 2)]
    _emit_in_place(builder, rows, [_emit_min(builder, i, end) for i in indices], [*mirror, *_halvings(_RADIX, 2)])


@primitive(void(floats, int64, int64, int64))
def _split(builder: Builder, rows: Value, first: Value, step: Value, end: Value) -> None:
    """Three later stages, on eight rows."""
    indices = [_emit_min(builder, builder.add(first, builder.mul(step, INT64(i))), end) for i in range(_RADIX)]
    _emit_in_place(builder, rows, indices, _halvings(_RADIX, _RADIX // 2))


@primitive(void(floats, int64))
def _finish(builder: Builder, rows: Value, count: Value) -> None:
    """The last stages, on 8, 16 or 32 adjacent rows."""
    for size in (BLOCK // 4, BLOCK // 2, BLOCK):
        with builder.if_then(builder.icmp_signed("==", count, INT64(size))):
            _emit_in_place(builder, rows, [INT64(i) for i in range(size)], _halvings(size, size // 2))


@kernel
def _merge(rows: Pointer, size: int, end: int) -> None:
    """Joins the sorted halves of `size` rows. Row `end` holds infinity, and stands in for all later ones."""
    step = size >> 3
    for i in range(step):
        _join(rows, i, size // 2 + step - 1 - i, step, end)
    leaf = step
    while leaf > BLOCK:
        leaf >>= 3
    first = 0
    while first < min(size, end):
        span = step
        while span > leaf:
            if first & (span - 1) == 0:
                for i in range(first, min(first + (span >> 3), end)):
                    _split(rows, i, span >> 3, end)
            span >>= 3
        _finish(at(rows, first * LANES), leaf)
        first += leaf


@kernel
def sort_columns(source: Pointer, stride: int, count: int, is_half: int, target: Pointer) -> None:
    """[count, LANES], whose rows are `stride` apart -> `target` [count + SPARE_ROWS, LANES], each column ascending."""
    end = (count + BLOCK - 1) & -BLOCK
    if count > BLOCK:
        for i in range(count, end + 1):
            store(target, i * LANES, splat(math.inf))
    for first in range(0, count, BLOCK):
        rows, size, block = at(source, first * stride), min(count - first, BLOCK), at(target, first * LANES)
        _sort_block(widen(rows, stride, size, block) if is_half else rows, LANES if is_half else stride, size, block)
        # Rows are too far apart for the processor to fetch them ahead. An unaligned vector lies in two cache lines.
        for i in range(first + BLOCK, min(first + 2 * BLOCK, count)):
            prefetch(source, i * stride)
            prefetch(source, i * stride + (LANES >> is_half) - 1)
        size = 2 * BLOCK
        while size < 2 * end and ((first + BLOCK) & (size - 1) == 0 or first + BLOCK == end):
            base = first & -size
            if base + size // 2 < end:
                _merge(at(target, base * LANES), size, end - base)
            size *= 2
