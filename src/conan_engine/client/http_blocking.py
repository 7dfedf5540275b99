"""HTTP for threads, on urllib3: tritonclient's HTTP client isn't thread-safe."""

from urllib.parse import quote, urlsplit

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ReadTimeoutError

from conan_engine.client.http import Body, HttpTransport, Reply
from conan_engine.client.settings import Target
from conan_engine.client.transport import CONNECT_SECONDS, request_error, timeout_error
from conan_engine.errors import UnreachableError

_KEPT_CONNECTIONS = 256


class BlockingHttp(HttpTransport):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        tls = {"ssl_context": target.tls.context(), "server_hostname": target.tls.server_name} if target.tls else {}
        self._root = quote(urlsplit(target.url).path.rstrip("/"), safe="/%")
        self._pool = urllib3.connection_from_url(target.url, maxsize=_KEPT_CONNECTIONS, retries=False, **tls)

    async def exchange(self, path: str, body: Body | None, headers: dict[str, str], timeout: float) -> Reply:
        # urllib3 also sends under the time allowed to connect, so only a request without a body can have less.
        waits = urllib3.Timeout(total=timeout, connect=timeout if body else CONNECT_SECONDS)
        method = "GET" if body is None else "POST"
        try:
            reply = self._pool.urlopen(method, self._root + path, body, headers, redirect=False, timeout=waits)
            return Reply(reply.status, reply.headers, reply.data)
        except HTTPError as error:
            # A timeout while sending comes as a broken connection.
            timed_out = not isinstance(error, ConnectTimeoutError) and any(
                isinstance(one, ReadTimeoutError | TimeoutError) for one in (error, *error.args)
            )
            text = str(error.__cause__ or error)
        raise timeout_error(self._target, timeout) if timed_out else request_error(self._target, text, UnreachableError)

    async def close(self) -> None:
        self._pool.close()
