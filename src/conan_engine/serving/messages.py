"""Converts between NumPy arrays and Triton's requests and responses.

Everything goes through DLPack. Under NumPy 2, `as_numpy()` and `Tensor(name, array)` silently give wrong data on
servers built for NumPy 1, while DLPack is right on old and new servers alike.
"""

import ctypes
import json
import mmap
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from conan_engine.arguments import Array
from conan_engine.errors import InputError, OverloadedError, TemplateError
from conan_engine.protocol import (
    MAPPED_ROWS,
    PACKED,
    PADDED,
    SEALED,
    SIGNATURES,
    STRICT,
    Signature,
    Tensors,
    refusal_text,
)
from conan_engine.serving.client_memory import mapped_rows
from conan_engine.serving.model import Request
from conan_kernels.pages import advise_pages

_SIGNATURE_OF_INPUTS = {frozenset(spec.name for spec in one.inputs): one for one in (*SIGNATURES, SEALED)}
_WITHOUT_ROWS = {spec.name for spec in PACKED.inputs[1:]}
_FREED_COPY_BYTES = 1 << 20
_KEPT_BYTES = 32 << 20
"""The pages of smaller inputs stay in the pool, as faulting them in again would cost more than computing them."""
_USED = b"used_dltensor"  # a capsule keeps a pointer to its name, so this must outlive them all
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))


class _Exporter:
    """Offers a tensor to NumPy. Triton's own `__dlpack__` rejects NumPy's keywords, which costs a second try."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return self.tensor.to_dlpack()


def read_request(request: Any) -> Request:
    """Returns the inputs and the options of one of Triton's requests, or else why they fit no signature."""
    inputs = read_inputs(request)
    signature = _SIGNATURE_OF_INPUTS.get(frozenset(inputs))
    if signature is PADDED:
        strict = _parameter(request, STRICT) is not False
        return Request(PADDED, inputs["embeddings"], inputs["lengths"], inputs["role"], strict)
    try:
        return _read_packed(request, signature, inputs)
    except InputError as error:
        release_pages(*inputs.values())
        return Request.malformed(str(error))


def _read_packed(request: Any, signature: Signature | None, inputs: dict[str, Array]) -> Request:
    room = None
    if signature:
        rows, lengths, roles = [inputs[spec.name] for spec in signature.inputs]
    elif inputs.keys() == _WITHOUT_ROWS and (location := _parameter(request, MAPPED_ROWS)):
        mapped, room = mapped_rows(location)
        rows, (lengths, roles) = mapped[None], [inputs[spec.name] for spec in PACKED.inputs[1:]]
    else:
        choices = "; ".join(", ".join(spec.name for spec in one.inputs) for one in SIGNATURES)
        raise InputError(f"a request must have exactly one of these sets of inputs: {choices}")
    if len(lengths) != 1:
        raise InputError("the first axis of each packed input must have size 1")
    return Request(signature or PACKED, rows[0], lengths[0], roles[0], strict=False, is_mapped=not signature, room=room)


def read_inputs(request: Any) -> dict[str, Array]:
    """Returns the inputs by name, as read-only views of the server's memory.

    A view of host memory may outlive `execute`, as it holds a reference to its block of Triton's pool. Rows on a GPU,
    which come as a torch tensor, may not: Triton frees those when `execute` returns.
    """
    inputs = {}
    for tensor in request.inputs():
        name = tensor.name()
        if tensor.is_cpu():
            inputs[name] = view = np.from_dlpack(_Exporter(tensor))
            if view.nbytes >= _FREED_COPY_BYTES:
                _free_copy(tensor, view)
        else:
            on_gpu = import_module("torch").from_dlpack(tensor.to_dlpack())
            inputs[name] = on_gpu.cuda() if on_gpu.is_floating_point() else on_gpu.numpy(force=True)
    return inputs


def _free_copy(tensor: Any, view: NDArray[Any]) -> None:
    """Frees the copy that Triton makes of every input for `as_numpy`, which must not be called afterwards.

    It is a third of the memory that a waiting request takes.
    """
    copy = tensor.as_numpy().base
    if isinstance(copy, np.ndarray) and copy.flags.owndata and not np.may_share_memory(copy, view):
        copy.resize(0, refcheck=False)


def release_pages(*inputs: Array) -> None:
    """Returns the memory of large inputs to the system, which leaves them zero. Triton's pool never shrinks."""
    for array in inputs:
        if array.nbytes > _KEPT_BYTES and isinstance(array, np.ndarray):
            advise_pages(array, mmap.MADV_REMOVE)


def make_pool_private() -> None:
    """Denies other users Triton's pool, which holds the rows of every request, and which it makes readable by all."""
    mappings = Path("/proc/self/maps").read_text(errors="replace")
    for path in re.findall(r"(?m) rw-s .* (/dev/shm/[^/\s]+)$", mappings):
        Path(path).chmod(0o600)


def _parameter(request: Any, name: str) -> object:
    """Returns a parameter of the request, or None."""
    try:
        parameters = request.parameters()
        return json.loads(parameters).get(name) if f'"{name}"' in parameters else None
    except ValueError:  # Triton passes on any bytes, and an exception here would fail the whole batch
        return None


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
