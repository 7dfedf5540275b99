"""The clients of a served model: `Client` for threads, and `AsyncClient` for asyncio.

The logic is written once, as coroutines that do no I/O of their own, and each client runs it with its own `runtime`.

- `settings` checks the constructor's arguments.
- `call` splits a call into requests, and assembles the result. `batching` merges small calls that are in flight
  together, and `stream` batches an endless iterable into calls.
- `core` pipelines the requests and retries them (`retry`) over the servers (`replica`).
- `grpc` and `http` implement `transport`. A new protocol is another `Transport`, chosen in `replica`. `fork` makes
  gRPC safe across a fork.
- `shared_memory` passes large requests to a local server through a `region` or a `cuda_region`.
- `health` checks a server with a self-test, for `probe` and for the supervisor.
"""

from conan_engine.client.asynchronous import AsyncClient
from conan_engine.client.blocking import Client
from conan_engine.client.stream import StreamResult

__all__ = ["AsyncClient", "Client", "StreamResult"]
