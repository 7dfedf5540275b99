"""Retries, several servers and the rule of one fingerprint, for both clients, on real servers behind a faulty wire."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import DeadlineError, InputError, OverloadedError, ServerError, TemplateError, UnreachableError
from conan_engine.client.retry import RetryPolicy, RetryState
from conan_engine.client.settings import Tls, parse_targets
from conan_engine.client.transport import request_error
from conan_engine.errors import TooLargeError, UnknownModelError
from helpers.clients import several_requests, some_templates
from helpers.servers import CRASH, HELD, eventually, unused_port
from helpers.support import assert_matches_oracle


def check(client, checkpoint, templates):
    assert_matches_oracle(client.aggregate(templates, role="probe"), checkpoint, templates, "probe")


def test_a_call_outlasts_a_server_that_is_away(fleet, protocol, connect, wire):
    line = wire(fleet.url(protocol))
    client = connect(line.url)
    line.cut_after = 1 << 20
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(check, client, fleet.checkpoints["d128"], several_requests())
        eventually(lambda: line.is_cut)
        with pytest.raises(TimeoutError):
            call.result(0.2)
        line.is_cut = False
        call.result()


@pytest.mark.parametrize("retry_for", [0, 0.2])
def test_retries_end(fleet, protocol, connect, wire, retry_for):
    line = wire(fleet.url(protocol))
    client = connect(line.url, retry_for=retry_for)
    client.wait_until_ready()
    line.cut()
    with pytest.raises(UnreachableError, match=line.url):
        client.aggregate(several_requests(), role="probe")


def test_closing_ends_the_retries_of_a_running_call(fleet, protocol, connect, wire):
    line = wire(fleet.url(protocol))
    client = connect(line.url, retry_for=500)
    line.cut_after = 1 << 20
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.aggregate, several_requests(), role="probe")
        eventually(lambda: line.is_cut)
        client.close()
        with pytest.raises(InputError, match="closed"):
            call.result()


def test_closing_ends_a_call_that_awaits_its_answer(fleet, connect, wire):
    line, (rows,) = wire(fleet.url("grpc")), some_templates(2)
    client = connect(line.url)
    client.wait_until_ready()
    line.is_deaf = True
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.aggregate, [rows], role="probe")
        eventually(lambda: rows.tobytes() in line.sent)
        client.close()
        with pytest.raises(InputError, match="closed"):
            call.result()


@pytest.mark.parametrize(("value", "error"), [(CRASH, ServerError), (float("nan"), TemplateError)])
def test_a_failure_that_would_recur_is_sent_once(fleet, protocol, connect, wire, value, error):
    lines, (rows,) = [wire(fleet.url(protocol)) for _ in range(2)], some_templates(2)
    rows[0, 0] = value
    with pytest.raises(error):
        connect([line.url for line in lines], "faulty", retry_for=500).aggregate([rows], role="probe")
    assert sum(line.sent.count(rows.tobytes()) for line in lines) == 1


def test_overload_is_an_error_or_is_waited_out(spare, protocol, connect):
    notes, (rows, held) = spare.repository / "narrow", some_templates(2, 2)
    held[0, 0] = HELD
    hasty, patient = (connect(spare.url(protocol), "narrow", retry_for=seconds) for seconds in (0, 500))
    for name in (".busy", ".go"):
        (notes / name).unlink(missing_ok=True)
    with ThreadPoolExecutor(5) as pool:
        try:
            running = pool.submit(patient.aggregate, [held], role="probe")
            eventually((notes / ".busy").exists)
            calls = [pool.submit(hasty.aggregate, [rows], role="probe") for _ in range(2)]
            assert isinstance(next(as_completed(calls)).exception(), OverloadedError)
            waiting = pool.submit(check, patient, spare.checkpoints["faulty"], [rows])
            with pytest.raises(TimeoutError):
                waiting.result(0.2)
        finally:
            (notes / ".go").touch()
        running.result(), waiting.result()


def test_a_wrong_name_is_not_waited_for(fleet, protocol, connect):
    with pytest.raises(ServerError, match="absent"):
        connect(fleet.url(protocol), "absent", retry_for=5000).aggregate([], role="probe")


def test_a_timeout_is_not_retried_on_the_same_server(fleet, protocol, connect, wire):
    line, (rows,) = wire(fleet.url(protocol)), some_templates(2)
    client = connect(line.url, timeout=0.5, retry_for=500)
    client.wait_until_ready()
    line.is_deaf = True
    with pytest.raises(DeadlineError, match=r"0\.5 s"):
        client.aggregate([rows], role="probe")
    assert eventually(lambda: line.sent.count(rows.tobytes())) == 1


def test_calls_and_the_requests_of_one_call_are_spread(fleet, connect, wire):
    lines = [wire(fleet.url("grpc")), wire(fleet.url("http"))]
    client, (rows,) = connect(", ".join(line.url for line in lines)), some_templates(2)
    for _ in range(10):
        check(client, fleet.checkpoints["d128"], [rows])
    assert [line.sent.count(rows.tobytes()) for line in lines] == [5, 5]
    before = [len(line.sent) for line in lines]
    check(client, fleet.checkpoints["d128"], several_requests())
    assert all(len(line.sent) > size + 1000 for line, size in zip(lines, before, strict=True))
    assert len(client.statistics()) == 2


def test_a_call_survives_the_loss_of_one_server(fleet, protocol, connect, wire):
    lines = [wire(fleet.url(protocol)) for _ in range(2)]
    client = connect([line.url for line in lines], retry_for=0)
    lines[0].cut_after = 10_000
    for _ in range(2):
        check(client, fleet.checkpoints["d128"], several_requests())
    assert lines[0].is_cut
    lines[0].is_cut, before = False, len(lines[0].sent)
    eventually(lambda: client.aggregate(some_templates(50), role="probe") and len(lines[0].sent) > before + 20_000)


def test_a_silent_server_is_left_for_another(fleet, protocol, connect, wire):
    silent = wire(fleet.url(protocol))
    silent.is_deaf = True
    client = connect([silent.url, fleet.url(protocol)], timeout=1.5)
    assert client.limits.dim == 128
    eventually(lambda: silent.sent)


@pytest.mark.parametrize("same_limits", [True, False])
def test_servers_of_different_checkpoints_never_share_a_result(fleet, spare, connect, same_limits):
    client = connect([fleet.url("grpc"), spare.url("grpc")], "d128")
    if same_limits:
        for replica in client._core.replicas:  # so that only the answers tell the servers apart
            replica.limits = fleet.client("grpc", "d128").limits
    checkpoints = {one.checkpoints["d128"].fingerprint: one.checkpoints["d128"] for one in (fleet, spare)}
    seen, templates = set(), several_requests()
    for _ in range(20):
        result = client.aggregate(templates, role="probe")
        assert_matches_oracle(result, checkpoints[result.fingerprint], templates, "probe")
        seen.add(result.fingerprint)
        if seen == set(checkpoints):
            break
    assert seen == set(checkpoints)


def test_a_server_that_returns_with_another_checkpoint_starts_the_call_again(fleet, spare, protocol, connect, wire):
    line = wire(fleet.url(protocol))
    line.cut_after = 2 << 20
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(check, connect(line.url), spare.checkpoints["d128"], several_requests())
        eventually(lambda: line.is_cut)
        line.lead_to(spare.url(protocol))
        line.is_cut = False
        call.result()


def test_a_stream_labels_the_results_of_each_checkpoint(fleet, spare, protocol, connect, wire):
    line, templates = wire(fleet.url(protocol)), some_templates(3) * 2000
    results, seen = connect(line.url).stream(templates, role="probe"), []
    first = next(results)
    line.lead_to(spare.url(protocol))
    line.cut()
    line.is_cut = False
    for one in (fleet, spare):
        with one.client("grpc", "d128") as client:
            seen.append(client.aggregate(templates[:1], role="probe"))
    vectors, rest = {one.fingerprint: one.vectors[0] for one in seen}, list(results)
    assert [first.fingerprint, rest[-1].fingerprint] == list(vectors) and len(rest) == 1999
    assert max(abs(one.vector - vectors[one.fingerprint]).max() for one in rest) < 1e-5


def test_wait_until_ready(fleet, protocol, connect, wire):
    line = wire(fleet.url(protocol))
    line.cut()
    client = connect(line.url, retry_for=0)
    with pytest.raises(UnreachableError):
        client.wait_until_ready(0.1)
    threading.Timer(0.2, setattr, [line, "is_cut", False]).start()
    client.wait_until_ready()
    assert client.limits.dim == 128


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_no_server(connect, scheme):
    with unused_port() as holder, pytest.raises(UnreachableError, match=r"refused|Connect call failed") as caught:
        connect(f"{scheme}127.0.0.1:{holder.getsockname()[1]}", retry_for=0).aggregate([], role="probe")
    assert "\n" not in str(caught.value)


def test_a_forked_child_is_refused_its_parents_connections(spare):
    script = f"""
import os, sys, numpy, conan_engine
client, large = conan_engine.Client({spare.url("http")!r}, model="d128"), [numpy.ones((4096, 128))]
client.aggregate(large, role="probe")
if not os.fork():
    try:
        client.aggregate(large, role="probe")
    except conan_engine.InputError as error:
        print(error)
    client.close()
    sys.exit()
os.wait()
shape = client.aggregate(large, role="probe").vectors.shape
print(shape, client._core.replicas[0]._shared_memory._host.region.is_intact())
client.close()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "another process" in done.stdout and done.stdout.endswith("(1, 128) True\n"), done.stderr


def pauses(retry_for, had_contact, error):
    retry, found = RetryState(RetryPolicy(60, retry_for), had_contact, 0), []
    while True:
        retry.record_failure("server", error)
        if (pause := retry.next_round(sum(found) + 1e-9 * len(found))) is None:
            return found
        found.append(pause)


@given(st.floats(0, 100))
def test_pauses_grow_and_stay_within_the_budget(budget):
    found = pauses(budget, True, UnreachableError())
    assert sum(found) == pytest.approx(budget, abs=1e-6) and len(found) <= 8 + 2 * budget
    assert all(min(0.02 * 2**i, 1) / 2 <= pause <= min(0.02 * 2**i, 1) for i, pause in enumerate(found[:-1]))


@pytest.mark.parametrize(
    ("had_contact", "error", "seconds"),
    [
        (True, UnreachableError, 30),
        (False, UnreachableError, 1),
        (True, UnknownModelError, 30),
        (False, UnknownModelError, 0),
        (True, DeadlineError, 0),
    ],
)
def test_the_default_budget(had_contact, error, seconds):
    assert sum(pauses(None, had_contact, error())) == pytest.approx(seconds, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "status", "meant"),
    [
        ("Stub process 'conan_0_0' is not healthy.", ServerError, UnreachableError),
        ("Request for unknown model: 'conan' has no available versions", ServerError, UnreachableError),
        ("Stream removed", ServerError, UnreachableError),
        ("DNS resolution failed for certificate-desk:8001", UnreachableError, UnreachableError),
        ("Received message larger than max (5 vs. 4)", OverloadedError, TooLargeError),
        ("Received http2 header with status: 413", ServerError, TooLargeError),
    ],
)
def test_the_text_of_a_failure_outweighs_its_status(text, status, meant):
    (target,) = parse_targets("localhost:1", "conan", Tls(), None)
    assert type(request_error(target, text, status)) is meant
