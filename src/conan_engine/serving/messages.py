"""Converts between NumPy arrays and Triton's requests and responses.

Everything goes through DLPack. Under NumPy 2, `as_numpy()` and `Tensor(name, array)` silently give wrong data on
servers built for NumPy 1, while DLPack is right on old and new servers alike.
"""

import ctypes
import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from conan_engine.errors import InputError, OverloadedError, TemplateError
from conan_engine.protocol import STRICT, Tensors, refusal_text

_USED = b"used_dltensor"  # a capsule keeps a pointer to its name, so this must outlive them all
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


class _Exporter:
    """Offers a tensor to NumPy. Triton's own `__dlpack__` rejects NumPy's keywords, which costs a second try."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return self.tensor.to_dlpack()


def read_request(request: Any) -> Tensors:
    """Returns the inputs by name, as read-only views of the server's memory."""
    return {tensor.name(): np.from_dlpack(_Exporter(tensor)) for tensor in request.inputs()}


def is_strict(request: Any) -> bool:
    """Returns whether a bad template fails the whole request, as it does unless the client asked for statuses."""
    try:
        parameters = request.parameters()
        return f'"{STRICT}"' not in parameters or json.loads(parameters).get(STRICT) is not False
    except ValueError:  # Triton passes on any bytes, and an exception here would fail the whole batch
        return True


def write_response(answer: Tensors | Exception) -> Any:
    """Returns Triton's response for a request's outputs or its error."""
    if not isinstance(answer, Exception):
        return pb_utils.InferenceResponse([_tensor(name, array) for name, array in answer.items()])
    if isinstance(answer, InputError):
        text = refusal_text(answer) if isinstance(answer, TemplateError) else str(answer)
        error = pb_utils.TritonError(text, pb_utils.TritonError.INVALID_ARG)
    elif isinstance(answer, OverloadedError):
        error = pb_utils.TritonError(str(answer), pb_utils.TritonError.UNAVAILABLE)
    else:
        # Its message could hold the server's paths.
        text = f"the model failed with {type(answer).__name__}; the server's log has the details"
        error = pb_utils.TritonError(text, pb_utils.TritonError.INTERNAL)
    return pb_utils.InferenceResponse(error=error)


def _tensor(name: str, array: NDArray[Any]) -> Any:
    capsule = array.__dlpack__()
    tensor = pb_utils.Tensor.from_dlpack(name, capsule)
    # Triton marks a consumed capsule with a name of its own, for which NumPy would log a traceback.
    _rename(capsule, _USED)
    return tensor
