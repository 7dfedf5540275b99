"""Makes a call's rows readable by the kernels: in place if they are on the GPU, or else through pinned memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from conan_engine.arguments import Integers
from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import BatchDescriptor

STAGED_BYTES = 8 << 20
"""The largest pinned buffer that one copy to the GPU uses."""
PINNED_BYTES = 64 << 20
"""The most bytes of rows that go to the GPU together, if they are pinned already."""
_LARGE_ARRAY_BYTES = 256 << 10
"""Smaller arrays are packed even if they are pinned, to save a copy call for each."""


def chunk_rows(dim: int, is_pinned: bool = False) -> int:
    """Returns how many host rows go to the GPU together."""
    return max((PINNED_BYTES if is_pinned else STAGED_BYTES) // (4 * dim), 1)


def pinned_rows(gpu: Gpu, templates: Templates) -> list[Tensor]:
    """Returns host templates' own arrays as [R, D] tensors if all are pinned, large and unpadded, and else none."""
    values = templates.offsets.item(-1) * templates.dim
    if 4 * values < _LARGE_ARRAY_BYTES * len(arrays := templates.arrays()):
        return []
    tensors = []
    for rows in arrays:
        if rows.dtype not in (np.float16, np.float32) or not (rows.flags.c_contiguous and rows.flags.aligned):
            return []
        tensors.append(from_dlpack(rows).view(-1, templates.dim))  # unlike from_numpy, it takes read-only rows
        if not gpu.is_pinned(tensors[-1]):
            return []
    return tensors if sum(rows.size for rows in arrays) == values else []


def upload(gpu: Gpu, templates: Templates, pinned: list[Tensor]) -> Templates:
    """Packs host templates on the GPU, from their `pinned_rows` if they have any.

    They are at most `chunk_rows` rows, or one template of any length.
    """
    rows, first = gpu.empty(templates.offsets.item(-1), templates.dim), 0
    for source in pinned or _staged(gpu, templates):
        target = rows if len(source) == len(rows) else rows[first : first + len(source)]
        if source.dtype is torch.float16:  # widened on the GPU
            source = source.to(gpu.device, non_blocking=True)
        target.copy_(source, non_blocking=True)
        first += len(source)
    return Templates(rows, templates.lengths, templates.roles, templates.dim, gpu.device)


def _staged(gpu: Gpu, templates: Templates) -> Iterator[Tensor]:
    """Yields the rows in pinned buffers."""
    count, dim, step = templates.offsets.item(-1), templates.dim, chunk_rows(templates.dim)
    dtype = torch.float16 if templates.is_half() else torch.float32
    for first in range(0, count, step):
        part, staging = templates, gpu.pinned(min(step, count - first), dim, dtype=dtype)
        if count > step:
            part = Templates(templates[0][first : first + step], np.array([len(staging)]), templates.roles, dim)
        part.pack(staging.numpy())
        yield staging


class RowAddresses:
    """The addresses of templates on the GPU. It owns any converted rows, so keep it until the GPU is done."""

    def __init__(self, templates: Templates) -> None:
        self._templates = templates
        self._indices = np.arange(len(templates))
        source = templates.source
        row_bytes = 4 * templates.dim
        if isinstance(source, list):
            self._rows: Any = [readable(rows) for rows in source]
            self._base = 0
            self._positions = np.array([rows.data_ptr() for rows in self._rows])
            self._stride = 1
        elif source.ndim == 2:
            self._rows = readable(source)
            self._base = self._rows.data_ptr()
            self._positions = templates.offsets[:-1]
            self._stride = row_bytes
        else:
            self._rows = source if _is_readable(source) else readable(source[:, : templates.longest])
            self._base = self._rows.data_ptr()
            self._positions = self._indices
            self._stride = self._rows.shape[1] * row_bytes

    def write(self, descriptor: BatchDescriptor, selected: Integers | slice, vectors: int = 0, weights: int = 0) -> int:
        """Describes the `selected` templates, and returns their count. The output addresses are the whole call's."""
        templates = self._templates
        indices = self._indices[selected]
        count = len(indices)
        descriptor.header[:] = (count, self._base, self._stride, vectors, weights)
        columns = descriptor.columns[:, :count]
        columns[0] = indices
        columns[1] = self._positions[selected]
        columns[2] = templates.offsets[:-1][selected]
        columns[3] = templates.lengths[selected]
        columns[4] = templates.roles[selected]
        return count


def _is_readable(rows: Tensor) -> bool:
    aligned = rows.data_ptr() % 16 == 0 or rows.shape[-1] % 4 != 0
    return rows.dtype is torch.float32 and rows.is_contiguous() and aligned and not rows.is_neg()


def readable(rows: Tensor) -> Tensor:
    """Returns `rows` as contiguous, aligned float32, copying them only if they aren't."""
    if _is_readable(rows):
        return rows
    return rows.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
