"""Triton's HTTP protocol with binary tensors, apart from the library that sends the bytes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

from conan_engine.client.settings import Target
from conan_engine.client.transport import Header, Request, read_outputs, request_error
from conan_engine.errors import AccessError, OverloadedError, ServerError, TooLargeError, UnreachableError
from conan_engine.protocol import Tensors

Body = Sequence[Any]
"""The pieces of a request's body, in order: bytes, or views of bytes."""

_SENT_IN_PLACE = 256 << 10
"""Larger rows go to the socket from the caller's array. For smaller ones, a copy costs less than two more writes."""
_HEADER_SIZE = "Inference-Header-Content-Length"
_ERROR_OF_STATUS: dict[int, type[ServerError]] = {
    **dict.fromkeys((401, 403), AccessError),
    413: TooLargeError,
    429: OverloadedError,
    **dict.fromkeys((502, 503, 504), UnreachableError),
}
# For each gRPC method: its path, and the function that gives its reply the form that gRPC's has.
_ROUTES: dict[str, tuple[str, Callable[[Any], dict[str, Any]]]] = {
    "ServerMetadata": ("", dict),
    "ModelReady": ("/models/{}/ready", lambda _: {"ready": True}),  # otherwise the status isn't 200
    "ModelConfig": ("/models/{}/config", lambda reply: {"config": dict(reply)}),
    "ModelStatistics": ("/models/{}/stats", lambda reply: {"model_stats": list(reply["model_stats"])}),
    "ModelMetadata": ("/models/{}", dict),
    "SystemSharedMemoryStatus": (
        "/systemsharedmemory/status",
        lambda reply: {"regions": [one["name"] for one in reply]},
    ),
    "SystemSharedMemoryRegister": ("/systemsharedmemory/region/{}/register", dict),
    "SystemSharedMemoryUnregister": ("/systemsharedmemory/region/{}/unregister", dict),
}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class HttpTransport(ABC):
    """A `Transport` over HTTP. A subclass sends the bytes."""

    def __init__(self, target: Target) -> None:
        self._target, self._model_path = target, f"/models/{quote(target.model, safe='')}"
        self._headers = {"Authorization": f"Bearer {target.token}"} if target.token else {}

    @abstractmethod
    async def exchange(self, path: str, body: Body | None, headers: dict[str, str], timeout: float) -> Reply:
        """Sends a POST, or without a body a GET, to `path` under the server's URL. No redirect is followed."""

    async def infer(self, request: Request, version: str, timeout: float) -> Tensors:
        header, rows, lengths, roles = request
        text = _encode(header, timeout)
        pieces: list[Any] = [text, *rows, lengths, roles]
        if len(rows) == 1 and rows[0].nbytes >= _SENT_IN_PLACE:
            body = [text, rows[0].data.cast("B"), b"".join(pieces[2:])]
        else:
            body = [b"".join(pieces)]
        model = self._model_path + header.signature.model_suffix
        path = f"{model}/versions/{version}/infer" if version else f"{model}/infer"
        return read_outputs(_outputs(await self._send(path, body, timeout, {_HEADER_SIZE: str(len(text))})), header)

    async def query(self, method: str, timeout: float, name: str = "", **fields: Any) -> dict[str, Any]:
        path, convert = _ROUTES[method]
        body = [json.dumps(fields).encode()] if path.endswith("register") else None
        reply = await self._send(path.format(quote(name, safe="")), body, timeout)
        try:
            return convert(json.loads(reply.body or "{}"))
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"{self._target.url} isn't a Triton server") from None

    async def _send(self, path: str, body: Body | None, timeout: float, headers: Mapping[str, str] = {}) -> Reply:
        if body:
            headers = {**headers, "Content-Length": str(sum(map(len, body)))}
        reply = await self.exchange(f"/v2{path}", body, {**self._headers, **headers}, timeout)
        if reply.status == 200:
            return reply
        try:
            message = json.loads(reply.body)["error"]
        except (LookupError, TypeError, ValueError):
            message = f"HTTP status {reply.status}"
        raise request_error(self._target, message, _ERROR_OF_STATUS.get(reply.status, ServerError))


@lru_cache(maxsize=1024)
def _encode(header: Header, timeout: float) -> bytes:
    """Returns the JSON that precedes the tensors in a request's body."""
    inputs = []
    for spec, shape, size, shared in header.inputs():
        location = shared or {"binary_data_size": size}
        inputs.append({"name": spec.name, "datatype": spec.datatype, "shape": shape, "parameters": location})
    outputs = [{"name": spec.name, "parameters": {"binary_data": True}} for spec in header.outputs()]
    return json.dumps({"inputs": inputs, "outputs": outputs, "parameters": header.parameters(timeout)}).encode()


def _outputs(reply: Reply) -> Iterator[tuple[str, memoryview]]:
    """Yields the name and the bytes of each output."""
    start = int(reply.headers[_HEADER_SIZE])
    for output in json.loads(reply.body[:start])["outputs"]:
        stop = start + output["parameters"]["binary_data_size"]
        yield output["name"], memoryview(reply.body)[start:stop]
        start = stop
