"""The search for the highest rate, on simulated servers, and the servers that a target rate then needs."""

import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_bench.comparison import Comparison
from conan_bench.load import Load, Sample, Trace
from conan_bench.plot import write_plot
from conan_bench.search import MAX_ROUNDS, RESOLUTION, Search
from conan_bench.sizing import Sizing
from conan_bench.step import Step
from conan_bench.sweep import Sweep
from conan_bench.workload import Workload
from conan_engine import InputError
from conan_engine.errors import Setting

LIMIT_MS = 50
ONE_ANSWER = Step.from_traces(Load(1, 1, [0]), [Trace([Sample(0, 0, 0, 0, True)])], 1, batch=1, remote=True)


def search_with(p99_ms, first=800, lowest=0.01, highest=1e9, repeats=5, notes=()):
    """Searches a server whose latency is `p99_ms(rate, the step's number)`."""
    numbers = count()

    def measure(rate):
        return replace(ONE_ANSWER, rate=rate, latency_ms={"p99": p99_ms(rate, next(numbers))}, notes=list(notes))

    search = Search(measure, LIMIT_MS, repeats)
    search.run(first, lowest, highest)
    return search


def latency(passes):
    return 1 if passes else 1000


@given(st.floats(0.05, 20), st.floats(1, 1e5))
def test_without_noise_the_winner_is_just_below_the_limit(share, first):
    search = search_with(lambda rate, _: latency(rate <= share * first), first)
    assert share * first / RESOLUTION <= search.rate <= share * first
    assert search.converged and len(search.steps) <= 26


@pytest.mark.parametrize("capacity", [300, 790, 1000, 1900])
def test_no_single_stall_changes_the_result(capacity):
    quiet = search_with(lambda rate, _: latency(rate <= capacity))
    for stalled in range(len(quiet.steps)):
        search = search_with(lambda rate, number, stalled=stalled: latency(rate <= capacity and number != stalled))
        assert search.rate == quiet.rate


@pytest.mark.parametrize("length", [2, 3])
def test_a_stall_of_several_steps_costs_little(length):
    for start in range(20):
        stalled = range(start, start + length)
        search = search_with(lambda rate, number, stalled=stalled: latency(rate <= 1900 and number not in stalled))
        assert 1900 / RESOLUTION**3 <= search.rate <= 1900, start


def test_stalls_in_both_the_first_rate_and_a_confirmation_are_overcome():
    search = search_with(lambda rate, number: latency(rate <= 1900 and number not in (0, 1, 8, 9)))
    assert 1900 / RESOLUTION <= search.rate <= 1900


@given(st.sets(st.integers(0, 30), max_size=3), st.floats(100, 1e4))
def test_lucky_steps_never_raise_the_result(lucky, capacity):
    search = search_with(lambda rate, number: latency(rate <= capacity or number in lucky))
    assert search.rate <= capacity


@given(st.lists(st.booleans(), min_size=1), st.integers(1, 10))
def test_whatever_the_server_does_the_search_ends_and_only_a_confirmed_rate_wins(outcomes, repeats):
    search = search_with(lambda _, number: latency(outcomes[number % len(outcomes)]), 800, 10, 1e5, repeats)
    assert len(search.steps) <= MAX_ROUNDS * max(repeats, 2) and all(10 <= step.rate <= 1e5 for step in search.steps)
    if search.rate:
        assert [step.rate for step in search.confirmation] == [search.rate] * repeats
        assert search.spread()["passed"] >= 0.8 * repeats and search.winner.is_within(LIMIT_MS)
    json.dumps(search.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("passes", "tried", "winner"), [(False, [40, 40, 20, 20, 15, 15, 15], None), (True, [40, 80, 100, 100, 100], 100)]
)
def test_the_search_stops_at_its_bounds(passes, tried, winner):
    search = search_with(lambda *_: latency(passes), 40, 15, 100, repeats=2)
    assert ([step.rate for step in search.steps], search.rate, search.converged) == (tried, winner, False)


def test_the_spread_includes_the_repeat_that_failed():
    latencies = [10, 30, 20, 90, 40, 25]
    search = search_with(lambda _, number: latencies[number], 100, 100, 100)
    p99_ms = {"min": 20, "median": 30, "max": 90}
    rates = {"lowest_failed_rate": 100, "highest_passed_rate": 100}
    assert search.spread() == {"repeats": 5, "passed": 4, "p99_ms": p99_ms, **rates} and search.winner.p99_ms == 30


@pytest.mark.parametrize(("notes", "expected"), [(["generator_cpu"], True), (["few_samples"], False)])
def test_a_search_says_when_the_generator_was_the_limit(notes, expected):
    assert search_with(lambda rate, _: latency(rate < 1000), notes=notes).is_generator_limited is expected


def simulated_queue(seed, capacity=250, stall_chance=0.15, precision="fp32"):
    """A target that serves `capacity` requests a second in turn, and stalls for 0.3 s in some steps."""
    rng = np.random.default_rng(seed)

    def apply(load):
        due = np.array(load.arrivals)
        turns = np.arange(len(due)) / capacity
        work = turns + 0.3 * (rng.random() < stall_chance) * (due > rng.uniform(0, load.seconds))
        done = np.maximum.accumulate(due - turns) + work + 1 / capacity
        return [Trace([Sample(one, one, one, end, True) for one, end in zip(due.tolist(), done.tolist(), strict=True)])]

    description = {"backend": "simulated", "precision": precision, "dim": 4, "fingerprint": "1"}
    fixed = {"workload": Workload(seed=seed), "client": None, "workers": [], "servers": 1}
    return SimpleNamespace(apply=apply, describe=lambda: description, server_counts=lambda _: None, **fixed)


def report_of(target, p99=LIMIT_MS, sizing=None):
    return Sweep([], [100], p99, "poisson", 64, 3, 0, sizing=sizing).run(target, lambda _: None)


@pytest.mark.slow
def test_runs_on_a_queue_that_stalls_agree():
    quiet = np.median([report_of(simulated_queue(seed, stall_chance=0)).search.rate for seed in range(5)])
    shares = np.array([report_of(simulated_queue(seed)).search.rate for seed in range(20)]) / quiet
    assert 180 < quiet < 250 and np.median(shares) > 0.92 and shares.min() > 0.8 and shares.max() < 1.1


@pytest.mark.parametrize(
    ("sizing", "rate", "measured", "needed", "met"),
    [
        (Sizing(1000), 1000, 1, 1, True),
        (Sizing(1001), 1000, 1, 2, False),
        (Sizing(1000), 1000, 3, 3, True),
        (Sizing(20_000, servers=11), 1900, 1, 11, True),
        (Sizing(20_000, servers=13, headroom=20), 3800, 2, 14, False),
        (Sizing(1e-12), 1000, 1, 1, True),
        (Sizing(1, servers=1000), None, 1, None, False),
    ],
)
def test_the_servers_that_a_rate_needs(sizing, rate, measured, needed, met):
    found = sizing.assess(rate, measured)
    assert (found["servers_needed"], found["met"]) == (needed, met)


@pytest.mark.parametrize(
    ("name", "value"), [("target_rate", 0), ("target_rate", np.nan), ("servers", 0), ("headroom", 100)]
)
def test_a_bad_sizing_names_its_setting(name, value):
    with pytest.raises(InputError) as raised:
        Sizing(**{"target_rate": 1, name: value})
    assert raised.value.settings == (Setting(name),)


@pytest.mark.parametrize(
    ("p99", "sizing", "missed", "text"),
    [
        (LIMIT_MS, None, False, "of 5 repeats, whose p99 was"),
        (LIMIT_MS, Sizing(100), False, "100/s needs 1 server at up to"),
        (LIMIT_MS, Sizing(300, headroom=10), True, "10 % headroom. With 1, the target is missed."),
        (1, Sizing(1), True, "No rate down to 3.33/s stayed within a p99 of 1 ms"),
    ],
)
def test_a_report_says_whether_the_target_was_met(capsys, p99, sizing, missed, text):
    report = report_of(simulated_queue(0, stall_chance=0), p99, sizing)
    report.print_table()
    assert report.missed_target is missed and text in capsys.readouterr().out


@pytest.mark.slow
def test_precisions_side_by_side(capsys, tmp_path):
    targets = simulated_queue(0, 10, 0), simulated_queue(0, 500, 0, "int8")
    reports = [report_of(target, sizing=Sizing(700)) for target in targets]
    comparison = Comparison(reports, [np.zeros((3, 2)), np.array([[0, 0], [0, 1], [3, 4]])])
    comparison.print_table()
    table = " ".join(capsys.readouterr().out.partition("side by side")[2].split())
    assert table.startswith("fp32 int8 100/s, templates/s") and "servers needed - 2 " in table
    assert [one["distance"] for one in comparison.to_dict()["precisions"]] == [
        {"median": 0, "max": 0},
        {"median": 1, "max": 5},
    ]
    write_plot(reports, tmp_path / "plot.svg")
    assert all(f"simulated {name}" in (tmp_path / "plot.svg").read_text() for name in ("fp32", "int8"))
