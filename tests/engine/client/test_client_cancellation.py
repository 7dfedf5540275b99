"""No gRPC request is cancelled just after it was sent, which can crash Triton, and yet no caller waits for that."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from conan_engine import AsyncClient, DeadlineError, UnreachableError
from conan_engine.client import cancellation
from conan_engine.client.runtime import run_blocking
from helpers.servers import HELD, eventually, holding
from helpers.support import assert_matches_oracle

HELD_TEMPLATES = [np.full((2, 128), HELD, np.float32)]
PREFACE_BYTES, FRAME_HEADER_BYTES, RST_STREAM = 24, 9, 3


def cancellations(line):
    """How many streams the client has reset on its one HTTP/2 connection."""
    sent, start, count = bytes(line.sent), PREFACE_BYTES, 0
    while start + FRAME_HEADER_BYTES <= len(sent):
        count += sent[start + 3] == RST_STREAM
        start += FRAME_HEADER_BYTES + int.from_bytes(sent[start : start + 3])
    return count


@pytest.fixture
def always_young(monkeypatch):
    monkeypatch.setattr(cancellation, "MIN_AGE_SECONDS", 600)


async def cancel_a_held_call(client, wait_until_held):
    call = asyncio.create_task(client.aggregate(HELD_TEMPLATES, role="probe"))
    await asyncio.to_thread(wait_until_held)
    call.cancel()
    await asyncio.wait([call])
    assert call.cancelled()


def test_the_young_request_of_a_cancelled_call_runs_on(fleet, wire, always_young):
    line = wire(fleet.url("grpc"))

    async def main():
        async with AsyncClient(line.url, model="faulty", batching=False) as client:
            with holding(fleet, "faulty") as wait_until_held:
                await cancel_a_held_call(client, wait_until_held)
                await client.statistics()  # which a reset would have preceded

    asyncio.run(main())
    assert cancellations(line) == 0


def test_it_is_cancelled_once_it_is_old_enough(fleet, wire):
    line = wire(fleet.url("grpc"))

    async def main():
        async with AsyncClient(line.url, model="faulty", batching=False) as client:
            with holding(fleet, "faulty") as wait_until_held:
                await cancel_a_held_call(client, wait_until_held)
                await asyncio.to_thread(eventually, lambda: cancellations(line))

    asyncio.run(main())
    assert cancellations(line) == 1


def test_a_short_timeout_ends_the_call_and_not_its_request(fleet, wire, connect, always_young):
    line = wire(fleet.url("grpc"))
    client = connect(line.url, "faulty", timeout=1, retry_for=0)
    client.wait_until_ready()
    with holding(fleet, "faulty"), pytest.raises(DeadlineError, match="within 1 s"):
        client.aggregate(HELD_TEMPLATES, role="probe")
    client.close()
    assert cancellations(line) == 0


def test_closing_waits_for_a_young_request(fleet, connect, always_young):
    client = connect(fleet.url("grpc"), "faulty")
    with ThreadPoolExecutor() as pool, holding(fleet, "faulty") as wait_until_held:
        call = pool.submit(client.aggregate, HELD_TEMPLATES, role="probe")
        wait_until_held()
        assert not wait([call, pool.submit(client.close)], 0.2, "FIRST_COMPLETED").done
    assert_matches_oracle(call.result(), fleet.checkpoints["faulty"], HELD_TEMPLATES, "probe")


def test_a_closing_client_sends_nothing_more_and_leaves_no_thread(fleet, always_young):
    client = fleet.client("grpc", "faulty", timeout=60)
    with ThreadPoolExecutor() as pool, holding(fleet, "faulty") as wait_until_held:
        pool.submit(client.aggregate, HELD_TEMPLATES, role="probe")
        wait_until_held()
        transport = client._core.replicas[0]._transport
        pool.submit(client.close)
        eventually(lambda: transport._channel._is_closing)
        with pytest.raises(UnreachableError, match="closed"):
            run_blocking(transport.query("ServerMetadata", 60))  # as would the next request of a call under way
    eventually(lambda: not any(thread.is_alive() for thread in transport._channel._pool._threads))


def test_a_short_timeout_works_in_an_exit_handler(fleet):
    script = f"""if True:
        import atexit
        from conan_engine import Client
        client = Client({fleet.url("grpc")!r}, model="d128", timeout=0.09)
        client.wait_until_ready()
        atexit.register(lambda: client.wait_until_ready() or print("answered"))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "answered\n"
