"""Triton's gRPC protocol, on its protobuf messages directly: tritonclient's wrapper copies each tensor three times."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from tritonclient.grpc import service_pb2

from conan_engine.client.errors import DeadlineError, UnreachableError
from conan_engine.client.transport import Request, Shape, input_layout, one_line, read_outputs, rejection
from conan_engine.errors import ConanError
from conan_engine.wire import Tensors

_SERVICE = "/inference.GRPCInferenceService"
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # an `http_proxy` meant for downloads must not be handed embeddings
    ("grpc.enable_retries", 0),  # they keep a second copy of each request
    ("grpc.use_local_subchannel_pool", 1),  # a new client doesn't inherit another's backoff
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcTransport:
    def __init__(self, url: str, model: str, timeout: float) -> None:
        self._url, self._model, self._timeout = url, model, timeout
        self._channel = grpc.insecure_channel(f"dns:///{url}", _OPTIONS)
        self._config = self._channel.unary_unary(f"{_SERVICE}/ModelConfig")
        self._infer = self._channel.unary_unary(f"{_SERVICE}/ModelInfer")

    def config(self) -> dict[str, Any]:
        reply = self._send(self._config, service_pb2.ModelConfigRequest(name=self._model).SerializeToString())
        config = service_pb2.ModelConfigResponse.FromString(reply).config
        return dict(MessageToDict(config, preserving_proto_field_name=True))

    def infer(self, request: Request) -> Tensors:
        return decode(self._send(self._infer, encode(self._model, request)), request.shape)

    def close(self) -> None:
        self._channel.close()

    def _send(self, method: Any, message: bytes) -> Any:
        try:
            return method(message, timeout=self._timeout)
        except grpc.RpcError as error:
            raise self._failure(error.code(), error.details() or "") from None

    def _failure(self, code: Any, message: str) -> ConanError:
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineError(f"{self._url} gave no answer within {self._timeout:g} s")
        if code == grpc.StatusCode.UNAVAILABLE:
            return UnreachableError(f"no gRPC server is available at {self._url}: {one_line(message)}")
        return rejection(self._url, message)


def encode(model: str, request: Request) -> bytes:
    """A `ModelInferRequest`. Protobuf allows fields to be appended, so the tensors needn't pass through its classes."""
    parts: list[Any] = []
    for preamble, buffers in zip(_preambles(model, request.shape), request.buffers, strict=True):
        parts += preamble, *buffers
    return b"".join(parts)


def decode(reply: bytes, shape: Shape) -> Tensors:
    response = service_pb2.ModelInferResponse.FromString(reply)
    return read_outputs(zip([one.name for one in response.outputs], response.raw_output_contents, strict=True), shape)


@lru_cache(maxsize=1024)
def _preambles(model: str, shape: Shape) -> list[bytes]:
    """What precedes each input's bytes: its field's key and length, and before the first, the rest of the message."""
    message, preambles = service_pb2.ModelInferRequest(model_name=model), []
    key = message.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2
    for port, dims, size in input_layout(shape):
        message.inputs.add(name=port.name, datatype=port.wire_type, shape=dims)
        preambles.append(_varint(key) + _varint(size))
    return [message.SerializeToString() + preambles[0], *preambles[1:]]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
