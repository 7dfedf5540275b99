"""The Triton-lang statistics kernel as an ahead-of-time TensorRT plugin: its PTX is in the plan, which needs no Python.

`tensorrt.plugin` inspects annotations as objects, so this module must not postpone them.
"""

from collections.abc import Sequence
from functools import cache

import tensorrt.plugin as trtp

from conan_export.onnx.batch import Batch
from conan_export.onnx.graph import Statistics
from conan_export.onnx.nodes import Value
from conan_kernels import STATISTICS
from conan_kernels.cuda.aot import compile_statistics

NAMESPACE = "conan"

_WARP = 32


@cache
def plugin_statistics(dim: int, longest: int, capability: int) -> Statistics:
    """Registers the kernel with TensorRT, and returns what puts its node into a graph."""
    kernel = compile_statistics(dim, longest, capability)
    # Sizes go in the name and not in attributes: TensorRT 10 reads an integer attribute in a way that NumPy deprecates.
    name = f"statistics_d{dim}_n{longest}_sm{capability}"

    def describe(embeddings: trtp.TensorDesc, lengths: trtp.TensorDesc) -> trtp.TensorDesc:
        return trtp.from_shape_expr((embeddings.shape_expr[0], len(STATISTICS), dim), embeddings.dtype)

    def launch(
        embeddings: trtp.TensorDesc, lengths: trtp.TensorDesc, outputs: tuple[trtp.TensorDesc], tactic: int
    ) -> tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]:
        """TensorRT passes the inputs, then the scalars returned here, then the outputs."""
        batch, width, _ = embeddings.shape_expr
        grid = trtp.KernelLaunchParams(
            grid_x=batch, grid_y=kernel.programs, block_x=_WARP * kernel.warps, shared_mem=kernel.shared_bytes
        )
        return kernel.name, kernel.ptx, grid, trtp.SymIntExprs.from_tuple((trtp.SymInt32(width),))

    trtp.register(f"{NAMESPACE}::{name}")(describe)
    trtp.aot_impl(f"{NAMESPACE}::{name}")(launch)

    def statistics(batch: Batch, used: Sequence[int]) -> Value:
        six = batch.embeddings.op(name, batch.given_lengths, domain=NAMESPACE, plugin_namespace=NAMESPACE, aot=True)
        return six if len(used) == len(STATISTICS) else six.op("Gather", used, axis=1)

    return statistics
