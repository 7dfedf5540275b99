"""Serves a checkpoint under mixed and unruly traffic, checks every answer, and watches the server's memory."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from conan_engine import Client, Engine
from conan_engine.checkpoint import Checkpoint
from conan_export.repository import write_repository
from helpers.traffic import Traffic, make_calls

SAMPLES = 60
SLACK_MB = 32
"""Room for the rise and fall of the allocators, and for a rare large batch."""


@contextmanager
def serve_command(repository, *options):
    """The process, and its ready line."""
    ports = [part for name in ("http", "grpc", "metrics") for part in (f"--{name}-port", "0")]
    line = [sys.executable, "-m", "conan_cli", "serve", repository, "--json", *ports, *options]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        try:
            yield psutil.Process(process.pid), json.loads(process.stdout.readline())
        finally:
            process.terminate()


def megabytes(process):
    """The private memory of a process and its descendants, and the memory of the files in /dev/shm that they map."""
    family = [process, *process.children(recursive=True)]
    # Not psutil's `memory_maps`, which counts every page, and so takes much of a core from the server.
    maps = "".join(Path(f"/proc/{member.pid}/maps").read_text() for member in family)
    mapped = set(re.findall(r"/dev/shm/.*", maps))
    private = sum(member.memory_info().rss - member.memory_info().shared for member in family)
    return private / 1e6, sum(Path(path).stat().st_blocks * 512 for path in mapped if Path(path).exists()) / 1e6


def soak(model, seconds, clients, pause, backend="cpu"):
    traffic = Traffic(make_calls([Engine.load(model, "cpu")]), pause=pause, bad_share=0.1)
    with tempfile.TemporaryDirectory() as scratch:
        write_repository(Checkpoint.load(model), repository := Path(scratch, "repository"), backend=backend)
        with serve_command(repository) as (process, ready):
            before, samples = set(process.children(recursive=True)), []
            # With no retries, which would hide a failure.
            callers = [Client(ready[("grpc", "http")[i % 2]], retry_for=0) for i in range(clients)]
            with traffic.running(callers), traffic.disturbed(ready["grpc"], ready["http"]):
                end = time.monotonic() + seconds
                while time.monotonic() < end or len(samples) < 3:
                    time.sleep(seconds / SAMPLES)
                    samples.append(megabytes(process))
            restarted = set(process.children(recursive=True)) != before
    # The first third is for buffers to reach their working size.
    memory, shared = np.array([np.median(third, axis=0) for third in np.array_split(samples, 3)]).T.round(1).tolist()
    is_flat = max(memory[2] - memory[1], shared[2] - shared[1]) <= SLACK_MB
    return {
        "passed": is_flat and not traffic.faults and not restarted,
        "calls": dict(sorted(traffic.outcomes.items())),
        "restarted": restarted,
        "memory_mb_by_third": memory,
        "dev_shm_mb_by_third": shared,
        "load_average": round(os.getloadavg()[1], 1),
    }
