"""Measures a default `serve` under clients that give up on their requests, and after one that is far too large.

python bench/abuse.py MODEL [--precision int8]
"""

import json
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
import typer

from conan_engine import Client, ConanError
from conan_engine.protocol import self_test_rows

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.soak import megabytes, serve_command
from helpers.traffic import triton_inputs

THREADS, TIMEOUT, SECONDS = 48, 0.5, 10
LENGTH, REQUEST_BYTES, OVERSIZED_BYTES = 16, 4 << 20, 3 << 29


@contextmanager
def watching(process):
    """Yields a dict that has, after the block, the server's peak memory in MB, and whether it restarted."""
    report, samples, over = {}, [0], threading.Event()
    before = set(process.children(recursive=True))

    def watch():
        while not over.wait(0.25):
            with suppress(psutil.NoSuchProcess):
                samples.append(sum(megabytes(process)))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield report
    finally:
        over.set()
        thread.join()
    report |= {"peak_mb": round(max(samples)), "restarted": set(process.children(recursive=True)) != before}


def padded_inputs(rows):
    lengths = np.full((len(rows), 1), rows.shape[1], np.int32)
    return triton_inputs(embeddings=rows, lengths=lengths, role=np.zeros_like(lengths))


@contextmanager
def our_client(url, rows, timeout):
    with Client(url, timeout=timeout, retry_for=0, shared_memory=False) as client:
        yield partial(client.aggregate, rows, role="probe")


@contextmanager
def nvidia_client(url, rows, timeout):
    """It doesn't tell the model its timeout."""
    with triton.InferenceServerClient(url) as client:
        yield partial(client.infer, "conan", padded_inputs(rows), client_timeout=timeout)


CLIENTS = {
    "Client, gRPC": (our_client, "grpc"),
    "Client, HTTP": (our_client, "http"),
    "NVIDIA's client, gRPC": (nvidia_client, "grpc"),
}


def closed_loop(connect, threads, timeout, seconds):
    """Returns the outcomes of threads that each have a client, and call again as soon as a call ends."""
    end = time.monotonic() + seconds

    def work(_):
        outcomes = Counter()
        with connect(timeout) as call:
            while time.monotonic() < end:
                try:
                    due = min(time.monotonic() + timeout, end)  # a call of several requests can outlast its timeout
                    call()
                    outcomes["answered"] += time.monotonic() < due
                    outcomes["of those, in the second half"] += end - seconds / 2 < time.monotonic() < due
                except ConanError as error:
                    outcomes[type(error).__name__] += 1
                except triton.InferenceServerException as error:
                    outcomes[error.status()] += 1
        return outcomes

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads)), Counter())


def impatient(process, connect, small_call):
    closed_loop(connect, 4, 60, 1)
    unloaded = closed_loop(connect, 4, 60, SECONDS / 2)["answered"] / (SECONDS / 2)
    with watching(process) as report:
        outcomes = closed_loop(connect, THREADS, TIMEOUT, SECONDS)
        start = time.monotonic()
        small_call()
        report["small_call_after_s"] = round(time.monotonic() - start, 3)
    share = outcomes["answered"] / SECONDS / unloaded
    return {"unloaded_per_s": round(unloaded), "share_answered": round(share, 2), "calls": outcomes, **report}


def oversized(process, url, dim):
    inputs = padded_inputs(np.ones((1, OVERSIZED_BYTES // 4 // dim, dim), np.float32))
    before = megabytes(process)
    with watching(process) as report, triton.InferenceServerClient(url) as client:
        start = time.monotonic()
        try:
            client.infer("conan", inputs)
        except triton.InferenceServerException as error:
            report |= {"error": error.message(), "seconds": round(time.monotonic() - start, 1)}
    time.sleep(2)
    memory, shared = np.subtract(megabytes(process), before).round().tolist()
    return report | {"kept_mb": memory, "kept_in_dev_shm_mb": shared}


def main(model: Path, precision: str = "fp32"):
    """Each load meets a new server, which is the hardest case, as that has yet to fault in its memory."""
    for name, (connect, protocol) in CLIENTS.items():
        with serve_command(model, "--precision", precision) as (process, ready), Client(ready["grpc"]) as client:
            template = self_test_rows(LENGTH, client.limits.dim, client.limits.row_norm)
            rows = np.stack([template] * (REQUEST_BYTES // template.nbytes))
            small_call = partial(client.aggregate, [template], role="probe")
            report = impatient(process, partial(connect, ready[protocol], rows), small_call)
        print(f"{name:<24}{json.dumps(report)}")
    with serve_command(model, "--precision", precision) as (process, ready):
        print(f"{'oversized':<24}{json.dumps(oversized(process, ready['grpc'], template.shape[1]))}")


if __name__ == "__main__":
    typer.run(main)
