"""Where the kernels find a call's rows: in place if they are on the GPU, and else through pinned memory."""

import numpy as np
import torch
from torch import Tensor

from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import Gpu
from conan_kernels.cuda.ragged import LENGTH, ROLE, ROWS, WEIGHTS, Lines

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


def describe(templates: Templates, lines: Lines, weights: int = 0) -> object:
    """Fills the first lines for templates on the GPU, whose packed weights are to start at the address `weights`.

    Keep what it returns until the last launch: it holds any converted rows.
    """
    source, count = templates.source, len(templates)
    if count == 1:  # a tenth of a lone template's time would go into the array operations below
        rows = _readable(source[0] if isinstance(source, list) else source)
        lines[0] = (rows.data_ptr(), templates.longest, templates.roles[0], weights, 0)
        return rows
    lines, starts = lines[:count], templates.offsets[:-1]
    lines[:, LENGTH], lines[:, ROLE], lines[:, WEIGHTS] = templates.lengths, templates.roles, starts * 4 + weights
    if isinstance(source, list):
        converted = [_readable(rows) for rows in source]
        lines[:, ROWS] = [rows.data_ptr() for rows in converted]
        return converted
    if source.ndim == 3:
        source = source if _is_readable(source) else source[:, : templates.longest]
        starts = np.arange(count) * source.shape[1]
    rows = _readable(source)
    lines[:, ROWS] = starts * (4 * templates.dim) + rows.data_ptr()
    return rows


def _is_readable(rows: Tensor) -> bool:
    aligned = rows.data_ptr() % 16 == 0 or rows.shape[-1] % 4 != 0
    return rows.dtype is torch.float32 and rows.is_contiguous() and aligned and not rows.is_neg()


def _readable(rows: Tensor) -> Tensor:
    if _is_readable(rows):
        return rows
    return rows.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
