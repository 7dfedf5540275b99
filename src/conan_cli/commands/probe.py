"""`conan-engine probe`."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conan_cli.options.client import ClientOptions, read_token
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson
from conan_engine.errors import InputError

if TYPE_CHECKING:
    from conan_export.serving.health import Access

READY_VARIABLE = "CONAN_READY_FILE"


@with_groups
def probe(
    url: Annotated[str | None, typer.Option(help="host:port or grpcs://host:port; 127.0.0.1:8001 by default.")] = None,
    name: Annotated[str, typer.Option(help="The model's name.")] = "conan",
    ready_file: Annotated[
        Path | None, typer.Option(envvar=READY_VARIABLE, help="Without --url: the server that wrote this file.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds to wait for an answer.")] = 10,
    as_json: AsJson = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Check a served model by real inference. Exits with 0 if it is right or merely busy, and otherwise with 1."""
    from conan_export.serving.health import Access, Monitor

    access = Access.load(ready_file) if ready_file and not url else _access(url or Access.url, name, credentials)
    fingerprint = Monitor(access, timeout).check()
    state, text = ("busy", None) if fingerprint is None else ("ok", str(fingerprint))
    if as_json:
        print(json.dumps({"state": state, "model": access.model, "fingerprint": text}))
    else:
        print(f"{state}: model {access.model}" + (f", fingerprint {text}" if text else ""))


def _access(url: str, name: str, given: ClientOptions) -> "Access":
    from conan_export.serving.health import Access

    if not (parts := re.fullmatch(r"(?:grpc(s?)://)?(([\w.-]+|\[[\da-f:]+\]):\d+)/?", url)):
        raise InputError("probe calls gRPC: the URL must be 'host:port' or 'grpcs://host:port'")
    if bool(given.tls_cert) != bool(given.tls_key):
        raise InputError("--tls-cert and --tls-key go together")
    files = given.tls_ca, given.tls_cert, given.tls_key
    ca, certificate, key = (path.read_text(errors="replace") if path else None for path in files)
    tls, token = bool(parts[1] or any(files) or given.tls_server_name), read_token(given.token_file)
    if token and not re.fullmatch(r"[ -~]+", token):
        raise InputError("a token holds only printable ASCII characters")
    if token and not tls and not re.fullmatch(r"localhost|127(\.\d+){3}|\[::1\]", parts[3]):
        raise InputError("a token goes beyond loopback only under TLS")
    return Access(parts[2], name, tls, ca, certificate, key, given.tls_server_name, token)
