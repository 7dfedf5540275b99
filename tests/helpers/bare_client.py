"""All that a client does, in a Python that has only the package's own requirements. It talks to `test_client_bare`.

    python bare_client.py EXPECTED.npz URL... < lines

For each line that it reads, it waits for its four workers to make a few more calls, and writes the fingerprints seen.
"""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

for name in ("torch", "numba", "llvmlite", "safetensors", "pandas", "onnx", "onnxruntime", "triton", "cryptography"):
    sys.modules[name] = None

import numpy as np  # noqa: E402

from conan_engine import AsyncClient, Client, TemplateError  # noqa: E402

saved = dict(np.load(sys.argv[1]))
rows, lengths = saved["rows"], saved["lengths"]
templates = np.split(rows, np.cumsum(lengths)[:-1])
urls = {
    protocol: [url for url in sys.argv[2:] if ("://" in url) == (protocol == "http")] for protocol in ("grpc", "http")
}
stop, latest = threading.Event(), {}


def check(worker, result, streamed, refusals):
    assert np.abs(result.vectors - saved[str(result.fingerprint)]).max() < 1e-5
    assert [one.index for one in streamed] == [0, 1, 2] and [(type(e), e.template) for e in refusals] == [
        (TemplateError, 3)
    ]
    assert all(np.abs(one.vector - saved[str(one.fingerprint)][one.index]).max() < 1e-5 for one in streamed)
    latest.setdefault(worker, []).append(result.fingerprint)


def blocking(protocol):
    with Client(urls[protocol], retry_for=300) as client:
        while not stop.wait(0.05):
            result, refusals = client.aggregate(rows, lengths=lengths, role="probe"), []
            results = client.stream([*templates[:3], rows[:2] * np.nan], role="probe", on_refusal=refusals.append)
            check(f"sync {protocol}", result, list(results), refusals)


async def asynchronous(protocol):
    async with AsyncClient(urls[protocol], retry_for=300) as client:
        while not stop.wait(0.05):
            result, refusals = await client.aggregate(templates, role="probe"), []
            results = client.stream([*templates[:3], rows[:2] * np.nan], role="probe", on_refusal=refusals.append)
            check(f"async {protocol}", result, [one async for one in results], refusals)


async def both():
    await asyncio.gather(*map(asynchronous, urls))


with ThreadPoolExecutor() as pool:
    workers = [*(pool.submit(blocking, protocol) for protocol in urls), pool.submit(asyncio.run, both())]
    try:
        for _ in sys.stdin:
            latest = {}
            while (len(latest) < 4 or min(map(len, list(latest.values()))) < 3) and not any(w.done() for w in workers):
                time.sleep(0.02)
            if any(worker.done() for worker in workers):
                break
            print(*{fingerprint for seen in list(latest.values()) for fingerprint in seen[1:]}, flush=True)
    finally:
        stop.set()
    for worker in workers:
        worker.result()
