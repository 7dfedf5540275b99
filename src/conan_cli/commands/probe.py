"""`conan-engine probe`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.client import ClientOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson
from conan_engine.errors import InputError

READY_VARIABLE = "CONAN_READY_FILE"


@with_groups
def probe(
    url: Annotated[str | None, typer.Option(help="The server's address; 127.0.0.1:8001 by default.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name; conan, or the ready file's.")] = None,
    ready_file: Annotated[
        Path | None, typer.Option(envvar=READY_VARIABLE, help="Without --url: the server that wrote this file.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds to wait for an answer.")] = 10,
    as_json: AsJson = False,
    *,
    credentials: ClientOptions,
) -> None:
    """Check a served model by real inference. Exits with 0 if it is right or merely busy, and otherwise with 1."""
    from conan_engine.client.health import HealthCheck, read_ready_file

    if ready_file and not url:
        arguments = read_ready_file(ready_file)
    elif url and "," in url:
        raise InputError("probe checks one server: give one URL")
    else:
        arguments = {"url": url or "127.0.0.1:8001", "model": "conan", **credentials.keywords()}
    arguments["model"] = name or arguments["model"]
    fingerprint = HealthCheck(arguments, timeout).check()
    state, text = ("busy", None) if fingerprint is None else ("ok", str(fingerprint))
    if as_json:
        print(json.dumps({"state": state, "model": arguments["model"], "fingerprint": text}))
    else:
        print(f"{state}: model {arguments['model']}" + (f", fingerprint {text}" if text else ""))
