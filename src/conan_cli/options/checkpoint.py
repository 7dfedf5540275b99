"""What the two commands that write a checkpoint share."""

from pathlib import Path
from typing import Annotated

import typer

from conan_engine.config import PARTS

NETWORK = "Network"
WHOLE_SUMMARY = ",".join(PARTS)

Output = Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The .safetensors file to write.")]
Extractor = Annotated[str | None, typer.Option(help="Which network made the rows: a note kept in the checkpoint.")]
Temperature = Annotated[float, typer.Option(help="Of the softmax that gives the weights.", rich_help_panel=NETWORK)]


def split_list(text: str) -> list[str]:
    return text.replace(",", " ").casefold().split()
