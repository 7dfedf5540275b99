"""Triton's gRPC protocol, on its protobuf messages directly: tritonclient's wrapper copies each tensor three times."""

import asyncio
from collections.abc import Mapping
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from conan_engine.client.cancellation import LateCancellingChannel
from conan_engine.client.fork import ForkSafeChannel
from conan_engine.client.pacing import SOCKET_BYTES
from conan_engine.client.settings import Target, Tls
from conan_engine.client.transport import (
    CONNECT_SECONDS,
    Header,
    Request,
    malformed_response,
    read_outputs,
    request_error,
    timeout_error,
)
from conan_engine.errors import AccessError, OverloadedError, ServerError, UnreachableError
from conan_engine.protocol import Tensors

_TOKEN_HEADER = "triton-grpc-protocol-token"
_METHODS = (
    "ServerMetadata",
    *(f"Model{name}" for name in ("Config", "Infer", "Metadata", "Ready", "Statistics")),
    *(f"SystemSharedMemory{name}" for name in ("Status", "Register", "Unregister")),
)
_PARAMETER_FIELDS = {str: "string_param", int: "int64_param", bool: "bool_param"}
_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # an `http_proxy` meant for downloads must not be handed embeddings
    ("grpc.enable_retries", 0),  # they keep a second copy of each request
    ("grpc.use_local_subchannel_pool", 1),  # a new client doesn't inherit another's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", CONNECT_SECONDS * 1000),  # in spite of its name, the time allowed to connect
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # a restarted server may have a new address
)
_ERROR_OF_STATUS: dict[str, type[ServerError]] = {
    "UNAVAILABLE": UnreachableError,
    "CANCELLED": UnreachableError,  # by a server that is stopping
    "RESOURCE_EXHAUSTED": OverloadedError,
    "UNAUTHENTICATED": AccessError,
    "PERMISSION_DENIED": AccessError,
}


class GrpcTransport:
    """A `Transport` on a gRPC channel: a blocking one for threads, or else one of `grpc.aio`."""

    def __init__(self, target: Target, *, blocking: bool) -> None:
        _keep_freed_pages()
        self._target, self._blocking = target, blocking
        metadata = ((_TOKEN_HEADER, target.token),) if target.token else None
        paths = {one: f"/inference.GRPCInferenceService/{one}" for one in _METHODS}
        connect = partial(_connect, target, target.tls and _credentials(target.tls))
        self._channel = LateCancellingChannel(
            ForkSafeChannel(connect, paths, metadata, blocking=blocking), blocking=blocking
        )

    async def infer(self, request: Request, version: str, timeout: float) -> Tensors:
        reply = await self._send("ModelInfer", encode(request, self._target.model, version, timeout), timeout)
        names = [output.name for output in reply.outputs]
        return read_outputs(zip(names, reply.raw_output_contents, strict=True), request.header)

    async def query(self, method: str, timeout: float, **fields: Any) -> dict[str, Any]:
        request = getattr(service_pb2, f"{method}Request")(**fields).SerializeToString()
        return MessageToDict(await self._send(method, request, timeout), preserving_proto_field_name=True)

    async def close(self) -> None:
        await self._channel.close()

    async def _send(self, method: str, message: bytes, timeout: float) -> Any:
        try:
            reply = (self._channel.call if self._blocking else self._channel.call_async)(method, message, timeout)
            return getattr(service_pb2, f"{method}Response").FromString(reply if self._blocking else await reply)
        except grpc.RpcError as error:
            code, text = error.code().name, error.details() or ""
        except TimeoutError:
            code, text = "DEADLINE_EXCEEDED", ""
        except (ValueError, grpc.aio.UsageError):  # the channel was closed meanwhile
            code, text = "CANCELLED", "the connection is closed"
        except asyncio.CancelledError:  # which is also what closing the channel does to its calls
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            code, text = "CANCELLED", "the connection is closed"
        except DecodeError:
            raise malformed_response() from None
        # Raised outside the handler, as gRPC's own error holds the request and the token.
        if code == "DEADLINE_EXCEEDED":
            raise timeout_error(self._target, timeout)
        raise request_error(self._target, text, _ERROR_OF_STATUS.get(code, ServerError))


@cache
def _keep_freed_pages() -> None:
    """Frees a large block, once, which raises glibc's dynamic mmap and trim thresholds.

    The trim threshold is twice the largest block freed so far, which a request and gRPC's copy of it would just exceed.
    Their memory would then go back to the system, and the next request would take two thousand page faults.
    """
    np.empty(2 * SOCKET_BYTES, np.uint8)


def _connect(target: Target, credentials: Any, library: Any) -> Any:
    """Opens a channel of `grpc` or `grpc.aio`."""
    address, tls = f"dns:///{target.netloc}", target.tls
    if not tls:
        return library.insecure_channel(address, _OPTIONS)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return library.secure_channel(address, credentials, (*_OPTIONS, *name))


def _credentials(tls: Tls) -> Any:
    files = tls.ca, tls.key or tls.cert, tls.cert
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


def encode(request: Request, model: str, version: str, timeout: float) -> bytes:
    """Serialises a `ModelInferRequest`. Protobuf lets fields be appended, so the tensors are copied only once."""
    message, before_lengths, before_roles = _preambles(request.header, model, version, timeout)
    pieces: list[Any] = [message, *request.rows, before_lengths, request.lengths, before_roles, request.roles]
    return b"".join(pieces)


@lru_cache(maxsize=1024)
def _preambles(header: Header, model: str, version: str, timeout: float) -> list[bytes]:
    """Returns the field key and length that precede each input's bytes. The first has the rest of the message too."""
    model += header.signature.model_suffix
    message, preambles = service_pb2.ModelInferRequest(model_name=model, model_version=version), []
    _set_parameters(message, header.parameters(timeout))
    for spec in header.outputs():
        message.outputs.add(name=spec.name)
    key = message.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2  # 2 is the wire type of length-delimited fields
    for spec, shape, size, shared in header.inputs():
        _set_parameters(message.inputs.add(name=spec.name, datatype=spec.datatype, shape=shape), shared)
        preambles.append(b"" if shared else _varint(key) + _varint(size))
    return [b"".join([message.SerializeToString(), *preambles[:-2]]), *preambles[-2:]]


def _set_parameters(message: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
