"""No gRPC request is cancelled just after it was sent, which can crash Triton, and yet no caller waits for that."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from conan_engine import AsyncClient, DeadlineError
from conan_engine.client import cancellation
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
