"""The `cuda` backend: Triton-lang kernels and cuBLAS, on the GPU that is current when the engine is loaded."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from conan_engine.backends.cuda.backend import CudaBackend, on_current_gpu, statistics_on
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import InputError
from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import gpu


def load(path: Path, precision: str | None, check_row_norm: bool) -> CudaBackend:
    precision = precision or "fp32"
    if precision not in ("fp32", "fp16"):
        raise InputError(f"the cuda backend runs in fp32 or fp16, not {precision}")
    return on_current_gpu(Checkpoint.load(path), precision, check_row_norm)


def statistics(templates: Templates) -> tuple[torch.Tensor, NDArray[np.int32]]:
    return statistics_on(gpu(templates.device.index), templates)
