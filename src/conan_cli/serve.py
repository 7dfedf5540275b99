"""`conan-engine serve`."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from conan_engine.errors import UnavailableError, needs_extra

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ANY = "0 picks a free one."


def serve(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL_OR_REPOSITORY", help="A checkpoint, or an exported repository.")
    ],
    backend: Annotated[str | None, typer.Option(help="auto (the default), cpu, cuda, onnx or tensorrt.")] = None,
    precision: Annotated[str | None, typer.Option(help="fp32 (the default), fp16 or int8.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, typer.Option(min=0, max=65535, help=_ANY)] = 8000,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help=_ANY)] = 8001,
    metrics_port: Annotated[int, typer.Option(min=0, max=65535, help=_ANY)] = 8002,
    max_rows: Annotated[int | None, typer.Option(help="The most rows in a template; 65,536 by default.")] = None,
    check_row_norm: Annotated[bool, typer.Option(help="Refuse rows that aren't scaled as in training.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Announce readiness as one line of JSON.")] = False,
) -> None:
    """Run a model on a Triton server, until Ctrl-C or SIGTERM."""
    try:
        with server_session():
            with needs_extra("serve"):
                from conan_engine.serving.server import Endpoints
                from conan_export import serving

            with serving.serve(
                model,
                backend=backend,
                precision=precision,
                check_row_norm=check_row_norm,
                max_rows=max_rows,
                endpoints=Endpoints(host, http_port, grpc_port, metrics_port),
            ) as server:
                urls = {"grpc": server.grpc_url, "http": server.http_url, "metrics": server.metrics_url}
                facts = {"model": server.model, "fingerprint": server.fingerprint, **urls}
                line = "ready: " + ", ".join(f"{name} {value}" for name, value in facts.items())
                print(json.dumps(facts) if as_json else line, flush=True)
                raise UnavailableError(f"the Triton server ended by itself, with code {server.wait()}")
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)


@contextmanager
def server_session() -> Iterator[None]:
    """Shows the server's warnings. The first request to stop raises `KeyboardInterrupt`, and later ones are ignored,
    so that nothing cuts the cleaning short."""

    def interrupt(*_: object) -> None:
        for number in _STOPS:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    logger, handler = logging.getLogger("conan_engine.serving"), logging.StreamHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    before = {number: signal.getsignal(number) for number in _STOPS}
    for number in _STOPS:
        if (number, before[number]) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        for number, previous in before.items():
            signal.signal(number, previous)
