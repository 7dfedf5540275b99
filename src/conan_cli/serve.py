"""`conan-engine serve`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.foreground import interruptible, server_messages
from conan_engine.errors import UnavailableError, needs_extra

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
        with interruptible(), server_messages():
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
