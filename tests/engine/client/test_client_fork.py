"""Forks of a process whose gRPC clients are busy: the children work, and the parent's calls all succeed."""

import subprocess
import sys

import pytest

from helpers.servers import HELD, holding

PRELUDE = """
import asyncio, multiprocessing, os, signal, subprocess, sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from conan_engine import AsyncClient, Client

signal.alarm(300)
url, rows, done = sys.argv[1], [np.ones((2, 128), np.float32)], threading.Event()
options = {"model": "d128", "retry_for": 0, "timeout": 120}

def call():
    with Client(url, **options) as client:
        assert client.aggregate(rows, role="probe").vectors.any()

async def call_async():
    async with AsyncClient(url, **options) as client:
        assert (await client.aggregate(rows, role="probe")).vectors.any()

def fork(work):
    child = multiprocessing.get_context("fork").Process(target=lambda: (signal.alarm(120), work()))
    child.start()
    child.join()
    return child.exitcode

def call_both():
    call()
    asyncio.run(call_async())
"""

BUSY = """
def keep_calling(client):
    while not done.is_set():
        client.aggregate(rows, role="probe")

async def keep_calling_async():
    async with AsyncClient(url, **options) as client:
        while not done.is_set():
            await client.aggregate(rows, role="probe")
            started.set()

started = threading.Event()
with Client(url, **options) as client, ThreadPoolExecutor(3) as pool:
    callers = [pool.submit(keep_calling, client) for _ in range(2)] + [pool.submit(asyncio.run, keep_calling_async())]
    started.wait()
    codes = [fork(call_both) for _ in range(12)]
    codes += [subprocess.run("true", preexec_fn=int).returncode for _ in range(8)]
    done.set()
    [caller.result() for caller in callers]
if not os.fork():  # this child finalises what it inherited
    signal.alarm(120)
    sys.exit(call_both())
print({*codes, os.wait()[1]})
"""

SLOW = f"""
held = [np.full((2, 128), {HELD}, np.float32)]

async def fork_in_the_loop():
    async with AsyncClient(url, **options | dict(model="faulty")) as client:
        waiting = asyncio.create_task(client.aggregate(held, role="probe"))
        await asyncio.to_thread(input)
        with Client(url, **options | dict(model="faulty")) as blocking:
            blocking.limits
            thread = asyncio.create_task(asyncio.to_thread(blocking.aggregate, held, role="probe"))
            codes = []
            for _ in range(2):  # the second finds the call that the first cancelled, sent again
                await asyncio.sleep(0.05)
                codes.append(fork(call_both))
            print(codes, flush=True)
            print(np.array_equal((await waiting).vectors, (await thread).vectors))

asyncio.run(fork_in_the_loop())
"""


def python(script, fleet):
    line, pipe = [sys.executable, "-c", PRELUDE + script, fleet.url("grpc")], subprocess.PIPE
    return subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True)


@pytest.mark.slow
def test_children_of_busy_threads_and_tasks_make_their_own_clients(fleet):
    with python(BUSY, fleet) as parent:
        assert parent.communicate()[0] == "{0}\n"


@pytest.mark.slow
def test_slow_calls_outlast_a_fork_by_their_own_event_loop(fleet):
    with python(SLOW, fleet) as parent:
        with holding(fleet, "faulty") as wait_until_held:
            wait_until_held()
            print(file=parent.stdin, flush=True)
            codes = parent.stdout.readline()
        assert (codes, parent.stdout.read()) == ("[0, 0]\n", "True\n")
