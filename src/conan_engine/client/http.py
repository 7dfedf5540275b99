"""Triton's HTTP protocol with binary tensors, on urllib3: tritonclient's HTTP client isn't thread-safe."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from http import HTTPStatus
from itertools import chain
from typing import Any
from urllib.parse import quote, urlsplit

import urllib3
from urllib3.exceptions import HTTPError, NewConnectionError

from conan_engine.client.errors import DeadlineError, ServerError, UnreachableError
from conan_engine.client.transport import Request, Shape, input_layout, one_line, read_outputs, rejection
from conan_engine.errors import ConanError
from conan_engine.wire import Tensors

_HEADER_SIZE = "Inference-Header-Content-Length"
_KEPT_CONNECTIONS = 64


class HttpTransport:
    def __init__(self, url: str, model: str, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._path = f"{urlsplit(url).path.rstrip('/')}/v2/models/{quote(model, safe='')}"
        self._pool = urllib3.connection_from_url(url, timeout=timeout, maxsize=_KEPT_CONNECTIONS, retries=False)

    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._send("GET", "config").data))
        except (TypeError, ValueError):
            raise ServerError(f"{self._url} isn't a Triton server") from None

    def infer(self, request: Request) -> Tensors:
        reply = self._send("POST", "infer", *encode(request))
        return read_outputs(_outputs(reply.data, reply.headers.get(_HEADER_SIZE, "")), request.shape)

    def close(self) -> None:
        self._pool.close()

    def _send(
        self, method: str, action: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        try:
            reply = self._pool.urlopen(method, f"{self._path}/{action}", body, headers, redirect=False)
        except HTTPError as error:
            raise self._failure(error) from None
        if reply.status == HTTPStatus.OK:
            return reply
        try:
            message = str(json.loads(reply.data)["error"])
        except (LookupError, TypeError, ValueError):
            message = f"HTTP status {reply.status}"
        if reply.status in (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE):
            raise UnreachableError(f"no HTTP server is available at {self._url}: {one_line(message)}")
        raise rejection(self._url, message)

    def _failure(self, error: HTTPError) -> ConanError:
        # urllib3 counts a refused connection as a timeout, and a timeout while sending as a broken connection.
        timed_out = any(isinstance(one, urllib3.exceptions.TimeoutError | TimeoutError) for one in (error, *error.args))
        if timed_out and not isinstance(error, NewConnectionError):
            return DeadlineError(f"{self._url} gave no answer within {self._timeout:g} s")
        return UnreachableError(f"no HTTP server is available at {self._url}: {one_line(error.__cause__ or error)}")


def encode(request: Request) -> tuple[bytes, dict[str, str]]:
    """The body and the headers."""
    header = _header(request.shape)
    return b"".join(chain([header], *request.buffers)), {_HEADER_SIZE: str(len(header))}


@lru_cache(maxsize=1024)
def _header(shape: Shape) -> bytes:
    inputs = [
        {"name": port.name, "datatype": port.wire_type, "shape": dims, "parameters": {"binary_data_size": size}}
        for port, dims, size in input_layout(shape)
    ]
    return json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()


def _outputs(body: bytes, header_size: str) -> Iterator[tuple[str, memoryview]]:
    start = int(header_size)
    for output in json.loads(body[:start])["outputs"]:
        stop = start + output["parameters"]["binary_data_size"]
        yield output["name"], memoryview(body)[start:stop]
        start = stop
