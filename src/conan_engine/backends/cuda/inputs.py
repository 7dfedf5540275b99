"""Makes a call's rows readable by the kernels: in place if they are on the GPU, or else through pinned memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conan_engine.arguments import Integers
from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import BatchDescriptor

STAGED_BYTES = 8 << 20
"""The largest pinned buffer that one copy to the GPU uses."""


def staged_rows(dim: int) -> int:
    return max(STAGED_BYTES // (4 * dim), 1)


def upload(gpu: Gpu, templates: Templates) -> Templates:
    """Packs host templates on the GPU. They are at most `staged_rows` rows, or one template of any length."""
    dim = templates.dim
    step = staged_rows(templates.dim)
    rows = gpu.empty(int(templates.offsets[-1]), dim)
    for first in range(0, len(rows), step):
        target = rows[first : first + step]
        part = templates
        if len(target) < len(rows):
            part = Templates(templates[0][first : first + step], np.array([len(target)]), templates.roles, dim)
        staging = gpu.pinned(*target.shape)
        part.pack(staging.numpy())
        target.copy_(staging, non_blocking=True)
    return Templates(rows, templates.lengths, templates.roles, dim, gpu.device)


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
