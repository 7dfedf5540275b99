"""HTTP for asyncio, on aiohttp."""

from collections.abc import AsyncIterator

import aiohttp

from conan_engine.client.http import Body, HttpTransport, Reply
from conan_engine.client.settings import Target
from conan_engine.client.transport import CONNECT_SECONDS, request_error, timeout_error
from conan_engine.errors import UnreachableError

_WRITTEN_AT_ONCE = 1 << 20
"""aiohttp warns of a larger body, unless it comes in pieces."""


class AsyncHttp(HttpTransport):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._root, self._server_name = target.url.rstrip("/"), target.tls.server_name if target.tls else None
        connector = aiohttp.TCPConnector(ssl=target.tls.context() if target.tls else True, limit=0)
        self._session = aiohttp.ClientSession(
            connector=connector, cookie_jar=aiohttp.DummyCookieJar(), skip_auto_headers=["Accept-Encoding"]
        )

    async def exchange(self, path: str, body: Body | None, headers: dict[str, str], timeout: float) -> Reply:
        if self._session.closed:
            raise request_error(self._target, "the connection is closed", UnreachableError)
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._root + path,
                data=body and (body[0] if len(body) == 1 and len(body[0]) <= _WRITTEN_AT_ONCE else _pieces(body)),
                headers=headers,
                timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_SECONDS),
                allow_redirects=False,
                server_hostname=self._server_name,
            ) as reply:
                return Reply(reply.status, reply.headers, await reply.read())
        except aiohttp.ClientError as error:
            text = f"{error} {error.__cause__ or ''}"
        except TimeoutError:
            raise timeout_error(self._target, timeout) from None
        # Raised outside the handler, as aiohttp's own error may hold the token.
        raise request_error(self._target, text, UnreachableError)

    async def close(self) -> None:
        await self._session.close()


async def _pieces(body: Body) -> AsyncIterator[memoryview]:
    for piece in body:
        for start in range(0, len(piece), _WRITTEN_AT_ONCE):
            yield memoryview(piece)[start : start + _WRITTEN_AT_ONCE]
