"""What the two commands that write a checkpoint share."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from conan_engine.backends import EXPORTS
from conan_engine.config import PARTS
from conan_engine.errors import InputError

NETWORK = "Network"
WHOLE_SUMMARY = ",".join(PARTS)

Output = Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The .safetensors file to write.")]
Extractor = Annotated[str | None, typer.Option(help="Which network made the rows: a note kept in the checkpoint.")]
Temperature = Annotated[float, typer.Option(help="Of the softmax that gives the weights.", rich_help_panel=NETWORK)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def split_list(text: str) -> list[str]:
    return text.replace(",", " ").casefold().split()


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
