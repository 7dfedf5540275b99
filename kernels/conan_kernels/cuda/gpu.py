"""Everything that the host code needs from a real GPU. Tests replace it, to run the rest in the interpreter."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from threading import Lock
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from conan_kernels.cuda import COMPILE_OPTIONS
from conan_kernels.cuda.libcuda import use_loaded_libcuda


def launch_options(major: int) -> dict[str, bool]:
    """Returns the keywords of every launch. Programmatic dependent launch needs compute capability 9."""
    return COMPILE_OPTIONS | dict.fromkeys(("PDL", "launch_pdl"), major >= 9)


def ceil_div(size: int, block: int) -> int:
    """Divides, rounding up. Triton-lang's own `cdiv` and `next_power_of_2` take microseconds."""
    return -(-size // block)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Gpu:
    """One CUDA device. Work goes to torch's current stream."""

    warp = 32

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        use_loaded_libcuda()  # which torch has loaded by now
        self.sm_count: int = properties.multi_processor_count
        self.launch_options = launch_options(properties.major)
        self.graph_lock = Lock()
        """Hold it from filling a graph's inputs to reading its outputs: a GPU's graphs share cuBLAS's workspace."""
        self._index = index
        self._capture_stream = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._index)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pinned(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates pinned host memory, which the GPU reads and writes without holding up the host."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.cpu().numpy()

    def matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        """Multiplies float16 [B, K] and [O, K] into float32 [B, O], with cuBLAS."""
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    def capture(self, steps: list[Callable[[], None]]) -> list[Callable[[], None]]:
        """Captures each step as a CUDA graph, and returns the replays. They share memory: put the largest first."""
        graphs = [torch.cuda.CUDAGraph() for _ in steps]
        pool = torch.cuda.graph_pool_handle()
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with self.graph_lock, torch.cuda.stream(self._capture_stream):
            for step, graph in zip(steps, graphs, strict=True):
                step()  # compiles, and lets cuBLAS set itself up
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
            self._capture_stream.synchronize()
        return [graph.replay for graph in graphs]

    def wait(self) -> None:
        torch.accelerator.current_stream(self._index).synchronize()


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
