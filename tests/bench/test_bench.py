"""The load generator's bookkeeping and arithmetic, and the suites' table of targets."""

import threading
import time
from collections import Counter
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import scoreboard
from conan_bench import load as loads
from conan_bench.load import Load, Sample, Trace
from conan_bench.server_times import Counters, ServerTimes
from conan_bench.step import Step
from conan_bench.sweep import arrival_times, search
from conan_bench.workload import Accepted, Workload
from conan_engine import Engine, InputError
from conan_engine.errors import DeadlineError, OverloadedError

REQUESTS = Workload("1-3").requests(Accepted(4, 3, None))


def step_of(samples, rate=None, cpu_seconds=0):
    """`samples` are (due, taken, sent, done), all answered, in a step of one second."""
    trace = Trace([Sample(*one, True) for one in samples], cpu_seconds=cpu_seconds)
    return Step.of(Load(1, 1, rate and [one[0] for one in samples]), [trace], rate, batch=3, remote=True)


@pytest.mark.parametrize("row_norm", [None, [0, 0.01], [20, 21]])
@pytest.mark.parametrize(("rows", "batch"), [("1", 1), ("2-9", 5), ("mixed", 2000)])
def test_the_model_accepts_the_generated_rows(model_file, row_norm, rows, batch):
    engine = Engine.load(model_file(dim=32, row_norm=row_norm)[0], "cpu")
    requests = Workload(rows, batch).requests(Accepted(32, engine.max_rows, engine.config.row_norm))
    for request in requests[:20]:
        assert len(engine.aggregate(request.templates(), role=request.roles).vectors) == batch
    assert set(np.concatenate([one.roles for one in requests])) == {0, 1}
    if rows == "2-9":
        assert set(np.concatenate([one.lengths for one in requests])) == set(range(2, 10))


def test_a_request_larger_than_the_pool():
    [request] = Workload("70", 1024).requests(Accepted(128, 70, None))
    assert request.rows.shape == (70 * 1024, 128)


@pytest.mark.parametrize(("rows", "batch"), [("0", 1), ("9-2", 1), ("-4", 1), ("x", 1), ("101", 1), ("100", 10**9)])
def test_a_bad_workload(rows, batch):
    with pytest.raises(InputError, match="--rows"):
        Workload(rows, batch).requests(Accepted(512, 100, None))


def test_every_request_is_sent_once_and_counted(monkeypatch):
    monkeypatch.setattr(loads, "GRACE_SECONDS", 600)
    turns = count()

    def send(_):
        turn = next(turns)
        if error := {1: OverloadedError, 2: DeadlineError}.get(turn % 4):
            raise error("no")
        return turn % 4

    load = Load(5, 0.01, arrival_times(10_000, 0.01, False, 0))
    step = Step.of(load, [loads.run(send, REQUESTS, load, time.monotonic())], 10_000, 1, True)
    assert (next(turns), step.requests, step.answered, step.refused, step.unsent) == (100, 100, 50, 25, 0)
    assert (step.errors, step.error_examples) == ({"DeadlineError": 25}, {"DeadlineError": "no"})
    assert step.fingerprints == ["0", "3"] and "fingerprints" in step.notes
    assert not step.is_within(1e9)


def test_a_concurrency_is_that_many_at_once():
    together, stop = threading.Barrier(7, timeout=60), RuntimeError("all seven were in flight")

    def send(_):
        together.wait()
        raise stop

    with pytest.raises(RuntimeError) as raised:
        loads.run(send, REQUESTS, Load(7, 600), time.monotonic())
    assert raised.value is stop


def test_requests_that_a_stall_kept_back_are_unsent(monkeypatch):
    load = Load(1, 600, [0, 0, 0, 0])

    def stall(_):
        monkeypatch.setattr(loads, "GRACE_SECONDS", -600)
        return 1

    step = Step.of(load, [loads.run(stall, REQUESTS, load, time.monotonic())], 4, 1, True)
    assert (step.answered, step.unsent) == (1, 3) and "backlog" in step.notes


@given(st.integers(1, 9), st.integers(0, 40), st.integers(1, 9))
def test_shares_add_up_to_the_load(parts, more_senders, rate):
    load = Load(parts + more_senders, 5, arrival_times(rate, 5, False, 0))
    shares = [load.share(index, parts) for index in range(parts)]
    assert sum(one.senders for one in shares) == load.senders and all(one.senders for one in shares)
    assert sorted(time for one in shares for time in one.arrivals) == load.arrivals and len(load.arrivals) == 5 * rate


def test_percentiles_are_latencies_that_occurred():
    step = step_of([(0, 0, 0, n / 1000) for n in range(1, 201)])
    assert step.latency_ms == pytest.approx({"p50": 100, "p95": 190, "p99": 198, "mean": 100.5, "max": 200})
    assert (step.requests_per_second, step.templates_per_second, step.notes) == (200, 600, [])


def test_latency_counts_from_the_scheduled_time():
    """One sender, 100 requests a second, and 20 ms for each."""
    step = step_of([(n / 100, n / 50, n / 50, (n + 1) / 50) for n in range(100)], rate=100)
    assert step.latency_ms["max"] == pytest.approx(1010) and step.requests_per_second == pytest.approx(50)
    assert step.notes == ["senders_busy", "backlog"] and not step.is_within(1e9)


def test_the_generator_says_when_it_is_the_limit():
    prompt = [(n / 100, 0, n / 100, n / 100 + 0.005) for n in range(100)]
    assert step_of(prompt, 100).notes == [] and step_of(prompt, 100).is_within(5.1)
    assert not step_of(prompt, 100).is_within(4.9)
    assert step_of(prompt, 100, cpu_seconds=0.95).notes == ["generator_cpu"]
    assert step_of([(due, 0, due + 0.004, done) for due, _, _, done in prompt], 100).notes == ["generator_late"]


@given(st.floats(0.05, 20), st.floats(1, 1e5))
def test_the_search_ends_just_below_the_limit(share, first):
    tried, limit = [], share * first
    search(lambda rate: tried.append(rate) or rate <= limit, first, 0.01, 1e9)
    assert limit / 1.05 <= max(rate for rate in tried if rate <= limit) and len(tried) <= 10


@pytest.mark.parametrize(("passes", "expected"), [(False, [40, 20, 15]), (True, [40, 80, 100])])
def test_the_search_stops_at_its_bounds(passes, expected):
    tried = []
    search(lambda rate: tried.append(rate) or passes, 40, 15, 100)
    assert tried == expected


def test_the_servers_times_are_of_the_step_alone():
    def statistics(requests):
        parts = {"queue": 2, "compute_input": 1, "compute_infer": 5, "compute_output": 1, "success": 11}
        times = {part: {"count": str(requests), "ns": str(ms * requests * 10**6)} for part, ms in parts.items()}
        return {"inference_count": 6 * requests, "execution_count": requests // 2, "inference_stats": times}

    before, after = Counters.read([statistics(10), {}]), Counters.read([statistics(30), statistics(20)])
    assert ServerTimes.between(before, after) == ServerTimes(40, 240, 2, 7, 12)
    assert ServerTimes.between(after, before) is ServerTimes.between(after, after) is None


@pytest.mark.parametrize(
    ("server", "notes"),
    [
        (ServerTimes(101, 304, 20, 15, 3), []),
        (None, ["no_server_times"]),
        (ServerTimes(200, 600, 20, 15, 3), ["other_clients"]),
        (ServerTimes(100, 300, 1, 1, 3), ["unaccounted"]),
    ],
)
def test_doubts_about_the_servers_times(server, notes):
    step = step_of([(0, 0, 0, 0.04)] * 100)
    step.add_server_times(server, batch=3)
    assert step.notes == notes


def test_the_table_of_targets():
    board, group = scoreboard.Scoreboard(), scoreboard.mixed_group("paper", 1)
    board.seconds[group] = {
        **dict(zip(scoreboard.PEERS, (9, 8, 6, 7), strict=True)),
        "engine fp32": 7,
        "engine int8": 1,
    }
    found = {one.figure.strip(): one[2:] for one in board.verdicts()}
    assert found["paper int8"] == (6, "met")
    assert found["one template over the best peer: paper fp32"] == (6 / 7, "MISSED")
    assert Counter(verdict for _, verdict in found.values())["not measured"] == len(found) - 2
    assert list(board.lines())[-2:] == [
        "\nMore than 10 % behind a peer: 1 of 2.",
        f"  {group}: engine fp32 takes 1.17 of the time of batched PyTorch, compiled",
    ]
    del board.seconds[group]["ONNX Runtime"]
    assert all(one.measured is None for one in board.verdicts())
