"""The constructor that both clients share."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from conan_engine.client.core import Core
from conan_engine.client.retry import RetryPolicy
from conan_engine.client.runtime import Runtime
from conan_engine.client.settings import Tls, parse_targets, seconds
from conan_engine.files import PathLike
from conan_engine.protocol import MODEL_NAME


class BaseClient:
    """Checks a client's arguments, and sets up its `Core`."""

    _runtime: ClassVar[Callable[[], Runtime]]

    def __init__(
        self,
        url: str | Iterable[str] = "127.0.0.1:8001",
        *,
        model: str = MODEL_NAME,
        fingerprint: int | str | None = None,
        timeout: float = 60,
        retry_for: float | None = None,
        token: str | None = None,
        tls_ca: PathLike | None = None,
        tls_cert: PathLike | None = None,
        tls_key: PathLike | None = None,
        tls_server_name: str | None = None,
        shared_memory: bool = True,
        batching: bool = True,
    ) -> None:
        """Creates a client, which connects at its first call.

        `url` is "host:port" or "grpcs://host:port" for gRPC, or "http(s)://host:port". Several, in a list or between
        commas, share the load. `timeout` is in seconds, for each request. `retry_for` is for how many seconds a request
        is tried again while no server can take it: by default 30, at most `timeout`, and 1 until some server has
        answered. The `tls_` files are PEM; with any of these options "host:port" uses TLS. `shared_memory` is used with
        a server on loopback that allows it. With `batching`, small calls that are in flight together share requests.
        With a `fingerprint`, only the loaded version of the model that has it answers, even if it isn't the newest.
        """
        targets = parse_targets(url, model, Tls(tls_ca, tls_cert, tls_key, tls_server_name), token, fingerprint)
        retry_for = None if retry_for is None else seconds("retry_for", retry_for, may_be_zero=True)
        policy = RetryPolicy(seconds("the timeout", timeout), retry_for)
        self.url, self.model = ",".join(target.url for target in targets), model
        self._core = Core(targets, type(self)._runtime(), policy, shared_memory, batching)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model!r} at {self.url}>"
