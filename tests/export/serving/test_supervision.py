"""A server that dies, hangs or is merely busy, under `serve` and under `probe`."""

import json
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from conan_engine import Client, DeadlineError, Engine, ServerError, UnavailableError, UnreachableError
from conan_engine.client.health import HealthCheck
from conan_export.repository import Layout, write_repository
from conan_export.serving import Endpoints, Security, serve, supervisor
from conan_export.serving.install import Installation
from conan_export.serving.server import Timeouts, run_server
from helpers.servers import (
    COSTLY,
    HANG,
    POISON,
    SMALL,
    Footprint,
    add_model,
    eventually,
    serving,
    skip_draining,
    stubs_of,
    triton_of,
)
from helpers.support import command, faces, random_checkpoint
from helpers.traffic import Traffic, make_calls

pytestmark = pytest.mark.server

FEW = [(1, 1, 40)] * 4 + [(8, 1, 40), (600, 1, 2)]


def marked(fault):
    rows = faces(np.random.default_rng(0), 3, 128)
    rows[0, 0] = fault
    return [rows]


def provoke(server, fault):
    with Client(server.grpc_url, retry_for=0, timeout=120) as client, suppress(ServerError):
        client.aggregate(marked(fault), role="probe")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(supervisor, "_CRASH_POLL_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "_CHECK_SECONDS", 0.5)
    skip_draining(monkeypatch)


@pytest.fixture
def faulty(tmp_path):
    def make(**layout):
        add_model(tmp_path, "conan", random_checkpoint(**SMALL), code="faulty.py", layout=Layout(**layout))
        return tmp_path

    return make


@contextmanager
def steady(urls, model):
    """Retrying clients, which must lose nothing. It yields a function that waits for a few more right answers."""
    traffic = Traffic(make_calls([Engine.load(model, "cpu")], FEW), pause=0.02)

    def flows():
        target = traffic.outcomes["right"] + 12
        eventually(lambda: traffic.outcomes["right"] > target or traffic.faults, 120)

    with traffic.running([Client(url, retry_for=120) for url in urls]):
        flows()
        yield flows
        flows()
    assert not traffic.faults


def test_a_retrying_client_loses_nothing_when_any_process_is_killed(model_file):
    path, _ = model_file(**SMALL)
    victims = [lambda server: stubs_of(server)[0], triton_of, lambda server: triton_of(server).parent()]
    with serve(path, backend="cpu") as server, steady([server.grpc_url, server.http_url], path) as flows:
        for count, victim in enumerate(victims, 1):
            old = Footprint(triton_of(server).ppid())
            regions = old.regions()
            victim(server).kill()
            eventually(lambda count=count: server.restarts == count, 120)
            flows()
            assert not old.alive() and regions and not any(path.exists() for path in regions)


def test_killing_one_of_two_servers_fails_no_request(model_file):
    path, _ = model_file(**SMALL)
    with serve(path, backend="cpu") as one, serve(path, backend="cpu", timeouts=Timeouts(connection=1)) as other:
        with steady([[one.grpc_url, other.grpc_url], [one.http_url, other.http_url]], path):
            one.start = lambda cancel: cancel.wait()  # so that it stays down
            triton_of(one).kill()
        assert other.restarts == 0


def test_a_frozen_model_and_wrong_answers_are_found_by_inference(faulty, caplog):
    with serve(faulty(), timeouts=Timeouts(hang=3)) as server:
        stubs_of(server)[0].suspend()
        eventually(lambda: server.restarts == 1, 120)
        assert "finished no batch" in caplog.text
        provoke(server, POISON)
        eventually(lambda: server.restarts >= 2, 120)
        assert "wrong answer" in caplog.text
        assert HealthCheck(server.client_arguments(), 60).check() == random_checkpoint(**SMALL).fingerprint


def test_one_hung_instance_of_two_is_found(faulty, caplog):
    with serve(faulty(instances=2), timeouts=Timeouts(hang=3)) as server:
        assert len(stubs_of(server)) == 2
        provoke(server, HANG)
        eventually(lambda: server.restarts, 120)
    assert "ended itself as hung" in caplog.text


def test_an_overloaded_server_is_not_taken_for_a_hung_one(faulty, monkeypatch):
    monkeypatch.setattr(supervisor, "_CHECK_SECONDS", 1)
    over, verdicts = threading.Event(), []

    def flood(url):
        with Client(url, retry_for=0) as client:
            while not over.wait(0.005):
                with suppress(ServerError):
                    client.aggregate(marked(COSTLY), role="probe")

    with serve(faulty(max_batch=4, max_queue=4), timeouts=Timeouts(hang=4)) as server, ThreadPoolExecutor(12) as pool:
        floods = [pool.submit(flood, server.grpc_url) for _ in range(12)]
        try:
            monitor = HealthCheck(server.client_arguments(), 30)
            over.wait(6)  # longer than the hang timeout
            eventually(lambda: verdicts.append(monitor.check()) or None in verdicts)
        finally:
            over.set()
        assert server.restarts == 0 and [one.result() for one in floods]


def test_a_slow_load_is_no_hang_and_a_server_that_stays_broken_is_given_up(faulty, monkeypatch):
    monkeypatch.setattr(supervisor, "_RESTART_DELAYS", (0, 0))
    repository = faulty()
    with (repository / "conan/1/model.py").open("a") as code:
        print(f"assert not Path({str(repository / '.broken')!r}).exists(), 'the disk is gone'", file=code)
        print(f"time.sleep(5 * Path({str(repository / '.slow')!r}).exists())", file=code)
    with serve(repository, timeouts=Timeouts(hang=4)) as server:
        (repository / ".slow").touch()
        triton_of(server).kill()
        eventually(lambda: server.restarts == 1, 120)
        assert HealthCheck(server.client_arguments(), 60).check() == random_checkpoint(**SMALL).fingerprint
        (repository / ".broken").touch()
        triton_of(server).kill()
        with pytest.raises(UnavailableError, match=r"didn't restore the server.*the disk is gone"):
            server.wait(120)


def test_probe_sees_the_dead_model_that_the_health_endpoint_misses(faulty):
    with run_server(faulty()) as server:
        done = command("probe", "--url", server.grpc_url, "--json", "--timeout", 60)
        assert command("probe", "--url", server.http_url, "--json", "--timeout", 60).stdout == done.stdout
        assert json.loads(done.stdout) == {
            "state": "ok",
            "model": "conan",
            "fingerprint": str(random_checkpoint(**SMALL).fingerprint),
        }
        stubs_of(server)[0].suspend()
        with pytest.raises(DeadlineError):
            HealthCheck(server.client_arguments(), 0.5).check()
        stubs_of(server)[0].kill()
        done = command("probe", "--url", server.grpc_url, "--timeout", 1)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)


def test_the_command_restarts_triton_and_then_stops_in_good_order(model_file, tmp_path):
    ready_file = tmp_path / "ready.json"
    assert "isn't ready" in command("probe", "--ready-file", ready_file).stderr
    with serving(model_file(**SMALL)[0], tmp_path / "scratch", "--ready-file", ready_file) as process:
        process.stdout.readline()
        next(one for one in Footprint(process.pid).processes if one.name() == "tritonserver").kill()
        assert process.stderr.readline() == "restarting Triton: Triton ended with code 137\n"
        assert process.stderr.readline() == "Triton is back\n"
        assert command("probe", "--ready-file", ready_file, "--timeout", 60).stdout.startswith("ok: model conan")
        assert "(see --name)" in command("probe", "--ready-file", ready_file, "--name", "other").stderr
        footprint = Footprint(process.pid)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert not footprint.regions() and not ready_file.exists() and not list((tmp_path / "scratch").iterdir())


def test_a_check_outlasts_a_query_that_meets_a_version_swap(fleet, monkeypatch):
    failures = [UnreachableError("Request for unknown model: 'conan' version 2 is not at ready state")]

    def statistics(client, real=Client.statistics):
        if failures:
            raise failures.pop()
        return real(client)

    monkeypatch.setattr(Client, "statistics", statistics)
    assert HealthCheck(fleet.server.client_arguments(), 60).check() == fleet.checkpoints["conan"].fingerprint
    assert not failures


def test_a_program_that_took_the_port_is_never_sent_the_token(faulty, monkeypatch):
    monkeypatch.setattr(Endpoints, "resolve_ports", lambda endpoints: endpoints)  # as if it came just after the check
    with socket.create_server(("127.0.0.1", 0)) as other:
        endpoints, security = Endpoints(grpc=other.getsockname()[1]), Security(token="a-test-token")
        with pytest.raises(UnavailableError, match="didn't start"), run_server(faulty(), endpoints, security=security):
            pytest.fail("it counted as started")
        assert not select.select([other], [], [], 0)[0], "something connected"


def test_a_server_that_listens_but_cannot_answer_fails_at_once(faulty, monkeypatch):
    monkeypatch.setattr(Installation, "arguments", lambda *_: ["--grpc-restricted-protocol=metadata:key=value"])
    with pytest.raises(UnavailableError, match=r"doesn't answer.*restricted"), run_server(faulty()):
        pytest.fail("it counted as started")


def test_starting_and_reloading_need_no_line_of_the_log(model_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Installation, "arguments", lambda *_: ["--log-info=false"])
    caplog.set_level("INFO")
    old, new = model_file(**SMALL)[1], model_file(**SMALL, seed=1)[1]
    write_repository(old, tmp_path / "out", backend="cpu")
    with serve(tmp_path / "out") as server:
        write_repository(new, tmp_path / "out", backend="cpu", layout=Layout(version=2))
        eventually(lambda: "now serving version 2" in caplog.text, 120)
        assert server.fingerprint == new.fingerprint and "successfully loaded" not in "".join(server.log)
