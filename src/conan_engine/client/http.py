"""Triton's HTTP protocol with binary tensors, apart from the library that sends the bytes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from conan_engine.client.settings import Target
from conan_engine.client.transport import Header, read_outputs, request_error
from conan_engine.errors import AccessError, OverloadedError, ServerError, UnreachableError
from conan_engine.protocol import STRICT, Tensors

_HEADER_SIZE = "Inference-Header-Content-Length"
_ERROR_OF_STATUS: dict[int, type[ServerError]] = {
    **dict.fromkeys((401, 403), AccessError),
    429: OverloadedError,
    **dict.fromkeys((502, 503, 504), UnreachableError),
}
_ROUTES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "ServerMetadata": ("", dict),
    "ModelReady": ("/models/{}/ready", lambda _: {"ready": True}),  # otherwise the status isn't 200
    "ModelConfig": ("/models/{}/config", lambda reply: {"config": dict(reply)}),
    "ModelStatistics": ("/models/{}/stats", lambda reply: {"model_stats": list(reply["model_stats"])}),
    "SystemSharedMemoryStatus": ("/systemsharedmemory/status", lambda reply: {"regions": [r["name"] for r in reply]}),
    "SystemSharedMemoryRegister": ("/systemsharedmemory/region/{}/register", dict),
    "SystemSharedMemoryUnregister": ("/systemsharedmemory/region/{}/unregister", dict),
}
"""For each gRPC method: its path, and the function that gives its reply the form that gRPC's has."""


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class HttpTransport(ABC):
    """A `Transport` over HTTP. A subclass sends the bytes."""

    def __init__(self, target: Target) -> None:
        self._target, self._infer_path = target, f"/models/{quote(target.model, safe='')}/infer"
        self._headers = {"Authorization": f"Bearer {target.token}"} if target.token else {}

    @abstractmethod
    async def exchange(self, path: str, body: bytes | None, headers: dict[str, str], timeout: float) -> Reply:
        """Sends a POST, or without a body a GET, to `path` under the server's URL. No redirect is followed."""

    async def infer(self, header: Header, buffers: Sequence[Any], timeout: float) -> Tensors:
        text = _encode(header)
        reply = await self._send(self._infer_path, b"".join((text, *buffers)), timeout, {_HEADER_SIZE: str(len(text))})
        return read_outputs(_outputs(reply), header)

    async def query(self, method: str, timeout: float, name: str = "", **fields: Any) -> dict[str, Any]:
        path, convert = _ROUTES[method]
        body = json.dumps(fields).encode() if path.endswith("register") else None
        reply = await self._send(path.format(quote(name, safe="")), body, timeout)
        try:
            return convert(json.loads(reply.body or "{}"))
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"{self._target.url} isn't a Triton server") from None

    async def _send(self, path: str, body: bytes | None, timeout: float, headers: Mapping[str, str] = {}) -> Reply:
        reply = await self.exchange(f"/v2{path}", body, {**self._headers, **headers}, timeout)
        if reply.status == 200:
            return reply
        try:
            message = json.loads(reply.body)["error"]
        except (LookupError, TypeError, ValueError):
            message = f"HTTP status {reply.status}"
        raise request_error(self._target, message, _ERROR_OF_STATUS.get(reply.status, ServerError))


@lru_cache(maxsize=1024)
def _encode(header: Header) -> bytes:
    """Returns the JSON that precedes the tensors in a request's body."""
    inputs = []
    for spec, shape, size, shared in header.inputs():
        location = shared or {"binary_data_size": size}
        inputs.append({"name": spec.name, "datatype": spec.datatype, "shape": shape, "parameters": location})
    parameters = {"binary_data_output": True} | ({} if header.strict else {STRICT: False})
    return json.dumps({"inputs": inputs, "parameters": parameters}).encode()


def _outputs(reply: Reply) -> Iterator[tuple[str, memoryview]]:
    """Yields the name and the bytes of each output."""
    start = int(reply.headers[_HEADER_SIZE])
    for output in json.loads(reply.body[:start])["outputs"]:
        stop = start + output["parameters"]["binary_data_size"]
        yield output["name"], memoryview(reply.body)[start:stop]
        start = stop
