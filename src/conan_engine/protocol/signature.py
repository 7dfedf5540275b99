"""The input and output tensors of the ONNX file, the TensorRT plan and every Triton model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MODEL_NAME = "conan"

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class TensorSpec:
    """The name, type and shape of one input or output."""

    name: str
    dtype: type[np.generic]
    datatype: str  # Triton's name for `dtype`
    shape: tuple[str | int, ...]  # after the batch axis; "N" is the template size and "D" the dimension

    def full_shape(self, batch: int, rows: int, dim: int) -> tuple[int, ...]:
        """Returns the shape with its batch axis, for B = `batch`, N = `rows` and D = `dim`."""
        return (batch, *[rows if size == "N" else dim if size == "D" else int(size) for size in self.shape])


@dataclass(frozen=True, eq=False)
class Signature:
    """A model's inputs and outputs, in order. The first input holds the embeddings."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]


PADDED = Signature(
    inputs=(
        TensorSpec("embeddings", np.float32, "FP32", ("N", "D")),
        TensorSpec("lengths", np.int32, "INT32", (1,)),
        TensorSpec("role", np.int32, "INT32", (1,)),
    ),
    outputs=(
        TensorSpec("vectors", np.float32, "FP32", ("D",)),
        TensorSpec("weights", np.float32, "FP32", ("N",)),
        TensorSpec("status", np.int32, "INT32", (1,)),
        TensorSpec("fingerprint", np.int64, "INT64", (1,)),
    ),
)
"""Templates padded to one length. Every export and every server has this signature."""
