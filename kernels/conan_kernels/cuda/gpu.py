"""All that the host code needs from a real GPU, so that the rest also runs in Triton-lang's interpreter."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from threading import Lock
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def chaining(major: int) -> dict[str, bool]:
    """The keywords of a kernel that calls `chain.follow`, on this compute capability."""
    return dict.fromkeys(("CHAINED", "launch_pdl"), major >= 9)


def blocks(size: int, block: int) -> int:
    """Triton-lang's own `cdiv` and `next_power_of_2` take microseconds."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Gpu:
    """Work goes to torch's current stream."""

    warp = 32

    def __init__(self, index: int) -> None:
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.processors: int = properties.multi_processor_count
        self.chaining = chaining(properties.major)
        self.graph_lock = Lock()
        """Hold it from filling a graph's inputs to reading its outputs: a GPU's graphs share cuBLAS's workspace."""
        self._index = index
        self._capturing = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def current(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self._index)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pinned(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Host memory that the GPU reads and writes without holding up the host."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.cpu().numpy()

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        """float16 [B, K] and [O, K] -> float32 [B, O], on cuBLAS."""
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    def capture(self, steps: list[Callable[[], None]]) -> list[Callable[[], None]]:
        """Each step as a CUDA graph. They share their working memory, so the largest should come first."""
        graphs, pool = [torch.cuda.CUDAGraph() for _ in steps], torch.cuda.graph_pool_handle()
        self._capturing.wait_stream(torch.cuda.current_stream())
        with self.graph_lock, torch.cuda.stream(self._capturing):
            for step, graph in zip(steps, graphs, strict=True):
                step()  # compiles, and lets cuBLAS set itself up
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    step()
                finally:
                    graph.capture_end()
            self._capturing.synchronize()
        return [graph.replay for graph in graphs]

    def wait(self) -> None:
        torch.accelerator.current_stream(self._index).synchronize()


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)
