"""Measures how much of the engine's rate reaches a server's callers, by each way of calling. Every answer is checked.

python bench/served_rates.py [--model MODEL] [--data X.npy] [--backend cuda] [--instances N]
"""

import asyncio
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import typer

from conan_bench.workload import mixed_lengths
from conan_engine import AsyncClient, Client, Engine
from conan_engine.config import PRESETS
from conan_engine.data import load_dataset
from conan_export.repository import Layout
from conan_export.serving import serve
from conan_kernels.cores import usable_cores

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.cases import INVARIANCE_BOUNDS
from helpers.support import on_host, random_checkpoint

TASKS, THREADS, PROCESSES = 128, 64, 8 if usable_cores() >= 16 else 4
SHARES = {
    "gRPC, float32": 0.40,
    "gRPC, float16": 0.50,
    "HTTP, float32": 0.36,
    "shared memory": 0.64,
    "stream": 0.32,
    f"{TASKS} tasks": 0.20,
    f"{THREADS} threads": 0.12,
    "in process, a list": 1 / 1.1,
}
"""The targets on two cores, as shares of the engine's rate on one packed array."""
GPU_RATES = {"CUDA tensors": 1e6, "shared memory": 120e3, f"{PROCESSES} processes": 50e3, f"{TASKS} tasks": 20e3}
"""The targets on an H100, in templates a second."""


@cache
def workload(data, backend):
    """Returns packed rows, lengths and roles: a file's four times over, or generated ones. float16 holds the values."""
    if data:
        dataset = load_dataset(data)
        rows = np.tile(np.asarray(dataset.rows(), np.float16), (4, 1))
        return rows.astype(np.float32), np.tile(dataset.lengths, 4), np.tile(dataset.roles, 4)
    rng = np.random.default_rng(0)
    lengths, roles = (np.full(8192, 32), np.arange(8192) % 2) if backend == "cuda" else mixed_lengths(rng, 6000)
    rows = np.repeat(rng.standard_normal((len(lengths), 512), np.float32), lengths, 0)
    rows += rng.standard_normal(rows.shape, np.float32)
    return (rows / 32).astype(np.float16).astype(np.float32), lengths, roles


@cache
def client_of_process(url):
    return Client(url, shared_memory=False)


def send_share(url, data, backend, index):
    """Sends one process's share of the templates. Its vectors come back through a pipe, which is timed too."""
    rows, lengths, roles = workload(data, backend)
    first, stop = (len(lengths) * one // PROCESSES for one in (index, index + 1))
    rows = rows[lengths[:first].sum() : lengths[:stop].sum()]
    return client_of_process(url).aggregate(rows, lengths=lengths[first:stop], role=roles[first:stop]).vectors


def ways_of_calling(stack, engine, server, data):
    """Returns functions that each aggregate the whole workload, and return its vectors in order."""
    rows, lengths, roles = workload(data, engine.backend)
    items = list(zip(np.split(rows, np.cumsum(lengths)[:-1]), roles.tolist(), strict=True))
    templates, vectors = [template for template, _ in items], [None] * len(items)
    grpc, http = (stack.enter_context(Client(url, shared_memory=False)) for url in (server.grpc_url, server.http_url))
    shared = stack.enter_context(Client(server.grpc_url))
    runner, threads = stack.enter_context(asyncio.Runner()), stack.enter_context(ThreadPoolExecutor(THREADS))
    processes = stack.enter_context(ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")))
    buffer = shared.buffer(len(rows))
    buffer[:] = rows

    def one_call(aggregator, packed):
        return lambda: aggregator.aggregate(packed, lengths=lengths, role=roles).vectors

    def from_tasks(shared_memory):
        client = AsyncClient(server.grpc_url, shared_memory=shared_memory)
        stack.callback(lambda: runner.run(client.close()))

        async def task(first):
            for index in range(first, len(items), TASKS):
                vectors[index] = (await client.aggregate([items[index][0]], role=items[index][1])).vectors[0]

        async def tasks():
            await asyncio.gather(*map(task, range(TASKS)))

        return taking_vectors(lambda: runner.run(tasks()))

    def from_processes(url):
        share = partial(send_share, url, data, engine.backend)
        return lambda: np.concatenate(list(processes.map(share, range(PROCESSES))))

    def thread(first):
        for index in range(first, len(items), THREADS):
            vectors[index] = grpc.aggregate([items[index][0]], role=items[index][1]).vectors[0]

    def taking_vectors(run):
        def call():
            vectors[:] = [None] * len(items)
            run()
            return vectors

        return call

    ways = {
        "in process": one_call(engine, rows),
        "in process, a list": lambda: engine.aggregate(templates, role=roles).vectors,
        "gRPC, float32": one_call(grpc, rows),
        "gRPC, float16": one_call(grpc, rows.astype(np.float16)),
        "HTTP, float32": one_call(http, rows),
        "shared memory": one_call(shared, rows),
        "a shared buffer": one_call(shared, buffer),
        "stream": lambda: [one.vector for one in grpc.stream(items)],
        f"{TASKS} tasks": from_tasks(shared_memory=False),
        f"{TASKS} tasks, shared": from_tasks(shared_memory=True),
        f"{THREADS} threads": taking_vectors(lambda: list(threads.map(thread, range(THREADS)))),
        f"{PROCESSES} processes": from_processes(server.grpc_url),
        f"{PROCESSES} processes, HTTP": from_processes(server.http_url),
    }
    if engine.backend == "cuda":
        import torch

        ways["CUDA tensors"] = one_call(shared, torch.from_numpy(rows).cuda())
    return ways


def main(
    model: Path | None = None,
    data: Path | None = None,
    backend: str = "cpu",
    precision: str = "",
    rounds: int = 9,
    instances: int = 1,
):
    """Without MODEL, the weights are random: `compact` in int8 on the CPU, and `paper` in fp32 on a GPU."""
    precision = precision or ("fp32" if backend == "cuda" else "int8")
    with ExitStack() as stack:
        if model is None:
            model = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.safetensors")
            random_checkpoint(hidden=PRESETS["paper" if backend == "cuda" else "compact"]).save(model)
        engine = Engine.load(model, backend, precision)
        server = stack.enter_context(
            serve(model, backend=backend, precision=precision, layout=Layout(instances=instances), shared_memory=True)
        )
        ways = ways_of_calling(stack, engine, server, data)
        expected, seconds, failures = on_host(ways["in process"]()), {name: [] for name in ways}, {}
        try:
            # In turns, so that a slow spell of the machine touches every way alike.
            for _, (name, call) in product(range(rounds + 1), ways.items()):
                try:
                    if name not in failures:
                        seconds[name].append(time_and_check(call, expected, INVARIANCE_BOUNDS[precision]))
                except Exception:  # the other ways are still worth their figures
                    failures[name] = traceback.format_exc()
        finally:  # an interrupted run still gives the rounds that it finished
            timed = {name: times[1:] or times for name, times in seconds.items() if times and name not in failures}
            print_rates({name: len(expected) / np.median(times) for name, times in timed.items()}, backend)
            for name, failure in failures.items():
                print(f"{name} failed: {failure}", file=sys.stderr)
    raise typer.Exit(int(bool(failures)))


def time_and_check(call, expected, bound):
    start = time.perf_counter()
    vectors = call()
    seconds = time.perf_counter() - start
    assert np.linalg.norm(np.array(vectors) - expected, axis=1).max() <= bound
    return seconds


def print_rates(rates, backend):
    report = {}
    for name, rate in rates.items():
        share = rate / rates["in process"]
        report[name] = {"templates_per_s": round(rate), "share": round(share, 3)}
        figure, targets = (rate, GPU_RATES) if backend == "cuda" else (share, SHARES)
        if name in targets:
            report[name] |= {"target": round(targets[name], 3), "is_met": bool(figure >= targets[name])}
    print(*(f"{name:<20}{json.dumps(row)}" for name, row in report.items()), sep="\n")


if __name__ == "__main__":
    typer.run(main)
