"""The client behind nginx, with its default limit of 1 MiB for a request."""

import shutil
import socket
import subprocess

import pytest

from conan_engine import ServerError
from helpers.clients import some_templates
from helpers.servers import eventually, unused_port
from helpers.support import assert_matches_oracle

pytestmark = pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")


@pytest.fixture(scope="module")
def nginx(fleet, tmp_path_factory):
    """The proxy's URL for each protocol."""
    folder = tmp_path_factory.mktemp("nginx")
    with unused_port() as one, unused_port() as other:
        http, grpc = (holder.getsockname()[1] for holder in (one, other))
    temporary = "".join(f"{kind}_temp_path {folder}; " for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(f"""
        user root; daemon off; master_process off; pid {folder}/pid; events {{}}
        http {{
            access_log off; {temporary}
            server {{ listen 127.0.0.1:{http}; location / {{ proxy_pass {fleet.url("http")}; }} }}
            server {{ listen 127.0.0.1:{grpc} http2; location / {{ grpc_pass {fleet.url("grpc")}; }} }}
        }}""")

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", grpc)) == 0

    with subprocess.Popen(["nginx", "-p", folder, "-c", folder / "nginx.conf", "-e", folder / "log"]) as process:
        try:
            eventually(is_listening)
            yield {"http": f"http://127.0.0.1:{http}", "grpc": f"127.0.0.1:{grpc}"}
        finally:
            process.kill()


@pytest.mark.parametrize("model", ["d128", "padded"])
def test_a_large_call_goes_on_in_smaller_requests(fleet, nginx, protocol, connect, model):
    client, templates = connect(nginx[protocol], model, retry_for=0), some_templates(1800, *[700] * 10)
    assert_matches_oracle(client.aggregate(templates, role="probe"), fleet.checkpoints[model], templates, "probe")


def test_one_template_that_is_too_large_gets_a_clear_error(nginx, protocol, connect):
    with pytest.raises(ServerError, match="too large"):
        connect(nginx[protocol], retry_for=0).aggregate(some_templates(3, 2100), role="probe")
