"""The client for threads."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self
from urllib.parse import urlsplit

from conan_engine.client.call import Call, MixedModelsError
from conan_engine.client.errors import DeadlineError, ServerError, UnreachableError
from conan_engine.client.limits import Limits
from conan_engine.client.transport import Transport
from conan_engine.errors import InputError, TemplateError
from conan_engine.result import Outputs, Result
from conan_engine.serving.known import known_rows
from conan_engine.templates import Role, Templates
from conan_engine.wire import MODEL_NAME, Group, Tensors

_WINDOW_REQUESTS = 6
_WINDOW_BYTES = 32 << 20
"""What one call keeps in flight. A larger template goes alone."""
_THREADS = 32
_STARTS = 3


class Client:
    """Calls a served model. It may be shared between threads, and connects when it is first used.

    `url` is "host:port" for gRPC, or "http://host:port". `timeout` is in seconds, for each request of a call.
    """

    def __init__(self, url: str = "127.0.0.1:8001", *, model: str = MODEL_NAME, timeout: float = 60) -> None:
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise InputError(f"the timeout must be a positive number of seconds, not {timeout!r}")
        self.url, self.model = url, model
        self._transport = _transport(url, model, timeout)
        self._threads = ThreadPoolExecutor(_THREADS, "conan client")
        self._limits: Limits | None = None
        self._closed = False

    @property
    def limits(self) -> Limits:
        """The model's dimension and limits, read from the server."""
        if self._closed:
            raise InputError("the client is closed")
        limits = self._limits = self._limits or Limits.from_config(self._transport.config())
        return limits

    def aggregate(self, templates: Any, *, role: Role, lengths: Any = None) -> Result:
        """As `Engine.aggregate`, for any number of templates. All of a result comes from one checkpoint."""
        if isinstance(templates, Iterator):
            templates = list(templates)  # a second start reads them again
        for _ in range(_STARTS):
            remembered = self._limits
            try:
                return self._aggregate(templates, role, lengths, self.limits)
            except MixedModelsError:
                self._limits = None
            except (UnreachableError, DeadlineError):
                self._limits = None
                raise
            except (ServerError, TemplateError):
                # The fault may be that another model, with other limits, has taken the place of the one remembered.
                self._limits = None if remembered else self._limits
                if remembered in (None, self._limits or self.limits):
                    raise
        raise ServerError(f"{self.url} keeps answering from different checkpoints, whose vectors can't be compared")

    def close(self) -> None:
        self._closed = True
        self._transport.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self.model!r} at {self.url}>"

    def _aggregate(self, templates: Any, role: Role, lengths: Any, limits: Limits) -> Result:
        read = Templates.read(templates, lengths, role, limits.dim, limits.max_rows).on_host()
        if not len(read):
            # Only an inference tells the fingerprint.
            known = self._aggregate([known_rows(1, limits.dim, limits.row_norm)], "gallery", None, limits)
            return Outputs.empty(read).result(read, known.fingerprint)
        call = Call(read, limits)
        if len(call.groups) == 1:
            call.accept(call.groups[0], self._send(call, call.groups[0]))
        else:
            self._pipeline(call)
        return call.result()

    def _pipeline(self, call: Call) -> None:
        window: deque[tuple[Group, Future[Tensors | TemplateError]]] = deque()

        def take_oldest() -> None:
            group, future = window.popleft()
            call.accept(group, future.result())

        try:
            for group in call.pending():
                while window and (
                    len(window) == _WINDOW_REQUESTS
                    or call.size(group) + sum(call.size(sent) for sent, _ in window) > _WINDOW_BYTES
                ):
                    take_oldest()
                window.append((group, self._threads.submit(self._send, call, group)))
            while window:
                take_oldest()
        finally:
            for _, future in window:
                future.cancel()

    def _send(self, call: Call, group: Group) -> Tensors | TemplateError:
        try:
            return self._transport.infer(call.request(group))
        except TemplateError as refusal:
            return refusal


def _transport(url: str, model: str, timeout: float) -> Transport:
    try:
        parts = urlsplit(url if "://" in url else f"grpc://{url}")
        is_plain = parts.hostname and not (parts.query or parts.fragment or "@" in parts.netloc)
        port = parts.port
    except (TypeError, ValueError):
        is_plain = False
    # Each protocol is imported only by those who use it.
    if is_plain and parts.scheme in ("http", "https"):
        from conan_engine.client.http import HttpTransport

        return HttpTransport(url, model, timeout)
    if is_plain and parts.scheme == "grpc" and port and not parts.path.strip("/"):
        from conan_engine.client.grpc import GrpcTransport

        return GrpcTransport(parts.netloc, model, timeout)
    raise InputError("the URL must be 'host:port' for gRPC, or 'http://host:port' for HTTP")
