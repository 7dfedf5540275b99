"""Clients of a model that has several versions: those that are pinned to a fingerprint, and those after a rollback."""

import shutil

import numpy as np
import pytest

from conan_engine import Client, InputError, UnreachableError
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config, write_config
from conan_export.serving.server import run_server
from helpers.clients import several_requests, some_templates
from helpers.servers import SMALL, Fleet
from helpers.support import assert_matches_oracle, command, random_checkpoint

pytestmark = pytest.mark.server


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


def test_after_a_rollback_the_rows_of_the_remaining_version_are_expected(tmp_path):
    """No `serve` updates this config, as in a Triton server that someone else runs."""
    old = random_checkpoint(1, **SMALL, row_norm=[0.1, 50.0], extractor_hash="old")
    new = random_checkpoint(2, **SMALL, row_norm=[60.0, 90.0], extractor_hash="new")
    for number, checkpoint in enumerate((old, new), 1):
        write_repository(checkpoint, repository := tmp_path / "models", backend="cpu", layout=Layout(version=number))
    shutil.rmtree(repository / "conan/2")
    np.save(tmp_path / "x.npy", some_templates(3)[0])

    def aggregate(extractor):
        (tmp_path / "x.csv").write_text("template_id,role,extractor_hash\n" + f"a,probe,{extractor}\n" * 3)
        return command("aggregate", tmp_path / "x.npy", "--url", server.grpc_url, "-o", tmp_path / f"{extractor}.npz")

    with run_server(repository) as server:
        assert "rows of two extractors can't be compared" in aggregate("new").stderr
        assert aggregate("old").stdout.endswith(f"fingerprint {old.fingerprint}\n")
        assert server.health_check(url=server.http_url).check() == old.fingerprint
        server.stop(drain=False)


@pytest.mark.parametrize("fingerprint", [-1, 1.5e18, "", "abc", True, "1" * 20])
def test_a_bad_fingerprint(fingerprint):
    with pytest.raises(InputError, match="fingerprint"):
        Client(fingerprint=fingerprint)
