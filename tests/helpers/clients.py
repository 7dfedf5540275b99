"""Both clients behind one face, a second real server, and a wire to cut."""

import asyncio
import inspect
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from conan_engine import AsyncClient, Client
from conan_export.repository import Layout
from conan_export.serving.server import Timeouts, run_server
from helpers.servers import SMALL, Fleet, add_model, unused_port
from helpers.support import faces, random_checkpoint


@contextmanager
def background_loop():
    """Yields a function that runs a coroutine on an event loop in another thread, and returns its result."""
    started, held = threading.Event(), []

    async def idle():
        held.extend([asyncio.get_running_loop(), asyncio.Event()])
        started.set()
        await held[1].wait()

    async def awaited(awaitable):
        return await awaitable

    thread = threading.Thread(target=asyncio.run, args=[idle()], daemon=True)
    thread.start()
    started.wait()
    try:
        yield lambda awaitable: asyncio.run_coroutine_threadsafe(awaited(awaitable), held[0]).result()
    finally:
        held[0].call_soon_threadsafe(held[1].set)
        thread.join()


class Awaited:
    """An `AsyncClient` that is called as a `Client` is."""

    def __init__(self, client, run):
        self.client, self.run = client, run

    def __getattr__(self, name):
        found = getattr(self.client, name)
        if name == "limits":
            return self.run(found())
        return (lambda *a, **k: self.run(found(*a, **k))) if inspect.iscoroutinefunction(found) else found

    def stream(self, *arguments, **options):
        results = self.client.stream(*arguments, **options)
        try:
            while result := self.run(anext(results, None)):
                yield result
        finally:
            self.run(results.aclose())


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """connect(url, model="d128", ...) gives a client of either kind, which is closed after the test."""
    with background_loop() as run:
        made = []

        def make(url, model="d128", **options):
            kind = Client if request.param == "sync" else AsyncClient
            client = kind(url, model=model, **options)
            made.append(client if kind is Client else Awaited(client, run))
            return made[-1]

        yield make
        for client in made:
            client.close()


@pytest.fixture(scope="session")
def spare(tmp_path_factory):
    """A server that allows shared memory. Its `d128` is another checkpoint than the fleet's, with a lower limit."""
    repository = tmp_path_factory.mktemp("spare")
    checkpoints = {"d128": random_checkpoint(1, **SMALL), "faulty": random_checkpoint(**SMALL)}
    add_model(repository, "d128", checkpoints["d128"], max_rows=50_000)
    add_model(repository, "faulty", checkpoints["faulty"], code="faulty.py")
    add_model(repository, "padded", checkpoints["d128"], padded=True)
    add_model(repository, "narrow", checkpoints["faulty"], code="faulty.py", layout=Layout(max_batch=1, max_queue=1))
    with run_server(repository, shared_memory=True, timeouts=Timeouts(hang=600)) as server:
        yield Fleet(server, repository, checkpoints)


def some_templates(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [faces(rng, length, 128) for length in lengths]


def several_requests(seed=0):
    """Templates that are too many for one request."""
    return some_templates(2, 700, 30, 1100, 3, 3500, 400, 3300, seed=seed)


class Relay:
    """A TCP relay to a real server. While `is_cut` it hangs up, and while `is_deaf` it passes nothing on."""

    def __init__(self, run, url, tls):
        self._run, self._writers = run, set()
        self.is_cut = self.is_deaf = False
        self.cut_after = None  # bytes
        self.sent = bytearray()
        self.lead_to(url)
        self._listener = run(asyncio.start_server(self._join, sock=unused_port(), ssl=tls))
        scheme = ("https://" if tls else "http://") if "://" in url else ""
        self.url = f"{scheme}127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"

    def lead_to(self, url):
        """For new connections."""
        self._port = int(url.rpartition(":")[2])

    def cut(self):
        self._run(self._cut())

    def close(self):
        self._run(self._cut(closing=True))

    async def _cut(self, closing=False):
        self.is_cut = True
        if closing:
            self._listener.close()
        while self._writers:
            self._writers.pop().transport.abort()

    async def _join(self, from_client, to_client):
        with suppress(asyncio.CancelledError):
            from_server, to_server = await asyncio.open_connection("127.0.0.1", port := self._port)
            self._writers |= {to_client, to_server}
            if self.is_cut or port != self._port:
                to_client.transport.abort()
            await asyncio.gather(self._pump(from_client, to_server, True), self._pump(from_server, to_client, False))

    async def _pump(self, reader, writer, is_outward):
        with suppress(OSError):
            while data := await reader.read(1 << 20):
                if is_outward:
                    self.sent += data
                    if self.cut_after is not None and len(self.sent) > self.cut_after:
                        self.cut_after = None
                        await self._cut()
                if not self.is_deaf and not writer.is_closing():
                    writer.write(data)
        writer.close()


@pytest.fixture
def wire():
    """wire(url, tls=None) gives a `Relay`. With an `SSLContext` it ends TLS, as a proxy before a server would."""
    with background_loop() as run:
        made = []

        def make(url, tls=None):
            made.append(Relay(run, url, tls))
            return made[-1]

        yield make
        for one in made:
            one.close()
