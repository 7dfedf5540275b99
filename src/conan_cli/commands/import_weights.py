"""`conan-engine import`."""

import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.checkpoint import ALL_PARTS, Extractor, Output, network_option, print_written, split_list
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson, check_output
from conan_engine.config import Config
from conan_engine.errors import InputError, needs_extra


@dataclass(frozen=True)
class NetworkOptions:
    """The fields of `Config` that can't be read from the weights."""

    heads: Annotated[int, network_option("The number of attention heads.")] = Config.heads
    temperature: Annotated[float, network_option("The temperature of the weights' softmax.")] = Config.temperature
    negative_slope: Annotated[float, network_option("The LeakyReLU's slope; 0 is ReLU.")] = Config.negative_slope
    pool_unit_rows: Annotated[bool, network_option("Sum L2-normalised rows.")] = Config.pool_unit_rows
    row_norm: Annotated[
        tuple[float, float] | None, network_option("Refuse templates of another mean row norm.", metavar="LOW HIGH")
    ] = None


@with_groups
def import_weights(
    weights: Annotated[Path, typer.Argument(help="A torch state dict, nested or not, or a safetensors file.")],
    output: Output,
    reference: Annotated[
        Path | None,
        typer.Option(help="An .npz saved from your model: rows, lengths, role, vectors, and optionally weights."),
    ] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Import without verifying the result.")] = False,
    tolerance: Annotated[float, typer.Option(help="The largest difference allowed from the reference.")] = 1e-4,
    key_map: Annotated[
        Path | None, typer.Option(help='A JSON file from your names to ours, as in {"fc": "mlp", "head": null}.')
    ] = None,
    under: Annotated[str | None, typer.Option(metavar="KEY", help="Which model to take, if there are several.")] = None,
    extractor: Extractor = None,
    as_json: AsJson = False,
    summary: Annotated[str, network_option("The parts of the summary, in your model's order.")] = ALL_PARTS,
    *,
    network: NetworkOptions,
) -> None:
    """Convert a CoNAN trained elsewhere, and check it against outputs saved from it."""
    if reference is None and not no_check:
        raise InputError("give --reference with outputs saved from your model, or --no-check to import it unverified")
    if reference is not None and no_check:
        raise InputError("give --reference or --no-check, not both")
    check_output(output, weights, reference, key_map)
    with needs_extra("train"):
        from conan_engine import importing

    expected = importing.Reference.load(reference) if reference else None
    state = importing.read_state(weights)
    mapping = importing.read_key_map(key_map) if key_map else None
    checkpoint, unmatched, filled = importing.convert(
        state, mapping, under=under, summary=split_list(summary), extractor=extractor, **asdict(network)
    )
    for key in unmatched:
        print(f"unmatched, left out: {key!r}", file=sys.stderr)
    for name in filled:
        print(f"absent, set to change nothing: {name}", file=sys.stderr)
    if expected is None and unmatched and filled:
        raise InputError(
            "an unmatched key may be an absent tensor: map each to its name or to null, or give --reference"
        )
    difference = expected.check(checkpoint, tolerance) if expected else None
    checkpoint.save(output)
    remark = "NOT verified" if difference is None else f"within {difference:.1e} of the reference"
    print_written(output, checkpoint, as_json, remark, difference=difference, unmatched=unmatched, filled=filled)
