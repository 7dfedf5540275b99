"""TLS, mutual TLS and the token, and the ports that they close."""

import json
import os
import signal

import oracle_backend
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from conan_engine import AccessError, Client, InputError, ServerError
from conan_export.repository import Layout, write_repository
from conan_export.serving import serve, supervisor, versions
from conan_export.serving.endpoints import Endpoints
from conan_export.serving.security import Security
from helpers import cases
from helpers.servers import (
    SMALL,
    Footprint,
    certificates,
    eventually,
    metric,
    nvidia,
    served_fingerprint,
    serving,
    skip_draining,
    triton_of,
)
from helpers.support import command

pytestmark = pytest.mark.server

TOKEN = "s3cr3t:to=ken,$(x)"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def strangers(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("tls"), "DNS:*.faces.example")


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(supervisor, "_CHECK_PAUSE_SECONDS", 0.2)
    monkeypatch.setattr(versions, "_POLL_SECONDS", 0.1)
    skip_draining(monkeypatch)


def listening(process):
    return {one.laddr.port for one in process.net_connections() if one.status == psutil.CONN_LISTEN}


def test_the_command_with_mutual_tls_and_a_token_admits_only_who_has_both_also_after_a_restart(
    model_file, tmp_path, files, strangers
):
    path, checkpoint = model_file(**SMALL)
    ready_file = tmp_path / "ready.json"
    options = ["--tls-cert", files.certificate, "--tls-key", files.key, "--tls-client-ca", files.ca]
    environment = {"CONAN_TOKEN": TOKEN, "CONAN_READY_FILE": str(ready_file)}
    assert "isn't ready" in command("probe", "--ready-file", ready_file).stderr
    with serving(path, tmp_path / "scratch", *options, env=environment) as process:
        ready = json.loads(line := process.stdout.readline())
        next(one for one in Footprint(process.pid).processes if one.name() == "tritonserver").kill()
        assert process.stderr.readline() == "restarting Triton: Triton ended with code 137\n"
        assert process.stderr.readline() == "Triton is back\n"
        footprint = Footprint(process.pid)
        family = [psutil.Process(process.pid), *footprint.processes]
        assert (ready["http"], ready["metrics"]) == (None, None)
        assert set().union(*map(listening, family)) == {int(ready["grpc"].split(":")[1])}
        assert not any(TOKEN in part for one in family for part in one.cmdline())
        assert ready_file.stat().st_mode & 0o077 == 0

        right = {"tls_ca": files.ca, "tls_cert": files.client_certificate, "tls_key": files.client_key, "token": TOKEN}
        with Client(ready["grpc"], **right) as client:
            cases.check(client, checkpoint, "1, 2 and 3 rows")
        for change in (
            {"token": None},
            {"token": "*" * len(TOKEN)},
            {"tls_cert": None, "tls_key": None},
            {"tls_cert": strangers.client_certificate, "tls_key": strangers.client_key},
            {"tls_ca": None, "tls_cert": None, "tls_key": None},
        ):
            with Client(ready["grpc"], retry_for=0, **right | change) as client, pytest.raises(ServerError):
                client.limits  # noqa: B018

        assert command("probe", "--timeout", 60, env=os.environ | environment).stdout.startswith("ok: model conan")
        assert "(see --name)" in command("probe", "--ready-file", ready_file, "--name", "other").stderr
        own = ["--tls-ca", files.ca, "--tls-cert", files.client_certificate, "--tls-key", files.client_key]
        asked = ["probe", "--url", ready["grpc"], "--timeout", 60, *own]
        assert command(*asked, env=os.environ | environment).stdout.startswith("ok")
        assert "restricted" in command(*asked).stderr
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0 and TOKEN not in line + process.stdout.read() + process.stderr.read()
    assert not footprint.regions() and not ready_file.exists() and not list((tmp_path / "scratch").iterdir())


def test_a_certificate_for_another_name_is_supervised_and_updated(model_file, tmp_path, strangers, monkeypatch):
    oracle_backend.use_in_exports(monkeypatch, tmp_path / "source")
    old, new = model_file(**SMALL)[1], model_file(**SMALL, seed=1)[1]
    write_repository(old, tmp_path / "out", backend="cpu")
    security = Security(strangers.certificate, strangers.key, plain_metrics=True)
    with serve(tmp_path / "out", security=security) as server:
        assert server.http_url is None and len(listening(triton_of(server))) == 2
        write_repository(new, tmp_path / "out", backend="cpu", layout=Layout(version=2))
        eventually(lambda: metric(server.metrics_url, "conan_templates_total", version=2), 120)  # the supervisor's
        assert served_fingerprint(server) == new.fingerprint
        assert server.restarts == 0


def test_a_token_guards_every_call_but_opens_no_closed_one(model_file):
    security = Security(token=TOKEN)
    with serve(model_file(**SMALL)[0], backend="cpu", security=security, shared_memory=True) as server:
        with Client(server.grpc_url) as client, pytest.raises(AccessError):
            client.limits  # noqa: B018
        with_token = {"triton-grpc-protocol-token": TOKEN}
        with nvidia("grpc").InferenceServerClient(server.grpc_url) as raw:
            for attempt in [
                lambda: raw.infer("conan", inputs=[]),
                lambda: raw.get_inference_statistics("conan"),
                lambda: raw.get_system_shared_memory_status(),
                lambda: raw.unload_model("conan", headers=with_token),
                lambda: raw.get_log_settings(headers=with_token),
            ]:
                with pytest.raises(InferenceServerException, match="restricted"):
                    attempt()
        assert TOKEN not in f"{security!r} {server!r} {server.process.log}"


def test_what_cannot_be_protected_is_refused(files, strangers, tmp_path):
    token = Security(token=TOKEN)
    for attempt, words in [
        (lambda: Security(files.certificate), "certificate and its key"),
        (lambda: Security(client_ca=files.ca), "certificate and its key"),
        (lambda: Security(token="short"), "8 to 4,096"),
        (lambda: Security(token="two\nlines of it"), "printable"),
        (lambda: token.restrict(Endpoints(http=8000), False), "HTTP port stays closed"),
        (lambda: token.restrict(Endpoints(metrics=8002), False), "plain_metrics=True"),
        (lambda: Security().restrict(Endpoints("0.0.0.0"), True), "loopback only"),
        (lambda: Security(files.certificate, strangers.key).prepare(tmp_path, False), "isn't the key"),
        (lambda: Security(files.key, files.key).prepare(tmp_path, False), "no PEM certificate"),
        (lambda: Security(files.certificate, files.ca).prepare(tmp_path, False), "PEM private key"),
        (lambda: Security(files.certificate, files.key, files.key).prepare(tmp_path, False), "no PEM certificate"),
        (lambda: Security(files.client_certificate, files.client_key).prepare(tmp_path, False), "subjectAltName"),
    ]:
        with pytest.raises(InputError, match=words):
            attempt()
