"""The load generator's requests, counts, figures and search."""

import threading
import time
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_bench import counters
from conan_bench import load as loads
from conan_bench.counters import ServerCounters, ServerTimes, is_one_server
from conan_bench.load import Load, Sample, Trace, run_load
from conan_bench.step import Step
from conan_bench.sweep import Sweep, arrival_times
from conan_bench.workload import Workload
from conan_engine import Engine, InputError
from conan_engine.errors import DeadlineError, OverloadedError, ServerError, Setting

REQUESTS = Workload("1-3").requests(4, 3, None)


def step_of(samples, rate=None, cpu_seconds=0):
    """`samples` are (due, taken, sent, done), all answered, in a step of one second."""
    trace = Trace([Sample(*one, True) for one in samples], cpu_seconds=cpu_seconds)
    return Step.from_traces(Load(1, 1, rate and [one[0] for one in samples]), [trace], rate, batch=3, remote=True)


@pytest.mark.slow
@pytest.mark.parametrize("row_norm", [None, [0, 0.01], [20, 21]])
@pytest.mark.parametrize(("rows", "batch"), [("1", 1), ("2-9", 5), ("mixed", 2000)])
def test_the_model_accepts_the_generated_rows(model_file, row_norm, rows, batch):
    engine = Engine.load(model_file(dim=32, row_norm=row_norm)[0], "cpu")
    requests = Workload(rows, batch).requests(32, engine.max_rows, engine.config.row_norm)
    for request in requests[:20]:
        assert len(engine.aggregate(request.templates(), role=request.roles).vectors) == batch
    assert set(np.concatenate([one.roles for one in requests])) == {0, 1}
    if rows == "2-9":
        assert set(np.concatenate([one.lengths for one in requests])) == set(range(2, 10))


def test_a_request_larger_than_the_pool():
    [request] = Workload("70", 1024).requests(128, 70, None)
    assert request.rows.shape == (70 * 1024, 128)


@pytest.mark.parametrize(("rows", "batch"), [("0", 1), ("9-2", 1), ("-4", 1), ("x", 1), ("101", 1), ("100", 10**9)])
def test_a_bad_workload(rows, batch):
    with pytest.raises(InputError, match="see `rows`"):
        Workload(rows, batch).requests(512, 100, None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("concurrency", [1, 0]),
        ("senders", 4097),
        ("rate", [0.1]),
        ("rate", [1e6]),  # too many requests for the warm-up only
        ("p99", 0),
        ("repeats", 0),
        ("duration", 3601),
        ("warmup", 62),
    ],
)
def test_a_bad_sweep_names_its_setting(name, value):
    valid = {"concurrency": [1], "rate": [], "p99": None, "senders": 1, "duration": 1, "warmup": 10}
    with pytest.raises(InputError) as raised:
        Sweep(arrivals="even", **valid | {name: value})
    assert raised.value.settings == (Setting(name),)


def test_every_request_is_sent_once_and_counted(monkeypatch):
    monkeypatch.setattr(loads, "GRACE_SECONDS", 600)
    turns = count()

    def send(_):
        turn = next(turns)
        if error := {1: OverloadedError, 2: DeadlineError}.get(turn % 4):
            raise error("no")
        return turn % 4

    load = Load(5, 0.01, arrival_times(10_000, 0.01, False, 0))
    step = Step.from_traces(load, [run_load(send, REQUESTS, load, time.monotonic())], 10_000, 1, True)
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
        run_load(send, REQUESTS, Load(7, 600), time.monotonic())
    assert raised.value is stop


def test_requests_that_a_stall_kept_back_are_unsent(monkeypatch):
    load = Load(1, 600, [0, 0, 0, 0])

    def stall(_):
        monkeypatch.setattr(loads, "GRACE_SECONDS", -600)
        return 1

    step = Step.from_traces(load, [run_load(stall, REQUESTS, load, time.monotonic())], 4, 1, True)
    assert (step.answered, step.unsent) == (1, 3) and "backlog" in step.notes


@pytest.mark.parametrize("arrivals", [None, [0, 0.5]])
def test_one_request_is_sent_however_late_the_senders_start(arrivals):
    assert len(run_load(lambda _: 1, REQUESTS, Load(3, 1, arrivals), time.monotonic() - 600).samples) == 1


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


def statistics(requests, batches=None):
    """Triton's counters for packed requests, which are one inference each, in batches of two."""
    parts = {"queue": 2, "compute_input": 1, "compute_infer": 5, "compute_output": 1, "success": 11}
    times = {part: {"count": str(requests), "ns": str(ms * requests * 10**6)} for part, ms in parts.items()}
    batches = requests // 2 if batches is None else batches
    sizes = [{"batch_size": "2", "compute_infer": {"count": str(batches)}}]
    return {"inference_count": requests, "execution_count": batches, "inference_stats": times, "batch_stats": sizes}


def counters_of(*readings):
    remaining = iter(readings)

    def read():
        if (reading := next(remaining)) is None:
            raise ServerError("withheld")
        return reading

    return ServerCounters(read)


def test_the_servers_times_are_of_the_step_alone():
    before, after = [statistics(10), {}], [statistics(30), statistics(20)]
    assert ServerTimes.of(counters_of(before, after).advance(40), 240) == ServerTimes(40, 240, 2, 7, 12, 2)
    for readings in [(after, before), (after, after), (None, after), (before, None)]:
        assert ServerTimes.of(counters_of(*readings).advance(0), 240) is None


@pytest.mark.parametrize(
    ("before", "between", "after", "expected"),
    [(4, 4, 4, True), (4, 6, 8, True), (4, 2, 4, False), (4, 8, 6, False), (0, 0, 0, False)],
)
def test_one_server_is_known_by_its_counters_even_while_they_grow(before, between, after, expected):
    first = iter([[statistics(before)], [statistics(after)]])
    assert is_one_server(first.__next__, lambda: [statistics(between)]) is expected


def test_late_counters_are_awaited(monkeypatch):
    monkeypatch.setattr(counters, "SETTLE_SECONDS", 600)
    server = counters_of([statistics(0)], [statistics(8)], [statistics(10, 4)], [statistics(10)], [statistics(14)])
    steps = server.advance(10), server.advance(4)
    assert [(step["requests"], step["batches"]) for step in steps] == [(10, 5), (4, 2)]


def test_counters_that_stay_short_are_awaited_only_once(monkeypatch):
    server = counters_of(*([statistics(requests)] for requests in (0, 4, 4, 8)))
    for seconds in (-1, 600):
        monkeypatch.setattr(counters, "SETTLE_SECONDS", seconds)
        assert server.advance(10)["requests"] == 4


@pytest.mark.parametrize(
    ("server", "notes"),
    [
        (ServerTimes(301, 300, 20, 15, 3, 1), []),
        (None, ["no_server_times"]),
        (ServerTimes(400, 300, 20, 15, 3, 1), ["other_clients"]),
        (ServerTimes(100, 300, 1, 1, 3, 1), ["unaccounted"]),
    ],
)
def test_notes_on_the_servers_times(server, notes):
    step = step_of([(0, 0, 0, 0.04)] * 100)
    step.add_server_times(server, batch=3)
    assert step.notes == notes
