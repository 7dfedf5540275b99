"""Triton's HTTP protocol with binary tensors, apart from the library that sends it."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from conan_engine.client.settings import Target
from conan_engine.client.transport import Place, Request, Shape, failure, input_layout, read_outputs
from conan_engine.errors import AccessError, OverloadedError, ServerError, UnreachableError
from conan_engine.protocol import STRICT, Tensors

T = TypeVar("T")

_HEADER_SIZE = "Inference-Header-Content-Length"
_KINDS: dict[int, type[ServerError]] = {
    401: AccessError,
    403: AccessError,
    429: OverloadedError,
    502: UnreachableError,
    503: UnreachableError,
    504: UnreachableError,
}


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class HttpTransport(ABC):
    def __init__(self, target: Target) -> None:
        self._target, self._model = target, f"models/{quote(target.model, safe='')}"
        self._headers = {"Authorization": f"Bearer {target.token}"} if target.token else {}

    @abstractmethod
    async def exchange(self, path: str, body: bytes | None, headers: dict[str, str], timeout: float) -> Reply:
        """A POST, or without a body a GET, to `path` under the server's URL. No redirect is followed."""

    @abstractmethod
    async def close(self) -> None: ...

    async def config(self, timeout: float) -> dict[str, Any]:
        return await self._get(f"{self._model}/config", timeout, dict)

    async def infer(self, request: Request, timeout: float) -> Tensors:
        header = _header(request.shape, request.place, request.strict)
        body, headers = b"".join((header, *request.buffers)), {_HEADER_SIZE: str(len(header))}
        return read_outputs(_outputs(await self._send(f"{self._model}/infer", body, timeout, headers)), request.shape)

    async def statistics(self, timeout: float) -> list[dict[str, Any]]:
        return await self._get(f"{self._model}/stats", timeout, lambda reply: list(reply["model_stats"]))

    async def regions(self, timeout: float) -> list[str]:
        return await self._get("systemsharedmemory/status", timeout, lambda reply: [str(one["name"]) for one in reply])

    async def register(self, name: str, size: int, timeout: float) -> None:
        body = json.dumps({"key": f"/{name}", "offset": 0, "byte_size": size}).encode()
        await self._send(f"systemsharedmemory/region/{name}/register", body, timeout)

    async def unregister(self, name: str, timeout: float) -> None:
        await self._send(f"systemsharedmemory/region/{name}/unregister", b"", timeout)

    async def _get(self, path: str, timeout: float, read: Callable[[Any], T]) -> T:
        reply = await self._send(path, None, timeout)
        try:
            return read(json.loads(reply.body))
        except (LookupError, TypeError, ValueError):
            raise ServerError(f"{self._target.url} isn't a Triton server") from None

    async def _send(self, path: str, body: bytes | None, timeout: float, more: Mapping[str, str] = {}) -> Reply:
        reply = await self.exchange(f"/v2/{path}", body, {**self._headers, **more}, timeout)
        if reply.status == 200:
            return reply
        try:
            message = json.loads(reply.body)["error"]
        except (LookupError, TypeError, ValueError):
            message = f"HTTP status {reply.status}"
        raise failure(self._target, message, _KINDS.get(reply.status, ServerError))


@lru_cache(maxsize=1024)
def _header(shape: Shape, place: Place | None, strict: bool) -> bytes:
    inputs = [
        {
            "name": port.name,
            "datatype": port.datatype,
            "shape": dims,
            "parameters": shared or {"binary_data_size": size},
        }
        for port, dims, size, shared in input_layout(shape, place)
    ]
    parameters = {"binary_data_output": True} | ({} if strict else {STRICT: False})
    return json.dumps({"inputs": inputs, "parameters": parameters}).encode()


def _outputs(reply: Reply) -> Iterator[tuple[str, memoryview]]:
    start = int(reply.headers[_HEADER_SIZE])
    for output in json.loads(reply.body[:start])["outputs"]:
        stop = start + output["parameters"]["binary_data_size"]
        yield output["name"], memoryview(reply.body)[start:stop]
        start = stop
