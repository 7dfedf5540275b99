"""Compiles the statistics kernel ahead of time to PTX, for the TensorRT plugin. This needs no GPU."""

import re
from dataclasses import dataclass

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from conan_kernels.cuda import COMPILE_OPTIONS
from conan_kernels.cuda.statistics import padded_statistics_kernel

OLDEST_PTX = {75: 63, 80: 70, 86: 71, 87: 74, 89: 78, 90: 80, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}
"""The first PTX version (63 is 6.3) that has each target. From 90 on, the target is Triton-lang's, such as sm_90a.

A driver refuses PTX that is newer than itself, and Triton-lang would write the version of its own assembler. It still
does for a target that isn't listed.
"""

_WARP = 32


@dataclass(frozen=True)
class Compiled:
    """A compiled kernel. Launch `name` on a grid of (B, `programs`) with `threads` threads in a block.

    Its parameters are embeddings float32 [B, N, D], lengths int32 [B, 1], N as int32, and the output float32 [B, 6, D].
    """

    name: str
    ptx: str
    threads: int
    shared_bytes: int
    programs: int


def compile_statistics(dim: int, capability: int) -> Compiled:
    """Compiles for templates of up to LARGEST_TILE rows, and for a compute capability such as 90 (which is 9.0)."""
    signature = {"embeddings_ptr": "*fp32", "lengths_ptr": "*i32", "width": "i32", "out_ptr": "*fp32"}
    constants = {"DIM": dim, "THREADS": _WARP}
    source = ASTSource(padded_statistics_kernel, signature | dict.fromkeys(constants, "constexpr"), constants)
    options = {**COMPILE_OPTIONS, "num_warps": 1, "ptx_version": OLDEST_PTX.get(capability)}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it would put local paths into the plan
        kernel = triton.compile(source, target=GPUTarget("cuda", capability, _WARP), options=options)
    name = kernel.metadata.name
    ptx = _remove_scratch_parameters(kernel.asm["ptx"], name, len(signature))
    return Compiled(name, ptx, _WARP, kernel.metadata.shared, triton.cdiv(dim, _WARP))


def _remove_scratch_parameters(ptx: str, name: str, declared: int) -> str:
    """Removes the scratch pointers that the compiler appends, which TensorRT doesn't pass."""
    while (parameter := f"{name}_param_{declared}") in ptx:
        ptx = re.sub(rf",\s*\.param [^,()]*\b{parameter}\b", "", ptx)
        if parameter in ptx:
            raise RuntimeError(f"the kernel reads its scratch parameter {parameter}")
        declared += 1
    return ptx
