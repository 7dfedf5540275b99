"""`conan-engine init`."""

from contextlib import suppress
from dataclasses import fields, make_dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.checkpoint import Extractor, Output, print_written
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.training import TrainingOptions
from conan_engine.errors import CheckpointError, InputError, needs_extra
from conan_engine.training.settings import NETWORK_SETTINGS

NetworkOptions = make_dataclass(
    "NetworkOptions",
    [(one.name, one.type, one.default) for one in fields(TrainingOptions) if one.name in NETWORK_SETTINGS],
)
"""The options of `train` that shape the network."""


@with_groups
def init(
    dim: Annotated[int, typer.Option(min=1, metavar="D", help="The dimension of your extractor's embeddings.")],
    output: Output,
    extractor: Extractor = None,
    as_json: AsJson = False,
    *,
    network: NetworkOptions,  # type: ignore[valid-type]
) -> None:
    """Write a checkpoint that computes mean pooling, to export, serve and benchmark before you have data."""
    config = replace(TrainingOptions(**vars(network)).settings(), extractor=extractor).config(dim)
    check_output(output)
    with needs_extra("serve"):
        from conan_engine.untrained import mean_pooling_checkpoint

    if output.is_file() and not _holds_untrained(output):
        raise InputError(f"can't write {output}: it exists and isn't an untrained checkpoint, so choose another name")
    checkpoint = mean_pooling_checkpoint(config)
    checkpoint.save(output)
    print_written(output, checkpoint, as_json, "mean pooling (untrained)")


def _holds_untrained(path: Path) -> bool:
    from conan_engine.checkpoint import Checkpoint
    from conan_engine.untrained import is_untrained

    with suppress(CheckpointError):
        found = Checkpoint.load(path)
        return is_untrained(found.config, found.fingerprint)
    return False
