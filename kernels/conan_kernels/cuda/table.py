"""How kernels find a ragged batch: an int64 table [B, COLUMNS], one line per template.

Lines hold addresses, so lists, packed and padded batches are all read in place, and a CUDA graph serves any input.
Rows are contiguous float32, on a 16-byte boundary where 4 divides D. A line of length 0 is skipped.
"""

import triton
import triton.language as tl

ROWS = tl.constexpr(0)  # the address of the first row
LENGTH = tl.constexpr(1)
ROLE = tl.constexpr(2)
WEIGHTS = tl.constexpr(3)  # the address for the weights
VECTOR = tl.constexpr(4)  # the address for the vector
FIRST = tl.constexpr(5)  # for a segment of a long template, the index of its first row; otherwise 0
COLUMNS = tl.constexpr(6)


@triton.jit
def number(table_ptr: tl.tensor, line: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(table_ptr + line * COLUMNS + COLUMN).to(tl.int32)


@triton.jit
def pointer(table_ptr: tl.tensor, line: tl.tensor, COLUMN: tl.constexpr, ALIGNMENT: tl.constexpr = 4) -> tl.tensor:
    return tl.multiple_of(tl.load(table_ptr + line * COLUMNS + COLUMN).to(tl.pointer_type(tl.float32)), ALIGNMENT)
