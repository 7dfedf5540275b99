"""The batch table, through which kernels find a ragged batch: int64 [B, FIELDS] on the GPU, one *entry* per template.

Entries hold addresses, so lists, packed and padded batches are all read in place, and one CUDA graph serves any input.
Rows are contiguous float32, aligned to 16 bytes if 4 divides D. Kernels skip an entry of length 0.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

ROWS = tl.constexpr(0)  # the address of the first row
LENGTH = tl.constexpr(1)
ROLE = tl.constexpr(2)
WEIGHTS = tl.constexpr(3)  # the address for the weights
VECTOR = tl.constexpr(4)  # the address for the vector
FIRST_ROW = tl.constexpr(5)  # for a segment of a long template, the index of its first row; otherwise 0
FIELDS = tl.constexpr(6)

HEADER_SIZE = tl.constexpr(8)  # of a `ragged.BatchDescriptor`


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """Waits for the previous kernel's results, and lets the next one launch. Call it before touching memory.

    With programmatic dependent launch (PDL, from Hopper on), a kernel starts while the one before it still runs.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def load_int(table_ptr: tl.tensor, entry: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(table_ptr + entry * FIELDS + FIELD).to(tl.int32)


@triton.jit
def load_pointer(table_ptr: tl.tensor, entry: tl.tensor, FIELD: tl.constexpr, ALIGNMENT: tl.constexpr = 4) -> tl.tensor:
    return tl.multiple_of(tl.load(table_ptr + entry * FIELDS + FIELD).to(tl.pointer_type(tl.float32)), ALIGNMENT)


@triton.jit(do_not_specialize=["max_size", "size"])
def table_kernel(
    descriptor_ptr: tl.tensor,
    table_ptr: tl.tensor,
    max_size: tl.tensor,
    size: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Builds a table of `size` entries from a `ragged.BatchDescriptor`. The grid is (size / BLOCK,)."""
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = entry < size
    header: tl.tuple = ()
    columns: tl.tuple = ()
    for i in tl.static_range(5):
        header += (tl.load(descriptor_ptr + i),)
        columns += (tl.load(descriptor_ptr + HEADER_SIZE + max_size * i + entry, inside, 0),)
    count, rows, position_stride, vectors, weights = header
    index, position, offset, length, role = columns
    table_ptr += entry * FIELDS
    tl.store(table_ptr + ROWS, rows + position * position_stride, inside)
    tl.store(table_ptr + LENGTH, tl.where(entry < count, length, 0), inside)
    tl.store(table_ptr + ROLE, tl.where(entry < count, role, 0), inside)
    tl.store(table_ptr + WEIGHTS, weights + offset * 4, inside)
    tl.store(table_ptr + VECTOR, vectors + index * (DIM * 4), inside)
    tl.store(table_ptr + FIRST_ROW, 0, inside)


@triton.jit
def split_kernel(
    table_ptr: tl.tensor, out_ptr: tl.tensor, DIM: tl.constexpr, SEGMENT: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Writes a table with one entry for each of a template's S segments, which may be empty. The grid is (S, B)."""
    wait_for_previous_kernel(PDL)
    entry = tl.program_id(1)
    first = tl.program_id(0).to(tl.int64) * SEGMENT
    field = tl.arange(0, 8)
    value = tl.load(table_ptr + entry * FIELDS + field, field < FIELDS, 0)
    per_row = tl.where(field == ROWS, 4 * DIM, tl.where(field == WEIGHTS, 4, tl.where(field == FIRST_ROW, 1, 0)))
    value += first * per_row
    value = tl.where(field == LENGTH, tl.minimum(tl.maximum(value - first, 0), SEGMENT), value)
    tl.store(out_ptr + (entry * tl.num_programs(0) + tl.program_id(0)) * FIELDS + field, value, field < FIELDS)
