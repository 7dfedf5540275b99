"""Finds the address of each template's rows, so that the kernels read the caller's arrays in place.

From Python, `array.ctypes.data` takes longer than a tenth of a short template's whole aggregation. So a kernel reads
the leading fields of NumPy's structs instead. They are part of NumPy's ABI: its C accessors (`PyArray_DATA` and the
like) are inlined into every extension, Numba included.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import int64
from numpy.typing import NDArray

from conan_kernels.cpu.compiler import array_type, entry_point
from conan_kernels.cpu.records import record_cast
from conan_kernels.cpu.simd import int64s_at

ADDRESS, IS_HALF = range(2)
"""The columns of a row table: for each template, where its rows start, and whether they are float16."""

_OBJECT_HEAD = [("references", f"S{object.__basicsize__ - 8}"), ("type", "i8")]
_ARRAY = [("data", "i8"), ("ndim", "i4"), ("shape", "i8"), ("strides", "i8"), ("base", "i8"), ("dtype", "i8")]
_DTYPE = [("scalar_type", "i8"), ("kind", "u1"), ("char", "u1"), ("byteorder", "u1")]
_array_at = record_cast(np.dtype(_OBJECT_HEAD + _ARRAY, align=True))
_dtype_at = record_cast(np.dtype(_OBJECT_HEAD + _DTYPE, align=True))
_NDARRAY = id(np.ndarray)
_FLOAT16, _FLOAT32, _SWAPPED = map(ord, ("e", "f", np.dtype(np.float32).newbyteorder().byteorder))


def locate_rows(arrays: Sequence[Any], offsets: NDArray[np.int64], width: int) -> tuple[NDArray[np.int64], int]:
    """Returns the row table [B, 2] of the templates in `arrays`, and how many of them the kernels can't read in place.

    Template b has `offsets[b + 1] - offsets[b]` rows. Each array holds the next templates, packed [R, D] or padded
    [B, N, D]. A template's address is 0 unless its rows are contiguous float32 or float16, `width` wide. They need
    no alignment. The table is valid for as long as the arrays live.
    """
    table = np.zeros((len(offsets) - 1, 2), np.int64)
    return table, fill_table(np.fromiter(map(id, arrays), np.int64, len(arrays)), _NDARRAY, offsets, width, table)


@entry_point(array_type(int64), int64, array_type(int64, readonly=True), int64, array_type(int64, 2), nogil=False)
def fill_table(objects: Any, ndarray_type: int, offsets: Any, width: int, table: Any) -> int:
    """Does `locate_rows` for the Python objects at these addresses. It holds the GIL, so that none is reshaped."""
    template, missing = 0, len(table)
    for address in objects:
        array = _array_at(address)
        if array.type != ndarray_type or not 2 <= array.ndim <= 3:
            break
        dtype, shape, strides = _dtype_at(array.dtype), int64s_at(array.shape), int64s_at(array.strides)
        is_padded = array.ndim - 2
        is_half = dtype.char == _FLOAT16
        item_size = 2 if is_half else 4
        is_float = (is_half or dtype.char == _FLOAT32) and dtype.byteorder != _SWAPPED
        is_readable = is_float and shape[is_padded + 1] == width and strides[is_padded + 1] == item_size
        index = 0  # along the array's first axis
        while index < shape[0] and template < len(table):
            length = offsets[template + 1] - offsets[template]
            fits = length <= (shape[1] if is_padded else shape[0] - index)
            if is_readable and fits and (length == 1 or strides[is_padded] == width * item_size):
                table[template, ADDRESS], table[template, IS_HALF] = array.data + index * strides[0], is_half
                missing -= 1
            index += 1 if is_padded else length
            template += 1
    return missing
