"""What the host writes, in pinned memory, to start a batch. The GPU works out the table from it.

The host only copies arrays that it already has, as its arithmetic would take longer than a small batch does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from conan_kernels.cuda.chain import follow
from conan_kernels.cuda.gpu import Gpu, blocks
from conan_kernels.cuda.table import COLUMNS, FIRST, LENGTH, ROLE, ROWS, VECTOR, WEIGHTS

_HEADER = tl.constexpr(8)


class Order:
    """`header` is (count, rows, step, vectors, weights); `columns` are (index, place, offset, length, role).

    A template's rows are at the address rows + place * step, its vector is line `index` of those at `vectors`, and
    its weights start at number `offset` of those at `weights`.
    """

    def __init__(self, gpu: Gpu, room: int) -> None:
        self._gpu, self._room = gpu, room
        self._pinned = gpu.pinned(_HEADER.value + 5 * room, dtype=torch.int64)
        values = self._pinned.numpy()
        self.header, self.columns = values[:5], values[_HEADER.value :].reshape(5, room)
        self.header[:] = 0

    def table(self, size: int, dim: int) -> Tensor:
        """`size` lines, empty past the count. The order is read when the GPU gets to it, so it must stay until then."""
        gpu = self._gpu
        table, block = gpu.empty(size, COLUMNS.value, dtype=torch.int64), 4 * gpu.warp
        table_kernel[blocks(size, block),](self._pinned, table, self._room, size, dim, block, **gpu.chaining)
        return table


@triton.jit(do_not_specialize=["room", "size"])
def table_kernel(
    order_ptr: tl.tensor,
    table_ptr: tl.tensor,
    room: tl.tensor,
    size: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    follow(CHAINED)
    line = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = line < size
    header: tl.tuple = ()
    columns: tl.tuple = ()
    for i in tl.static_range(5):
        header += (tl.load(order_ptr + i),)
        columns += (tl.load(order_ptr + _HEADER + room * i + line, inside, 0),)
    count, rows, step, vectors, weights = header
    index, place, offset, length, role = columns
    table_ptr += line * COLUMNS
    tl.store(table_ptr + ROWS, rows + place * step, inside)
    tl.store(table_ptr + LENGTH, tl.where(line < count, length, 0), inside)
    tl.store(table_ptr + ROLE, tl.where(line < count, role, 0), inside)
    tl.store(table_ptr + WEIGHTS, weights + offset * 4, inside)
    tl.store(table_ptr + VECTOR, vectors + index * (DIM * 4), inside)
    tl.store(table_ptr + FIRST, 0, inside)
