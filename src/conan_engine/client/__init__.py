"""The clients of a served model.

`core` and what it imports hold all the logic, as coroutines that do no I/O of their own. `Client` runs them on threads
and `AsyncClient` on asyncio, each with its `Runtime`; `grpc` and `http` only carry requests.
"""

from conan_engine.client.asynchronous import AsyncClient
from conan_engine.client.blocking import Client
from conan_engine.client.stream import StreamResult

__all__ = ["AsyncClient", "Client", "StreamResult"]
