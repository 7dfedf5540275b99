"""TLS and the token: gRPC against a protected server, and HTTPS through a proxy that ends TLS."""

import socket
import ssl
import traceback

import psutil
import pytest

from conan_cli.options.client import ClientOptions, read_token
from conan_engine import AccessError, Client, InputError, ServerError
from conan_engine.client.settings import Tls, parse_targets
from conan_engine.client.transport import request_error
from conan_export.serving import serve
from conan_export.serving.security import Security
from helpers.clients import several_requests, some_templates
from helpers.servers import SMALL, certificates
from helpers.support import assert_matches_oracle

pytestmark = pytest.mark.server

TOKEN = "s3cret-t0ken"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return certificates(tmp_path_factory.mktemp("tls"), "IP:127.0.0.1,DNS:faces.example")


@pytest.fixture(scope="module")
def protected(files, model_file):
    security = Security(certificate=files.certificate, key=files.key, client_ca=files.ca, token=TOKEN)
    with serve(model_file(**SMALL)[0], backend="cpu", security=security, shared_memory=True) as server:
        yield server


@pytest.fixture
def proxy(fleet, files, wire):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=files.ca)
    context.load_cert_chain(files.certificate, files.key)
    context.verify_mode = ssl.CERT_REQUIRED
    return wire(fleet.url("http"), context)


@pytest.fixture
def secure(protocol, request, files, connect):
    """secure(...) gives a client with all that the server wants, but for what the arguments change."""
    if protocol == "grpc":
        where = {"url": request.getfixturevalue("protected").grpc_url, "model": "conan"}
    else:
        where = {"url": request.getfixturevalue("proxy").url}
    right = {"tls_ca": files.ca, "tls_cert": files.client_certificate, "tls_key": files.client_key, "token": TOKEN}
    return lambda **changes: connect(**{**where, **right, "retry_for": 0, **changes})


@pytest.mark.parametrize("name", [None, "faces.example"])
def test_mutual_tls_with_a_token(secure, model_file, name):
    client, templates = secure(tls_server_name=name), several_requests()
    assert_matches_oracle(client.aggregate(templates, role="probe"), model_file(**SMALL)[1], templates, "probe")
    assert TOKEN not in repr(getattr(client, "client", client)) + repr(client._core.replicas[0]._target)


@pytest.mark.parametrize("changes", [{"tls_ca": None}, {"tls_server_name": "other.example"}])
def test_an_untrusted_server_is_not_retried(secure, changes):
    with pytest.raises(AccessError, match="TLS"):
        secure(**changes, retry_for=5000).wait_until_ready(5000)


def test_a_client_without_its_certificate(secure):
    with pytest.raises(ServerError):
        secure(tls_cert=None, tls_key=None).aggregate(some_templates(2), role="probe")


@pytest.mark.parametrize("protocol", ["grpc"])
@pytest.mark.parametrize("token", [None, TOKEN + "x"])
def test_a_wrong_token_is_neither_retried_nor_shown(secure, token):
    with pytest.raises(AccessError, match="token") as caught:
        secure(token=token, retry_for=5000).aggregate(some_templates(2), role="probe")
    assert TOKEN not in "".join(traceback.format_exception(caught.value)) and caught.value.__context__ is None


@pytest.mark.parametrize("protocol", ["http"])
def test_a_proxy_gets_the_token_as_a_bearer(secure, proxy):
    secure().wait_until_ready()
    assert proxy.sent.count(f"Authorization: Bearer {TOKEN}\r\n".encode()) == proxy.sent.count(b" HTTP/1.1\r\n") > 0


def test_a_token_that_a_server_echoes_is_hidden():
    (target,) = parse_targets("localhost:1", "conan", Tls(), TOKEN)
    assert str(request_error(target, f"who is {TOKEN}?", AccessError)).endswith("who is ***?")


@pytest.mark.parametrize(
    "url", ["faces.example:1", "http://192.0.2.1", "localhost:1,grpc://localhost.example:1", "http://127.0.0.1.example"]
)
def test_a_token_is_refused_for_clear_text_beyond_loopback(url):
    with pytest.raises(InputError, match="clear text"):
        Client(url, token=TOKEN)  # which connects to nothing


@pytest.mark.parametrize("url", ["localhost:1", "http://[::1]:1", "grpcs://faces.example:1", "https://faces.example"])
def test_a_token_is_taken_for_loopback_or_tls(url):
    assert Client(url, token=TOKEN).url == url


def test_a_token_is_taken_for_this_machines_own_addresses():
    own = [one.address for each in psutil.net_if_addrs().values() for one in each if one.family == socket.AF_INET]
    assert own and all(Client(f"{address}:1", token=TOKEN).url for address in own)  # which connects to nothing


def test_bad_options_get_a_line_without_the_token(files, tmp_path):
    for options, words in [
        ({"token": TOKEN + "\n"}, "printable"),
        ({"token": ""}, "printable"),
        ({"token": TOKEN.encode()}, "printable"),
        ({"url": f"https://user:{TOKEN}@localhost"}, "URL"),
        ({"url": "http://localhost:1", "tls_ca": files.ca}, "https://"),
        ({"tls_ca": tmp_path / "absent"}, "authority"),
        ({"tls_ca": ""}, "empty"),
        ({"tls_ca": files.key}, "authority"),
        ({"tls_key": files.key}, "needs its certificate"),
        ({"tls_cert": files.certificate, "tls_key": files.client_key}, "matching"),
        ({"retry_for": -1}, "seconds"),
        ({"timeout": float("nan")}, "seconds"),
        ({"url": []}, "URL"),
    ]:
        with pytest.raises(InputError, match=words) as caught:
            Client(**options)
        assert TOKEN not in str(caught.value)


def test_a_commands_options(protected, files, tmp_path, monkeypatch):
    (path := tmp_path / "token").write_text(TOKEN + "\n")
    monkeypatch.setenv("CONAN_TOKEN", "from-the-environment")
    assert ClientOptions().keywords() == {"token": "from-the-environment"}
    options = ClientOptions(files.ca, files.client_certificate, files.client_key, "faces.example", path)
    with Client(protected.grpc_url, **options.keywords()) as client:
        assert client.limits.dim == 128
    with pytest.raises(InputError, match="can't be read") as caught:
        read_token(tmp_path / TOKEN)
    assert TOKEN not in str(caught.value)
    path.write_text("\n")
    with pytest.raises(InputError, match="one token"):
        read_token(path)
