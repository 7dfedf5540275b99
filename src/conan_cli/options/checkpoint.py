"""The options and the output that the commands which write a checkpoint share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conan_cli.options.groups import panel
from conan_engine.config import PARTS

if TYPE_CHECKING:
    from conan_engine.checkpoint import Checkpoint

ALL_PARTS = ", ".join(PARTS)

Output = Annotated[Path, typer.Option("--output", "-o", metavar="MODEL", help="The .safetensors file to write.")]
Extractor = Annotated[str | None, typer.Option(help="A note, kept in the checkpoint, of which network made the rows.")]

network_option = panel("Network")


def split_list(text: str) -> list[str]:
    return text.replace(",", " ").casefold().split()


def print_written(path: Path, checkpoint: "Checkpoint", as_json: bool, remark: str, **fields: Any) -> None:
    """Prints the checkpoint's path and fingerprint, with the `remark`, or as JSON with the `fields` and the config."""
    if as_json:
        config = json.loads(checkpoint.config.to_json())
        print(json.dumps({"path": str(path), "fingerprint": str(checkpoint.fingerprint), **fields, "config": config}))
    else:
        print(f"wrote {path}: fingerprint {checkpoint.fingerprint}, {remark}")
