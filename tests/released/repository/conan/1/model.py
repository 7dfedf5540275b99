"""CoNAN on Triton's python backend. The server's Python needs conan-engine with its `serve` or `gpu` extra."""

import triton_python_backend_utils  # noqa: F401  # first, as under `serve` it sets the path that finds conan_engine

from conan_engine.serving.instance import Instance


class TritonPythonModel(Instance):
    """Triton looks for a class of this name."""
