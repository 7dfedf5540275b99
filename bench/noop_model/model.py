"""CoNAN's signature with no arithmetic: the least that any model on the python backend can cost."""

import numpy as np
import triton_python_backend_utils  # noqa: F401  # first, as under `serve` it sets the path that finds conan_engine

from conan_engine.protocol import PADDED
from conan_engine.serving.messages import read_request, write_response


class TritonPythonModel:
    def execute(self, requests):
        shapes = [read_request(request)["embeddings"].shape for request in requests]
        return [
            write_response({port.name: np.zeros(port.full_shape(*shape), port.dtype) for port in PADDED.outputs})
            for shape in shapes
        ]
