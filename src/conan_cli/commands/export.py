"""`conan-engine export`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from conan_cli.options.backends import backend_help, precision_help
from conan_cli.options.faces import FaceModelOptions
from conan_cli.options.groups import panel, with_groups
from conan_cli.options.layout import LayoutOptions
from conan_cli.options.output import AsJson
from conan_cli.output.stderr import warn
from conan_engine.backends import BACKENDS
from conan_engine.errors import InputError, needs_extra

Format = Literal["onnx", "tensorrt", "repository"]
"""What `export` writes. A graph format has the name of the backend that runs it."""

_plan_option = panel("TensorRT")


@with_groups
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A checkpoint.")],
    kind: Annotated[Format, typer.Option("--format", help="An ONNX file, a TensorRT plan or a Triton repository.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="X.onnx, X.plan, or a folder.")],
    backend: Annotated[str | None, typer.Option(help=f"For a repository. {backend_help()}")] = None,
    precision: Annotated[str, typer.Option(help=precision_help())] = "fp32",
    max_rows: Annotated[
        int | None, typer.Option(help="The most rows in a template: 256 for a plan, 65,536 for other repositories.")
    ] = None,
    check_row_norm: Annotated[bool, typer.Option(help="Refuse rows that aren't scaled as in training.")] = True,
    as_json: AsJson = False,
    typical_batch: Annotated[int | None, _plan_option("The batch to tune for; the largest by default.")] = None,
    typical_rows: Annotated[int | None, _plan_option("The template size to tune for; 32 by default.")] = None,
    plugin: Annotated[bool, _plan_option("Embed the Triton-lang statistics kernel.", "--plugin")] = False,
    timing_cache: Annotated[Path | None, _plan_option("A file that makes later builds quicker.")] = None,
    *,
    layout: LayoutOptions,
    faces: FaceModelOptions,
) -> None:
    """Write a model for deployment, and verify what was written."""
    is_plan = "tensorrt" in (kind, backend)
    sizes = {"typical_batch": typical_batch, "typical_rows": typical_rows}
    triton_options = {name: value for name, value in vars(layout).items() if name != "max_batch"}
    limits = {"max_batch": layout.max_batch, "max_rows": max_rows}
    _only_if(kind == "repository", "--format repository", backend=backend, **triton_options, **vars(faces))
    _only_if(is_plan, "a TensorRT plan", **sizes, plugin=plugin or None, timing_cache=timing_cache)
    _only_if(kind != "onnx", "a plan or a repository", **limits)
    suffixes = BACKENDS[kind].suffixes if kind in BACKENDS else ()
    if suffixes and output.suffix.lower() not in suffixes:
        raise InputError(f"{output} must end in {' or '.join(suffixes)}, by which Engine.load knows the format")
    if output.resolve() == model.resolve():
        raise InputError(f"{output} is the checkpoint itself")

    with needs_extra(BACKENDS[kind].extra if kind in BACKENDS else "serve"):
        from conan_engine.checkpoint import Checkpoint
        from conan_export import export_graph
        from conan_export.profile import Profile
        from conan_export.repository import write_repository

    options: dict[str, Any] = {"precision": precision, "check_row_norm": check_row_norm}
    if is_plan:
        given = {name: size for name, size in (sizes | limits).items() if size is not None}
        options |= {"profile": Profile(**given), "plugin": plugin, "timing_cache": timing_cache}
    if kind == "repository":
        options |= {"backend": backend or "auto", "max_rows": max_rows, "layout": layout.layout()}
        result = write_repository(Checkpoint.load(model), output, recogniser=faces.served_recogniser(), **options)
    else:
        result = export_graph(Checkpoint.load(model), output, kind, **options)

    summary = {"path": str(output), "format": kind, "precision": precision, "fingerprint": str(result.fingerprint)}
    if as_json:
        print(json.dumps({**summary, "verified": result.verified, "error": result.error}))
    else:
        verdict = "verified" if result.verified else "UNVERIFIED"
        distance = "" if result.error is None else f", within {result.error:.1e} of the reference"
        print(f"wrote {output} ({precision}, fingerprint {result.fingerprint}): {verdict}{distance}")
    if not result.verified:
        warn("the plan is unverified, as there is no GPU here to run it")


def _only_if(applies: bool, what: str, **options: object) -> None:
    """Refuses options that were given although they don't apply."""
    given = [name for name, value in options.items() if value is not None]
    if given and not applies:
        raise InputError(f"--{given[0].replace('_', '-')} goes only with {what}")
