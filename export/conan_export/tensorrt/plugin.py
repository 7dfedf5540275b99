"""The Triton-lang statistics kernel as an ahead-of-time TensorRT plugin: its PTX is in the plan, which needs no Python.

`tensorrt.plugin` inspects annotations as objects, so this module must not postpone them.
"""

from collections.abc import Sequence
from functools import cache

import tensorrt.plugin as trtp

from conan_export.onnx.graph import Statistics
from conan_export.onnx.inputs import GraphInputs
from conan_export.onnx.nodes import Value
from conan_kernels import STATISTICS
from conan_kernels.cuda.aot import compile_statistics

NAMESPACE = "conan"


@cache
def plugin_statistics(dim: int, max_rows: int, capability: int) -> Statistics:
    """Registers the kernel with TensorRT, and returns a function that adds its node to a graph."""
    kernel = compile_statistics(dim, capability)
    # Sizes go in the name and not in attributes: TensorRT 10 reads an integer attribute in a way that NumPy deprecates.
    name = f"statistics_d{dim}_n{max_rows}_sm{capability}"

    def describe(embeddings: trtp.TensorDesc, lengths: trtp.TensorDesc) -> trtp.TensorDesc:
        return trtp.from_shape_expr((embeddings.shape_expr[0], len(STATISTICS), dim), embeddings.dtype)

    def launch(
        embeddings: trtp.TensorDesc, lengths: trtp.TensorDesc, outputs: tuple[trtp.TensorDesc], tactic: int
    ) -> tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]:
        """Returns the kernel, its grid and its scalars, which TensorRT passes between the inputs and the outputs."""
        batch, width, _ = embeddings.shape_expr
        grid = trtp.KernelLaunchParams(
            grid_x=batch, grid_y=kernel.programs, block_x=kernel.threads, shared_mem=kernel.shared_bytes
        )
        return kernel.name, kernel.ptx, grid, trtp.SymIntExprs.from_tuple((trtp.SymInt32(width),))

    trtp.register(f"{NAMESPACE}::{name}")(describe)
    trtp.aot_impl(f"{NAMESPACE}::{name}")(launch)

    def statistics(inputs: GraphInputs, used: Sequence[int]) -> Value:
        values = inputs.embeddings.op(name, inputs.raw_lengths, domain=NAMESPACE, plugin_namespace=NAMESPACE, aot=True)
        return values if len(used) == len(STATISTICS) else values.op("Gather", used, axis=1)

    return statistics
