"""`conan-engine serve`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from conan_cli.commands.probe import READY_VARIABLE
from conan_cli.foreground import interruptible
from conan_cli.options.backends import backend_help, precision_help
from conan_cli.options.client import TOKEN_VARIABLE, read_token
from conan_cli.options.faces import FaceModelOptions
from conan_cli.options.groups import panel, with_groups
from conan_cli.options.layout import LayoutOptions
from conan_cli.options.output import AsJson
from conan_cli.output.stderr import warn
from conan_engine.errors import needs_extra

REQUIRE_GPU_VARIABLE = "CONAN_REQUIRE_GPU"

_security, _supervision = panel("Security"), panel("Supervision")


def _port(default: int) -> Any:
    return typer.Option(min=0, max=65535, help=f"{default} by default; 0 picks a free one.", show_default=False)


@with_groups
def serve(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL_OR_REPOSITORY", help="A checkpoint, or an exported repository.")
    ],
    backend: Annotated[str | None, typer.Option(help=backend_help())] = None,
    precision: Annotated[str | None, typer.Option(help=precision_help())] = None,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", envvar=REQUIRE_GPU_VARIABLE, help="Fail rather than serve on the CPU.")
    ] = False,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int | None, _port(8000)] = None,
    grpc_port: Annotated[int, _port(8001)] = 8001,
    metrics_port: Annotated[int | None, _port(8002)] = None,
    max_rows: Annotated[int | None, typer.Option(help="The most rows in a template; 65,536 by default.")] = None,
    check_row_norm: Annotated[bool, typer.Option(help="Refuse rows that aren't scaled as in training.")] = True,
    keep_versions: Annotated[
        int | None, typer.Option(help="How many of a repository's newest versions stay loaded; 1 by default.")
    ] = None,
    as_json: AsJson = False,
    tls_cert: Annotated[Path | None, _security("The server's PEM certificate chain, for gRPC. Closes HTTP.")] = None,
    tls_key: Annotated[Path | None, _security("Its private key.")] = None,
    tls_client_ca: Annotated[Path | None, _security("Admit only clients certified by these authorities.")] = None,
    token_file: Annotated[Path | None, _security(f"Holds the token for gRPC; else {TOKEN_VARIABLE}, if set.")] = None,
    plain_metrics: Annotated[bool, _security("Keep metrics open despite TLS or a token.", "--plain-metrics")] = False,
    shared_memory: Annotated[bool, _security("Let local clients use shared memory.", "--shared-memory")] = False,
    hang_timeout: Annotated[float, _supervision("Seconds without a finished batch before a restart.")] = 30,
    drain_timeout: Annotated[int, _supervision("Seconds that requests get to finish on SIGTERM.")] = 5,
    connection_age: Annotated[int | None, _supervision("Seconds until a gRPC client must connect anew.")] = None,
    ready_file: Annotated[Path | None, _supervision("Write what `probe` needs here.", envvar=READY_VARIABLE)] = None,
    *,
    layout: LayoutOptions,
    faces: FaceModelOptions,
) -> None:
    """Run a model on a supervised Triton server, until Ctrl-C or SIGTERM."""
    try:
        with interruptible(), ExitStack() as stack:
            with needs_extra("serve"):
                from conan_engine.client.health import write_ready_file
                from conan_export import serving
                from conan_export.serving.versions import describe_older

            security = serving.Security(tls_cert, tls_key, tls_client_ca, read_token(token_file), plain_metrics)
            if http_port is None and not security.is_on:
                http_port = 8000
            if metrics_port is None and (plain_metrics or not security.is_on):
                metrics_port = 8002
            endpoints = serving.Endpoints(host, http_port, grpc_port, metrics_port)
            running = serving.serve(
                model,
                backend=backend,
                precision=precision,
                check_row_norm=check_row_norm,
                max_rows=max_rows,
                keep_versions=keep_versions,
                layout=layout.layout(),
                endpoints=endpoints,
                security=security,
                shared_memory=shared_memory,
                timeouts=serving.Timeouts(hang=hang_timeout, drain=drain_timeout, connection=connection_age),
                require_gpu=require_gpu,
                recogniser=faces.served_recogniser(),
            )
            server = stack.enter_context(running)
            if not endpoints.address.is_loopback and not tls_cert:
                warn(f"embeddings reach {host} unencrypted: see --tls-cert")
            urls = {"grpc": server.grpc_url, "http": server.http_url, "metrics": server.metrics_url}
            versions = server.versions
            facts = {"model": server.model, "fingerprint": str(versions[max(versions)]), **urls}
            facts |= server.placement._asdict()
            if ready_file:
                write_ready_file(ready_file, server.client_arguments())
                stack.callback(ready_file.unlink, missing_ok=True)
            line = ", ".join(f"{name} {'closed' if value is None else value}" for name, value in facts.items())
            loaded = {
                "versions": {number: fingerprint and str(fingerprint) for number, fingerprint in versions.items()}
            }
            print(json.dumps(facts | loaded) if as_json else f"ready: {line}{describe_older(versions)}", flush=True)
            server.wait()
    except KeyboardInterrupt:
        print("stopped", file=sys.stderr)
