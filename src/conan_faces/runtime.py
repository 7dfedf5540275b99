"""Opens the user's ONNX models in ONNX Runtime."""

from pathlib import Path
from typing import Any

from conan_engine.backends.onnx import onnxruntime  # with its telemetry off
from conan_engine.errors import InputError

CUDA = "CUDAExecutionProvider"


def open_session(path: Path) -> Any:
    """Returns a session that runs on CUDA if ONNX Runtime has it, and otherwise on one CPU thread.

    Face models are small, so several callers with one thread each get more done than one caller with several.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # A failure is raised anyway, and published models often declare a wrong output shape.
    options.log_severity_level = 4
    providers: list[Any] = ["CPUExecutionProvider"]
    if CUDA in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # finds CUDA and cuDNN in their wheels
        # TF32 would make rows differ from the CPU's, and an exhaustive search would be repeated for every image size.
        providers.insert(0, (CUDA, {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}))
    try:
        return onnxruntime.InferenceSession(path, options, providers=providers)
    except Exception as error:  # its errors have no common base
        raise InputError(f"{path}: ONNX Runtime can't load it: {str(error).splitlines()[0]}") from None
