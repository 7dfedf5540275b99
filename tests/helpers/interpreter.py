"""The CUDA backend's real host code and kernels on the CPU, through Triton-lang's interpreter."""

import threading
from contextlib import nullcontext

import torch

from conan_engine.backends.cuda import CudaBackend
from conan_engine.engine import Engine
from conan_engine.templates import Templates
from conan_kernels.cuda.gpu import Gpu, launch_options


class InterpretedGpu(Gpu):
    """A stand-in for `Gpu`. The interpreter's time grows with the number of programs, so a wider `warp` is quicker."""

    def __init__(self, warp=32, sm_count=1, major=8):
        self.device, self.warp, self.sm_count = torch.device("cpu"), warp, sm_count
        self.graph_lock, self.launch_options = threading.Lock(), launch_options(major)

    def current(self):
        return nullcontext()

    def empty(self, *shape, dtype=torch.float32):
        """Fills the tensor with NaN or -1, so that a value left unwritten shows."""
        return torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype)

    pinned = empty

    def is_pinned(self, tensor):
        return False

    def download(self, tensor):
        return tensor.numpy().copy()

    def matmul(self, x, weight):
        assert x.dtype == weight.dtype == torch.float16
        return x.float() @ weight.float().T

    def capture(self, steps):
        return steps

    def wait(self):
        pass


def interpreted_engine(checkpoint, precision="fp32", gpu=None, check_row_norm=True):
    return Engine("cuda", CudaBackend(gpu or InterpretedGpu(warp=1024), checkpoint, precision, check_row_norm))


def as_if_on_gpu(templates, lengths=None, role=0):
    """Wraps CPU tensors so that the backend reads them in place, as it does CUDA tensors."""
    read = Templates.read(templates, lengths, role, None)
    return Templates(templates, read.lengths, read.roles, read.dim, torch.device("cpu"))
