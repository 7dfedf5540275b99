"""The `cuda` backend: Triton-lang kernels and cuBLAS, on the GPU that is current when the engine is loaded."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from conan_engine.backends.cuda.backend import CudaBackend, on_current_gpu, statistics_on
from conan_engine.checkpoint import Checkpoint
from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import gpu


def load(path: Path, precision: str | None, check_row_norm: bool) -> CudaBackend:
    return on_current_gpu(Checkpoint.load(path), precision or "fp32", check_row_norm)


def statistics(templates: Templates) -> tuple[torch.Tensor, NDArray[np.int32]]:
    return statistics_on(gpu(templates.device.index), templates)
