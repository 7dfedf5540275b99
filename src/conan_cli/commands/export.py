"""`conan-engine export`."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from conan_cli.options.groups import with_groups
from conan_cli.options.layout import LayoutOptions
from conan_cli.options.output import AsJson
from conan_engine.backends import EXPORTS
from conan_engine.errors import InputError, needs_extra


class Format(StrEnum):
    ONNX = "onnx"
    TENSORRT = "tensorrt"
    REPOSITORY = "repository"


_SUFFIXES = {Format(kind): tuple(suffix for suffix in EXPORTS if EXPORTS[suffix] == kind) for kind in EXPORTS.values()}


def _plan_option(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="TensorRT")


@with_groups
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A checkpoint.")],
    kind: Annotated[Format, typer.Option("--format", help="An ONNX file, a TensorRT plan or a Triton repository.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="X.onnx, X.plan, or a folder.")],
    backend: Annotated[
        str | None, typer.Option(help="For a repository: auto (the default), cpu, cuda, onnx or tensorrt.")
    ] = None,
    precision: Annotated[str, typer.Option(help="Of the MLP: fp32 or fp16; a cpu repository has int8.")] = "fp32",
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
) -> None:
    """Write a model for deployment, and verify what was written."""
    is_plan = "tensorrt" in (kind, backend)
    sizes = {"typical_batch": typical_batch, "typical_rows": typical_rows}
    placing = {name: value for name, value in vars(layout).items() if name != "max_batch"}
    limits = {"max_batch": layout.max_batch, "max_rows": max_rows}
    _only_if(kind is Format.REPOSITORY, "--format repository", backend=backend, **placing)
    _only_if(is_plan, "a TensorRT plan", **sizes, plugin=plugin or None, timing_cache=timing_cache)
    _only_if(kind is not Format.ONNX, "a plan or a repository", **limits)
    if kind in _SUFFIXES and output.suffix.lower() not in _SUFFIXES[kind]:
        raise InputError(f"{output} must end in {' or '.join(_SUFFIXES[kind])}, by which Engine.load knows the format")
    if output.resolve() == model.resolve():
        raise InputError(f"{output} is the checkpoint itself")

    options: dict[str, Any] = {"precision": precision, "check_row_norm": check_row_norm}
    if is_plan:
        from conan_export.profile import Profile

        given = {name: size for name, size in (sizes | limits).items() if size is not None}
        options |= {"profile": Profile(**given), "plugin": plugin, "timing_cache": timing_cache}
    if kind is Format.REPOSITORY:
        options |= {"backend": backend or "auto", "max_rows": max_rows, "layout": layout.layout()}
    report = _write(kind, model, output, options)

    facts = {"path": str(output), "format": kind, "precision": precision, "fingerprint": str(report.fingerprint)}
    if as_json:
        print(json.dumps({**facts, "verified": report.verified, "error": report.error}))
    else:
        verdict = "verified" if report.verified else "UNVERIFIED"
        distance = "" if report.error is None else f", within {report.error:.1e} of the reference"
        print(f"wrote {output} ({precision}, fingerprint {report.fingerprint}): {verdict}{distance}")
    if not report.verified:
        print("warning: the plan is unverified, as there is no GPU here to run it", file=sys.stderr)


def _only_if(applies: bool, what: str, **options: object) -> None:
    given = [name for name, value in options.items() if value is not None]
    if given and not applies:
        raise InputError(f"--{given[0].replace('_', '-')} goes only with {what}")


def _write(kind: Format, model: Path, output: Path, options: dict[str, Any]) -> Any:
    with needs_extra({Format.ONNX: "export", Format.TENSORRT: "tensorrt", Format.REPOSITORY: "serve"}[kind]):
        from conan_engine.checkpoint import Checkpoint

        checkpoint = Checkpoint.load(model)
        if kind is Format.ONNX:
            from conan_export.onnx import export_onnx

            return export_onnx(checkpoint, output, **options)
        if kind is Format.TENSORRT:
            from conan_export.tensorrt import export_plan

            return export_plan(checkpoint, output, **options)
        from conan_export.repository import write_repository

        return write_repository(checkpoint, output, **options)
