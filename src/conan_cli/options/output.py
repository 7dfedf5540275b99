"""The `--json` option, and the check of an output path."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from conan_engine.backends import EXPORTS
from conan_engine.errors import InputError
from conan_engine.files import check_writable

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ExactIds = Annotated[
    bool, typer.Option("--exact-ids", help="In CSV, put no apostrophe before ids that look like formulas.")
]


def check_output(output: Path, *inputs: Path | None) -> None:
    """Fails now, before the work, where saving would fail or destroy an input."""
    if output.is_dir():
        raise InputError(f"can't write {output}: it is a folder")
    if output.exists() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"can't write {output}: it is one of the inputs")
    if output.suffix.lower() in EXPORTS:
        raise InputError(f"can't write {output}: a checkpoint is a .safetensors file, which `export` then converts")
    try:
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        raise InputError(f"can't write {output}: {output.parent}: {error.strerror}") from None
    check_writable(output)
