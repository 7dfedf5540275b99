"""Where the kernels find a call's rows: in place if they are on the GPU, and else through pinned memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from conan_engine.arguments import Integers
from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.order import Order

STAGED_BYTES = 8 << 20
"""The most that one copy to the GPU takes of pinned memory."""


def staged_rows(dim: int) -> int:
    return max(STAGED_BYTES // (4 * dim), 1)


def upload(gpu: Gpu, templates: Templates) -> Templates:
    """Host templates, packed on the GPU: a chunk within `staged_rows`, or one template of any length."""
    dim, step = templates.dim, staged_rows(templates.dim)
    rows = gpu.empty(int(templates.offsets[-1]), dim)
    for first in range(0, len(rows), step):
        target = rows[first : first + step]
        piece = templates
        if len(target) < len(rows):
            piece = Templates(templates[0][first : first + step], np.array([len(target)]), templates.roles, dim)
        staging = gpu.pinned(*target.shape)
        piece.pack(staging.numpy())
        target.copy_(staging, non_blocking=True)
    return Templates(rows, templates.lengths, templates.roles, dim, gpu.device)


class Placement:
    """Where the rows of templates on the GPU are. It holds any converted rows, so keep it until the GPU is done."""

    def __init__(self, templates: Templates) -> None:
        self._templates, self._indices = templates, np.arange(len(templates))
        source, row_bytes = templates.source, 4 * templates.dim
        if isinstance(source, list):
            self._rows: Any = [readable(rows) for rows in source]
            self._start, self._places, self._step = 0, np.array([rows.data_ptr() for rows in self._rows]), 1
        elif source.ndim == 2:
            self._rows = readable(source)
            self._start, self._places, self._step = self._rows.data_ptr(), templates.offsets[:-1], row_bytes
        else:
            self._rows = source if _is_readable(source) else readable(source[:, : templates.longest])
            self._start, self._places, self._step = (
                self._rows.data_ptr(),
                self._indices,
                self._rows.shape[1] * row_bytes,
            )

    def write(self, order: Order, chosen: Integers | slice, vectors: int = 0, weights: int = 0) -> int:
        """Orders the `chosen` templates, and says how many they are. The addresses are those of all the templates."""
        templates, indices = self._templates, self._indices[chosen]
        count = len(indices)
        order.header[:] = (count, self._start, self._step, vectors, weights)
        columns = order.columns[:, :count]
        columns[0], columns[1], columns[2] = indices, self._places[chosen], templates.offsets[:-1][chosen]
        columns[3], columns[4] = templates.lengths[chosen], templates.roles[chosen]
        return count


def _is_readable(rows: Tensor) -> bool:
    aligned = rows.data_ptr() % 16 == 0 or rows.shape[-1] % 4 != 0
    return rows.dtype is torch.float32 and rows.is_contiguous() and aligned and not rows.is_neg()


def readable(rows: Tensor) -> Tensor:
    if _is_readable(rows):
        return rows
    return rows.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
