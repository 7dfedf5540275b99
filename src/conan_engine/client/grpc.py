"""Triton's gRPC protocol, on its protobuf messages directly: tritonclient's wrapper copies each tensor three times."""

from __future__ import annotations

import asyncio
from functools import lru_cache
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from conan_engine.client.settings import Target, Tls
from conan_engine.client.transport import (
    CONNECT_SECONDS,
    Place,
    Request,
    Shape,
    failure,
    input_layout,
    misfit,
    read_outputs,
    silence,
)
from conan_engine.errors import AccessError, OverloadedError, ServerError, UnreachableError
from conan_engine.protocol import STRICT, Tensors

_TOKEN_HEADER = "triton-grpc-protocol-token"
_METHODS = (
    "ModelConfig",
    "ModelInfer",
    "ModelStatistics",
    "SystemSharedMemoryStatus",
    "SystemSharedMemoryRegister",
    "SystemSharedMemoryUnregister",
)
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
_KINDS: dict[str, type[ServerError]] = {
    "UNAVAILABLE": UnreachableError,
    "CANCELLED": UnreachableError,  # by a server that is stopping
    "RESOURCE_EXHAUSTED": OverloadedError,
    "UNAUTHENTICATED": AccessError,
    "PERMISSION_DENIED": AccessError,
}


class GrpcTransport:
    def __init__(self, target: Target, *, blocking: bool) -> None:
        self._target, self._blocking = target, blocking
        self._metadata = ((_TOKEN_HEADER, target.token),) if target.token else None
        library, address, tls = grpc if blocking else grpc.aio, f"dns:///{target.netloc}", target.tls
        if tls:
            name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
            self._channel = library.secure_channel(address, _credentials(tls), (*_OPTIONS, *name))
        else:
            self._channel = library.insecure_channel(address, _OPTIONS)
        self._methods = {one: self._channel.unary_unary(f"/inference.GRPCInferenceService/{one}") for one in _METHODS}

    async def config(self, timeout: float) -> dict[str, Any]:
        reply = await self._ask("ModelConfig", timeout, name=self._target.model)
        return dict(MessageToDict(reply.config, preserving_proto_field_name=True))

    async def infer(self, request: Request, timeout: float) -> Tensors:
        reply = await self._send("ModelInfer", encode(self._target.model, request), timeout)
        names = [one.name for one in reply.outputs]
        return read_outputs(zip(names, reply.raw_output_contents, strict=True), request.shape)

    async def statistics(self, timeout: float) -> list[dict[str, Any]]:
        reply = await self._ask("ModelStatistics", timeout, name=self._target.model)
        return [MessageToDict(one, preserving_proto_field_name=True) for one in reply.model_stats]

    async def regions(self, timeout: float) -> list[str]:
        return list((await self._ask("SystemSharedMemoryStatus", timeout)).regions)

    async def register(self, name: str, size: int, timeout: float) -> None:
        await self._ask("SystemSharedMemoryRegister", timeout, name=name, key=f"/{name}", byte_size=size)

    async def unregister(self, name: str, timeout: float) -> None:
        await self._ask("SystemSharedMemoryUnregister", timeout, name=name)

    async def close(self) -> None:
        closing = self._channel.close()
        if not self._blocking:
            await closing

    async def _ask(self, method: str, timeout: float, **fields: Any) -> Any:
        return await self._send(method, getattr(service_pb2, f"{method}Request")(**fields).SerializeToString(), timeout)

    async def _send(self, method: str, message: bytes, timeout: float) -> Any:
        try:
            reply = self._methods[method](message, timeout=timeout, metadata=self._metadata)
            return getattr(service_pb2, f"{method}Response").FromString(reply if self._blocking else await reply)
        except grpc.RpcError as error:
            code, text = error.code().name, error.details() or ""
        except (ValueError, grpc.aio.UsageError):  # the channel was closed meanwhile
            code, text = "CANCELLED", "the connection is closed"
        except asyncio.CancelledError:  # which is also what closing the channel does to its calls
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            code, text = "CANCELLED", "the connection is closed"
        except DecodeError:
            raise misfit() from None
        # Raised out here, as gRPC's own error holds the request and the token.
        if code == "DEADLINE_EXCEEDED":
            raise silence(self._target, timeout)
        raise failure(self._target, text, _KINDS.get(code, ServerError))


def _credentials(tls: Tls) -> Any:
    files = tls.ca, tls.key or tls.cert, tls.cert
    return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


def encode(model: str, request: Request) -> bytes:
    """A `ModelInferRequest`. Protobuf allows fields to be appended, so the tensors needn't pass through its classes."""
    parts: list[Any] = []
    for part in zip(_preambles(model, request.shape, request.place, request.strict), request.buffers, strict=True):
        parts += part
    return b"".join(parts)


@lru_cache(maxsize=1024)
def _preambles(model: str, shape: Shape, place: Place | None, strict: bool) -> list[bytes]:
    """What precedes each input's bytes: its field's key and length, and before the first, the rest of the message."""
    message, preambles = service_pb2.ModelInferRequest(model_name=model), []
    if not strict:
        message.parameters[STRICT].bool_param = False
    key = message.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2
    for port, dims, size, shared in input_layout(shape, place):
        tensor = message.inputs.add(name=port.name, datatype=port.datatype, shape=dims)
        for name, value in shared.items():
            setattr(tensor.parameters[name], "string_param" if isinstance(value, str) else "int64_param", value)
        if not shared:
            preambles.append(_varint(key) + _varint(size))
    return [message.SerializeToString() + preambles[0], *preambles[1:]]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
