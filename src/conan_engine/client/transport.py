"""The interface that gRPC and HTTP implement, the layout of a request, and the meaning of Triton's errors."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import ceil, prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from conan_engine import errors
from conan_engine.client.settings import Target
from conan_engine.protocol import (
    CUDA_HOLDER,
    FOREIGN_SEAL,
    MAPPED_ROWS,
    STRICT,
    MappedRows,
    Signature,
    Tensors,
    TensorSpec,
    read_refusal,
)

CONNECT_SECONDS = 5
"""A host that has vanished refuses nothing, so a connection attempt ends after this long."""

_TLS_FAILURE = (
    r"(?i)certificate.verify.failed|verification check|not in peer certificate|alert.(bad.)?(certificate|unknown.ca)"
)
_TOO_LARGE = r"message larger than max|status:? 413|exceeds the maximum allowed"
_NOT_READY = r"unknown model|is not healthy|Failed to process the request\(s\)|Server (is stopping|not ready|exiting)"
# Triton's status codes don't tell these apart: a wrong token is UNAVAILABLE, and a dead model INTERNAL.
# Each row has a pattern, the error, what it says, and the arguments of `Client` that can correct it.
_MEANINGS: tuple[Any, ...] = (
    (r"is restricted", errors.AccessError, "refused the token, or needs one", "token"),
    (_TLS_FAILURE, errors.AccessError, "and this client didn't agree on TLS", "tls_ca", "tls_server_name"),
    (r"Exceeds maximum queue size|Request timeout expired", errors.OverloadedError, "is overloaded"),
    (_TOO_LARGE, errors.TooLargeError, "or a proxy before it refused the request as too large"),
    (r"shared memory region", errors.SharedMemoryError, "refused the request"),
    (
        r"unknown model.* is not found|model '.*' is not available",
        errors.UnknownModelError,
        "doesn't serve that model",
        "model",
    ),
    (f"{_NOT_READY}|{FOREIGN_SEAL}", errors.UnreachableError, "can't answer just now"),
    (
        r"Stream removed|RST_STREAM|Socket closed|BadStatusLine|Bad status line",
        errors.UnreachableError,
        "hung up, as it also does on the wrong protocol or without TLS",
    ),
)


class SharedLocation(NamedTuple):
    """Where the embeddings of a request are in shared memory."""

    region: str
    offset: int
    holder: str = ""  # as in `MappedRows`, if the model is to map the region itself


class Header(NamedTuple):
    """Everything about an inference request but its values. The transports cache their encoding of it."""

    signature: Signature
    shape: tuple[int, int, int]  # B, then N or R, then D
    strict: bool = True  # the request's parameter; the packed signature has none
    weights: bool = True  # whether it asks for them
    shared: SharedLocation | None = None

    def inputs(self) -> Iterator[tuple[TensorSpec, tuple[int, ...], int, dict[str, Any]]]:
        """Yields each input with its shape, its size in bytes, and the parameters that locate it in shared memory."""
        for spec in self.signature.inputs[1 if self.shared and self.shared.holder else 0 :]:
            shape, parameters = spec.full_shape(*self.shape), {}
            size = prod(shape) * np.dtype(spec.dtype).itemsize
            if self.shared and spec is self.signature.inputs[0]:
                location = {"region": self.shared.region, "offset": self.shared.offset, "byte_size": size}
                parameters = {f"shared_memory_{key}": value for key, value in location.items()}
            yield spec, shape, size, parameters

    def outputs(self) -> list[TensorSpec]:
        """Returns the outputs to ask for."""
        if self.shared and self.shared.holder.startswith(CUDA_HOLDER):
            return list(self.signature.outputs[2:])
        return [spec for spec in self.signature.outputs if self.weights or not spec.name.endswith("weights")]

    def parameters(self, timeout: float) -> dict[str, Any]:
        """Returns the request's parameters. The timeout lets the model skip a request that nobody awaits any more."""
        parameters: dict[str, Any] = {"timeout": ceil(timeout * 1e6)}
        if not self.strict:
            parameters[STRICT] = False
        if (shared := self.shared) and shared.holder:
            dtype = np.dtype(self.signature.inputs[0].dtype).name
            parameters[MAPPED_ROWS] = str(
                MappedRows(shared.region, shared.holder, shared.offset, *self.shape[1:], dtype)
            )
        return parameters


class Request(NamedTuple):
    """An inference request. Its values have the signature's types."""

    header: Header
    rows: Sequence[NDArray[Any]]  # the contiguous pieces of the first input, in order; none if that is in shared memory
    lengths: bytes
    roles: bytes


class Transport(Protocol):
    """A connection to one server, which raises only `ConanError`s. One that is made for threads never suspends."""

    async def infer(self, request: Request, version: str, timeout: float) -> Tensors:
        """Sends an inference request to a version of the model, or with "" to the newest."""

    async def query(self, method: str, timeout: float, **fields: Any) -> dict[str, Any]:
        """Calls another method of Triton's API, by its gRPC name, and returns the gRPC reply's JSON form."""

    async def close(self) -> None: ...


def read_outputs(named: Iterable[tuple[str, Any]], header: Header) -> Tensors:
    """Returns views of the raw outputs, whose sizes must be those that the request implies."""
    outputs = {}
    try:
        raw = dict(named)
        for name, dtype, shape in _output_layout(header):
            outputs[name] = array = np.ndarray(shape, dtype, raw[name])
            if array.nbytes != len(raw[name]):
                raise ValueError
    except (LookupError, TypeError, ValueError):
        raise malformed_response() from None
    return outputs


@lru_cache(maxsize=1024)
def _output_layout(header: Header) -> list[tuple[str, np.dtype[Any], tuple[int, ...]]]:
    return [(spec.name, np.dtype(spec.dtype), spec.full_shape(*header.shape)) for spec in header.outputs()]


def malformed_response() -> errors.ServerError:
    return errors.ServerError("the server's answer doesn't fit the request")


def timeout_error(target: Target, timeout: float) -> errors.DeadlineError:
    return errors.DeadlineError(f"{target.url} gave no answer within {timeout:.3g} s")


def request_error(target: Target, message: object, kind: type[errors.ServerError]) -> errors.ConanError:
    """Returns the error for a failed request. `kind` is what the status code suggests, which the text can overrule."""
    text = str(message)
    if refusal := read_refusal(text):
        return refusal
    summary = "is unavailable" if issubclass(kind, errors.UnreachableError) else "refused the request"
    kind, summary, *names = next((meaning[1:] for meaning in _MEANINGS if re.search(meaning[0], text)), (kind, summary))
    text = text.replace(target.token, "***") if target.token else text  # a proxy may echo what it was sent
    return kind(
        f"{target.url} {summary}: {' '.join(text.split())[:300]}", *(errors.Setting(f"Client.{one}") for one in names)
    )
