"""Calls that share requests, against the real server. Two held calls keep the client busy while others gather."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import numpy as np
import pytest

from conan_engine import AsyncClient, Cause, ServerError, TemplateError, UnreachableError
from conan_engine.client import batching
from conan_engine.client.replica import Replica
from helpers.clients import some_templates
from helpers.servers import CRASH, HELD, eventually, holding
from helpers.support import assert_matches_oracle


@pytest.fixture
def requests(monkeypatch):
    """The number of templates in each request that is sent."""
    sizes, infer = [], Replica.infer

    def counting(replica, call, part, timeout):
        if replica._target.model != "conan":  # which the supervisor calls from this process
            sizes.append(len(call.indices(part)))
        return infer(replica, call, part, timeout)

    monkeypatch.setattr(Replica, "infer", counting)
    return sizes


def held():
    (rows,) = some_templates(2)
    rows[0, 0] = HELD
    return [rows]


def test_a_lone_call_is_sent_at_once_by_its_caller(fleet, connect, monkeypatch, requests):
    monkeypatch.setattr(batching, "_Batch", None)
    client = connect(fleet.url("grpc"))
    for _ in range(3):
        client.aggregate(some_templates(2), role="probe")
    assert requests == [1, 1, 1]


@pytest.mark.parametrize("model", ["faulty", "padded"])
def test_waiting_calls_share_requests_and_get_their_own_answers(fleet, protocol, connect, monkeypatch, requests, model):
    monkeypatch.setattr(batching, "MAX_WAIT_SECONDS", 600)
    client, checkpoint = connect(fleet.url(protocol), model), fleet.checkpoints[model]
    calls = [some_templates(*range(1, 2 + i % 3), seed=i) for i in range(30)]
    calls[3][0] = calls[3][0].astype(np.float16)
    calls[7][1][0, 1] = calls[8][0][0, 1] = np.nan
    with ThreadPoolExecutor(32) as pool:
        with holding(fleet, model) as await_busy:
            first = [pool.submit(client.aggregate, held(), role="probe") for _ in range(2)]
            await_busy()
            eventually(lambda: len(requests) == 2)
            futures = [
                pool.submit(client.aggregate, call, role=("probe", "gallery")[i % 2], strict=i != 8, weights=i != 9)
                for i, call in enumerate(calls)
            ]
            eventually(lambda: len(requests) == 6)  # of 2, 4, 8 and 16 calls
        assert all(future.result() for future in first) and sum(requests) == 2 + sum(map(len, calls))
        assert (futures[7].exception().template, futures[7].exception().cause) == (1, Cause.MAGNITUDE)
        assert futures[8].result().status.tolist() == [Cause.MAGNITUDE, 0, 0]
        assert futures[9].result().weights.packed is None
        for i in {*range(30)} - {7, 8, 9}:
            result = futures[i].result()
            assert_matches_oracle(result, checkpoint, calls[i], ("probe", "gallery")[i % 2])
            assert result.vectors.base is None and result.weights.packed.base is None
    assert len(requests) == 6


def test_without_batching_each_call_is_a_request(fleet, connect, requests):
    client = connect(fleet.url("grpc"), batching=False)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda rows: client.aggregate([rows], role="probe"), some_templates(*[2] * 64)))
    assert requests == [1] * 64


@asynccontextmanager
async def busy_client(url, **options):
    """Yields a function that starts a call. Two are in flight already, so the next two will share a request."""
    async with AsyncClient(url, model="faulty", **options) as client:
        await client.limits()

        def start(templates):
            return asyncio.create_task(client.aggregate(templates, role="probe"))

        first = [start(some_templates(2)) for _ in range(2)]
        yield start
        await asyncio.gather(*first, return_exceptions=True)


@pytest.mark.parametrize(("value", "error"), [(CRASH, ServerError), (np.inf, TemplateError)])
def test_a_call_that_fails_the_model_touches_no_other(fleet, protocol, requests, value, error):
    bad, good = some_templates(3), some_templates(4)
    bad[0][0, 0] = value

    async def main():
        async with busy_client(fleet.url(protocol)) as start:
            return await asyncio.gather(start(bad), start(good), return_exceptions=True)

    failure, result = asyncio.run(main())
    assert isinstance(failure, error) and 2 in requests
    assert_matches_oracle(result, fleet.checkpoints["faulty"], good, "probe")


@pytest.mark.parametrize("is_sent", [False, True])
def test_a_cancelled_call_touches_no_other(fleet, protocol, requests, is_sent):
    good = some_templates(4)

    async def main():
        async with busy_client(fleet.url(protocol)) as start:
            with holding(fleet, "faulty"):
                cancelled, kept = start(held()), is_sent and start(good)
                await asyncio.sleep(0)
                while is_sent and len(requests) < 3:
                    await asyncio.sleep(0.01)
                cancelled.cancel()
                await asyncio.sleep(0)
            return await (kept or start(good))

    assert_matches_oracle(asyncio.run(main()), fleet.checkpoints["faulty"], good, "probe")
    assert requests == [1, 1, 1 + is_sent]


@pytest.mark.parametrize("turns", [1, 2, 10])
def test_cancelling_every_task_leaves_a_sound_client(fleet, wire, turns):
    line, good = wire(fleet.url("http")), some_templates(4)

    async def main():
        async with busy_client(line.url) as start:
            line.is_deaf = True
            for _ in range(3):
                start(good)
            for _ in range(turns):
                await asyncio.sleep(0)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            line.cut()
            line.is_deaf = line.is_cut = False
            return await asyncio.wait_for(asyncio.gather(*(start(good) for _ in range(5))), 60)

    for result in asyncio.run(main()):
        assert_matches_oracle(result, fleet.checkpoints["faulty"], good, "probe")


def test_a_call_does_not_wait_for_requests_that_hang_and_each_gets_its_own_error(fleet, wire, requests):
    line = wire(fleet.url("grpc"))

    async def main():
        async with busy_client(line.url, retry_for=0) as start:
            line.is_deaf = True
            calls = [start(some_templates(3)) for _ in range(3)]  # the third is too few for a batch
            while len(requests) < 4:
                await asyncio.sleep(0.001)
            assert not any(call.done() for call in calls)
            line.cut()
            return await asyncio.gather(*calls, return_exceptions=True)

    errors = asyncio.run(main())
    assert all(isinstance(error, UnreachableError) for error in errors) and len(set(map(id, errors))) == 3
    assert requests == [1, 1, 2, 1]


def test_threads_that_outlive_the_main_thread_lose_no_call(fleet):
    script = f"""
import threading, numpy, conan_engine
client = conan_engine.Client({fleet.url("grpc")!r}, model="d128")
client.wait_until_ready()
def work():
    threading.main_thread().join()
    for _ in range(10):
        client.aggregate([numpy.ones((2, 128))], role="probe")
    print(end=".")
for _ in range(8):
    threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "." * 8, done.stderr
