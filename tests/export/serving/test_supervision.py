"""A server that dies, hangs or is merely busy, under `serve` and under `probe`."""

import json
import re
import resource
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import oracle_backend
import pytest

from conan_engine import Client, DeadlineError, Engine, ServerError, UnavailableError, UnreachableError
from conan_engine.client.health import HealthCheck
from conan_export.repository import Layout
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
    skip_draining,
    stubs_of,
    triton_of,
)
from helpers.support import command, faces, random_checkpoint
from helpers.traffic import Traffic, make_calls

pytestmark = pytest.mark.server

FEW = [(1, 1, 40)] * 4 + [(8, 1, 40), (600, 1, 2)]
LETHAL = 200
FAULTS_FROM_FILES = """
import os, pathlib, time
notes = pathlib.Path({notes!r})
assert not (notes / ".broken").exists(), "the disk is gone"
time.sleep(3 * (notes / ".slow").exists())
{code}
from conan_engine import Engine
def run(self, templates, real=Engine.run):
    if templates[0][0, 0] == {lethal}:
        os.kill(os.getppid(), 9)
    outputs = real(self, templates)
    outputs.vectors[:] *= not (notes / ".wrong").exists()
    return outputs
Engine.run = run
"""


def marked(fault):
    rows = faces(np.random.default_rng(0), 3, 128)
    rows[0, 0] = fault
    return [rows]


def provoke(server, fault):
    with Client(server.grpc_url, retry_for=0, timeout=120) as client, suppress(ServerError):
        client.aggregate(marked(fault), role="probe")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(supervisor, "_CRASH_POLL_SECONDS", 0.05)
    monkeypatch.setattr(supervisor, "_CHECK_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "_CHECK_TIMEOUT_SECONDS", 0.5)
    skip_draining(monkeypatch)


@pytest.fixture
def faulty(tmp_path):
    def make(**layout):
        add_model(tmp_path, "conan", random_checkpoint(**SMALL), code="faulty.py", layout=Layout(**layout))
        with (tmp_path / "conan/1/model.py").open("a") as code:
            code.write(oracle_backend.PATCH)
        return tmp_path

    return make


@pytest.fixture
def fragile(faulty):
    """A repository whose model obeys the files `.broken`, `.slow` and `.wrong` in it. LETHAL kills its Triton."""
    repository = faulty()
    path = repository / "conan/1/model.py"
    path.write_text(FAULTS_FROM_FILES.format(notes=str(repository), code=path.read_text(), lethal=LETHAL))
    return repository


def answers_correctly(server):
    return HealthCheck(server.client_arguments(), 60).check() == random_checkpoint(**SMALL).fingerprint


def address_of(url):
    return "127.0.0.1", int(url.rpartition(":")[2])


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


def test_a_retrying_client_loses_nothing_when_any_process_or_one_of_two_servers_is_killed(model_file):
    path, _ = model_file(**SMALL)
    victims = [lambda server: stubs_of(server)[0], triton_of, lambda server: triton_of(server).parent()]
    with serve(path, backend="cpu") as server:
        with steady([server.grpc_url, server.http_url], path) as flows:
            for count, victim in enumerate(victims, 1):
                old = Footprint(triton_of(server).ppid())
                regions = old.regions()
                victim(server).kill()
                eventually(lambda count=count: server.restarts == count, 120)
                flows()
                assert not old.alive() and regions and not any(path.exists() for path in regions)

        with serve(path, backend="cpu", timeouts=Timeouts(connection=1)) as other:
            with steady([[server.grpc_url, other.grpc_url], [server.http_url, other.http_url]], path):
                server.start = lambda cancel: cancel.wait()  # so that it stays down
                triton_of(server).kill()
            assert other.restarts == 0


@pytest.mark.timeout(300)
def test_a_frozen_model_is_found_and_a_slow_load_is_no_hang_and_a_broken_one_is_given_up(fragile, caplog, monkeypatch):
    monkeypatch.setattr(supervisor, "_RESTART_DELAYS", (0, 0))
    with serve(fragile, timeouts=Timeouts(hang=2)) as server:
        (fragile / ".slow").touch()
        stubs_of(server)[0].suspend()
        eventually(lambda: server.restarts, 120)
        assert "finished no batch" in caplog.text and answers_correctly(server)
        (fragile / ".broken").touch()
        triton_of(server).kill()
        with pytest.raises(UnavailableError, match=r"didn't restore the server.*version 1: .*the disk is gone"):
            server.wait()


@pytest.mark.timeout(300)
def test_no_request_ends_the_server_but_its_own_wrong_answers_do(fragile, caplog, monkeypatch):
    monkeypatch.setattr(supervisor, "_RESTART_DELAYS", (0,))
    with serve(fragile) as server:
        requests = iter([LETHAL, POISON])

        def start(cancel, real=server.start):
            real(cancel)
            if fault := next(requests, None):  # before any health check can pass
                provoke(server, fault)

        server.start = start
        provoke(server, LETHAL)
        eventually(lambda: server.restarts == 3, 240)
        assert answers_correctly(server) and caplog.text.count("clients cause its faults") == 1
        assert re.search(
            r"(?s)restarting Triton: Triton ended.*restarting Triton: the server gave a wrong", caplog.text
        )
        (fragile / ".wrong").touch()
        with pytest.raises(UnavailableError, match=r"didn't restore the server.*wrong answer"):
            server.wait()
        assert caplog.text.count("clients cause its faults") == 1


def test_a_port_that_another_program_took_is_not_blamed_on_clients(tmp_path):
    with run_server(tmp_path) as server:
        server.stop(drain=False)
        with socket.create_server(address_of(server.http_url)), pytest.raises(UnavailableError, match="is in use"):
            ExitStack().enter_context(server.on_private_port(threading.Event()))


def test_triton_gets_every_descriptor_that_it_may_have(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard - 1), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        server = stack.enter_context(run_server(tmp_path))
        assert triton_of(server).rlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_idle_connections_that_take_every_descriptor_are_dropped_with_few_lines_of_log(faulty, caplog):
    with serve(faulty(), timeouts=Timeouts(hang=600)) as server, ExitStack() as idle:
        limit = triton_of(server).num_fds() + 50
        triton_of(server).rlimit(resource.RLIMIT_NOFILE, (limit, limit))
        for _ in range(100):
            idle.enter_context(socket.create_connection(address_of(server.http_url)))
        eventually(lambda: server.restarts, 120)
        assert answers_correctly(server)
    assert f"all its {limit:,} descriptors are in use" in caplog.text
    assert re.search(r"logged this [\d,]+ times: .*Too many open files", caplog.text) and len(caplog.messages) < 100


def test_one_hung_instance_of_two_is_found(faulty, caplog):
    with serve(faulty(instances=2), timeouts=Timeouts(hang=2)) as server, ThreadPoolExecutor() as pool:
        assert len(stubs_of(server)) == 2
        pool.submit(provoke, server, HANG)
        eventually(lambda: "restarting Triton: a model's process died, or ended itself as hung" in caplog.text, 120)


def test_an_overloaded_server_is_not_taken_for_a_hung_one(faulty, monkeypatch):
    monkeypatch.setattr(supervisor, "_CHECK_TIMEOUT_SECONDS", 1)
    over, verdicts = threading.Event(), []

    def flood(url):
        with Client(url, retry_for=0) as client:
            while not over.wait(0.005):
                with suppress(ServerError):
                    client.aggregate(marked(COSTLY), role="probe")

    with serve(faulty(max_batch=4, max_queue=4), timeouts=Timeouts(hang=3)) as server, ThreadPoolExecutor(12) as pool:
        floods = [pool.submit(flood, server.grpc_url) for _ in range(12)]
        try:
            monitor = HealthCheck(server.client_arguments(), 30)
            over.wait(4)  # longer than the hang timeout
            eventually(lambda: verdicts.append(monitor.check()) or None in verdicts)
        finally:
            over.set()
        assert server.restarts == 0 and [one.result() for one in floods]


def test_probe_outlasts_a_version_swap_and_sees_the_dead_model_that_the_health_endpoint_misses(faulty, monkeypatch):
    failures = [UnreachableError("Request for unknown model: 'conan' version 2 is not at ready state")]

    def statistics(client, real=Client.statistics):
        if failures:
            raise failures.pop()
        return real(client)

    monkeypatch.setattr(Client, "statistics", statistics)
    with run_server(faulty()) as server:
        assert answers_correctly(server) and not failures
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


def test_a_program_that_took_the_port_is_never_sent_the_token(tmp_path, monkeypatch):
    monkeypatch.setattr(Endpoints, "resolve_ports", lambda endpoints: endpoints)  # as if it came just after the check
    with socket.create_server(("127.0.0.1", 0)) as other:
        endpoints, security = Endpoints(grpc=other.getsockname()[1]), Security(token="a-test-token")
        with pytest.raises(UnavailableError, match="didn't start"), run_server(tmp_path, endpoints, security=security):
            pytest.fail("it counted as started")
        assert not select.select([other], [], [], 0)[0], "something connected"


def test_a_server_that_listens_but_cannot_answer_fails_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(Installation, "arguments", lambda *_: ["--grpc-restricted-protocol=metadata:key=value"])
    with pytest.raises(UnavailableError, match=r"doesn't answer.*restricted"), run_server(tmp_path):
        pytest.fail("it counted as started")
