"""Clients of a model that has several versions: those that are pinned to a fingerprint, and those after a rollback."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from conan_engine import Client, InputError, TemplateError, UnreachableError
from conan_engine.data import Dataset, aggregate_dataset
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config, write_config
from conan_export.serving.server import run_server
from helpers.clients import several_requests, some_templates
from helpers.servers import HELD, SMALL, Fleet, eventually, holding, metric
from helpers.support import assert_matches_oracle, command, random_checkpoint

pytestmark = pytest.mark.server

OLD = random_checkpoint(1, **SMALL, row_norm=[0.1, 50.0], extractor_hash="old")
NEW = random_checkpoint(2, **SMALL, row_norm=[0.2, 90.0], extractor_hash="new")


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """The old version refuses rows of the norm that the config describes."""
    repository = tmp_path_factory.mktemp("upgraded") / "repository"
    norms = {9: [0.1, 50.0], 10: [0.1, 1e5]}
    checkpoints = {number: random_checkpoint(number, **SMALL, row_norm=norm) for number, norm in norms.items()}
    for number, checkpoint in checkpoints.items():
        write_repository(checkpoint, repository, backend="cpu", layout=Layout(name="d128", version=number))
    config = read_config(repository / "d128")
    config.version_policy.latest.num_versions = 2
    write_config(config, repository / "d128")
    with run_server(repository, model="d128") as server:
        yield Fleet(server, repository, checkpoints)
        server.stop(drain=False)


def check(client, checkpoint, templates):
    assert_matches_oracle(client.aggregate(templates, role="probe"), checkpoint, templates, "probe")


def test_each_fingerprint_gets_its_version(upgraded, protocol, connect):
    old, new = upgraded.checkpoints.values()
    for checkpoint, pin in ((old, old.fingerprint), (old, str(old.fingerprint)), (new, new.fingerprint), (new, None)):
        client = connect(upgraded.url(protocol), fingerprint=pin)
        client.wait_until_ready()
        check(client, checkpoint, some_templates(3, 20))
        assert {one.fingerprint for one in client.stream(some_templates(2, 2), role=0)} == {checkpoint.fingerprint}
        assert client.limits.row_norm == checkpoint.config.row_norm


def test_a_fingerprint_that_is_not_loaded_is_named_at_once(upgraded, protocol, connect):
    loaded = ", ".join(str(upgraded.checkpoints[number].fingerprint) for number in (10, 9))
    with pytest.raises(UnreachableError, match=f"fingerprint 12: it has {loaded}"):
        connect(upgraded.url(protocol), fingerprint=12, retry_for=5000).aggregate([], role="probe")


def test_of_several_servers_only_those_with_the_fingerprint_answer(fleet, upgraded, connect):
    for checkpoint in (fleet.checkpoints["d128"], upgraded.checkpoints[9]):
        client = connect([fleet.url("grpc"), upgraded.url("http")], fingerprint=checkpoint.fingerprint)
        check(client, checkpoint, several_requests())
        for _ in range(3):
            check(client, checkpoint, some_templates(2))


def test_another_checkpoint_under_the_same_version_never_answers(fleet, spare, connect, wire):
    line, checkpoint = wire(fleet.url("http")), fleet.checkpoints["d128"]
    client = connect(line.url, fingerprint=checkpoint.fingerprint, retry_for=0)
    check(client, checkpoint, some_templates(2))
    line.lead_to(spare.url("http"))
    line.cut()
    line.is_cut = False
    client._core.replicas[0].record_failure = lambda *_: None  # as if no request had failed in between
    for _ in range(2):
        with pytest.raises(UnreachableError) as caught:
            client.aggregate(some_templates(2), role="probe")
    assert "serves no version" in str(caught.value)


def test_the_command_takes_a_fingerprint(upgraded, tmp_path):
    old, (rows,) = upgraded.checkpoints[9], some_templates(3)
    np.save(tmp_path / "x.npy", rows)
    (tmp_path / "x.csv").write_text("template_id,role\n" + "a,probe\n" * 3)
    server = ["--url", upgraded.url("grpc"), "--name", "d128", "--fingerprint", old.fingerprint]
    done = command("aggregate", tmp_path / "x.npy", *server, "-o", tmp_path / "out.npz")
    assert done.stdout.endswith(f"fingerprint {old.fingerprint}\n"), done.stderr


def export_old_and_new(repository):
    for number, checkpoint in enumerate((OLD, NEW), 1):
        write_repository(checkpoint, repository, backend="cpu", layout=Layout(version=number))
    return repository


def aggregate_rows_of(extractor, client, progress=None):
    """Aggregates a dataset that has this extractor's hash, and returns the fingerprint."""
    ids, roles = np.array(["a"]), np.zeros(1, np.int32)
    data = Dataset(some_templates(3)[0], np.arange(3), np.array([3]), ids, roles, extractor_hash=extractor)
    return aggregate_dataset(client, data, progress)[2]


def test_after_a_rollback_the_rows_of_the_remaining_version_are_expected(tmp_path):
    """No `serve` updates this config, as in a Triton server that someone else runs."""
    repository = export_old_and_new(tmp_path / "models")
    shutil.rmtree(repository / "conan/2")
    np.save(tmp_path / "x.npy", some_templates(3)[0])

    def aggregate(extractor):
        (tmp_path / "x.csv").write_text("template_id,role,extractor_hash\n" + f"a,probe,{extractor}\n" * 3)
        return command("aggregate", tmp_path / "x.npy", "--url", server.grpc_url, "-o", tmp_path / f"{extractor}.npz")

    with run_server(repository) as server:
        assert "rows of two extractors can't be compared" in aggregate("new").stderr
        assert aggregate("old").stdout.endswith(f"fingerprint {OLD.fingerprint}\n")
        with Client(server.http_url) as client:
            assert client.limits.row_norm == OLD.config.row_norm
        server.stop(drain=False)


def test_of_two_servers_a_dataset_is_checked_against_the_one_that_answers(tmp_path):
    rolled_back, upgraded = (export_old_and_new(tmp_path / name) for name in "ab")
    shutil.rmtree(rolled_back / "conan/2")
    with run_server(rolled_back) as old, run_server(upgraded) as new:
        with Client([old.grpc_url, new.grpc_url], retry_for=0) as client:
            assert aggregate_rows_of("old", client) == OLD.fingerprint
            assert client.refresh_limits(OLD.fingerprint).extractor_hash == "old"
            # The second server is asked first, as it has had no work, and then the first computes.
            send, idle = client.aggregate, client._core.replicas[1]
            client.aggregate = lambda *arguments, **options: idle.in_flight.add("busy") or send(*arguments, **options)
            with pytest.raises(InputError, match="rows of two extractors"):
                aggregate_rows_of("new", client)
        with Client(new.grpc_url, retry_for=0) as client:  # finished work needs no more of the server
            assert aggregate_rows_of("new", client, lambda _: new.stop(drain=False)) == NEW.fingerprint
        old.stop(drain=False)


def test_open_clients_follow_a_rollback(tmp_path, connect):
    repository, (rows,) = export_old_and_new(tmp_path / "models"), some_templates(3)

    def roll_back():
        shutil.rmtree(repository / "conan/2")
        eventually(lambda: server.health_check().check() == OLD.fingerprint, 120)

    with run_server(repository, poll=True) as server:
        unused, refused, wrong, right, overtaken = (connect(server.grpc_url, "conan") for _ in range(5))
        assert unused.limits.extractor_hash == "new"
        assert {aggregate_rows_of("new", client) for client in (refused, wrong, right)} == {NEW.fingerprint}
        send = overtaken.aggregate
        overtaken.aggregate = lambda *arguments, **options: roll_back() or send(*arguments, **options)
        for client in (overtaken, wrong):  # the rollback comes between the first one's check and its request
            with pytest.raises(InputError, match="rows of two extractors"):
                aggregate_rows_of("new", client)
        assert aggregate_rows_of("old", right) == OLD.fingerprint
        with pytest.raises(TemplateError, match=r"the range is 0\.1 to 50"):
            refused.aggregate([rows * 1000], role="probe")
        unused.aggregate([rows], role="probe")
        assert unused.limits.extractor_hash == "old"
        server.stop(drain=False)


def test_a_new_pinned_client_waits_for_an_overloaded_server(spare):
    held, rows = some_templates(3, 3)
    held[0, 0], checkpoint = HELD, spare.checkpoints["faulty"]

    def count(name, **labels):
        return metric(spare.server.metrics_url, f"conan_{name}", model="narrow", **labels)

    other = spare.client("grpc", "narrow", batching=False)
    pinned = spare.client("grpc", "narrow", fingerprint=checkpoint.fingerprint)
    with other, pinned, ThreadPoolExecutor() as pool:
        with holding(spare, "narrow") as await_busy:
            calls = [pool.submit(other.aggregate, [held], role="probe")]
            await_busy()
            calls.append(pool.submit(other.aggregate, [rows], role="probe"))
            eventually(lambda: count("queued_requests"))
            before = count("refusals_total", cause="OVERLOADED")
            calls.append(pool.submit(check, pinned, checkpoint, [rows]))
            eventually(lambda: count("refusals_total", cause="OVERLOADED") > before)
            time.sleep(1.5)  # longer than a client tries an address that has never answered
        for call in calls:
            call.result()


@pytest.mark.parametrize("fingerprint", [-1, 1.5e18, "", "abc", True, "1" * 20])
def test_a_bad_fingerprint(fingerprint):
    with pytest.raises(InputError, match="fingerprint"):
        Client(fingerprint=fingerprint)
