"""CoNAN's signatures with no arithmetic: the least that any model on the python backend can cost."""

import numpy as np
import triton_python_backend_utils  # noqa: F401  # first, as under `serve` it sets the path that finds conan_engine

from conan_engine.serving.messages import read_request, write_response


class TritonPythonModel:
    def execute(self, requests):
        return [write_response(self.answer(read_request(request))) for request in requests]

    def answer(self, request):
        sizes = len(request.lengths), *request.rows.shape[-2:]
        return {spec.name: np.zeros(spec.full_shape(*sizes), spec.dtype) for spec in request.signature.outputs}
