"""`conan-engine import`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.checkpoint import NETWORK, WHOLE_SUMMARY, Extractor, Output, Temperature, split_list
from conan_cli.options.output import AsJson, check_output
from conan_engine.config import Config
from conan_engine.errors import InputError, needs_extra


def import_weights(
    weights: Annotated[Path, typer.Argument(help="A torch state dict, nested or not, or a safetensors file.")],
    output: Output,
    reference: Annotated[
        Path | None,
        typer.Option(help="An .npz saved from your model: rows, lengths, role, vectors, and optionally weights."),
    ] = None,
    no_check: Annotated[bool, typer.Option("--no-check", help="Import with no reference, so unverified.")] = False,
    tolerance: Annotated[float, typer.Option(help="The largest difference from the reference.")] = 1e-4,
    key_map: Annotated[
        Path | None, typer.Option(help='A JSON file from your names to ours, as in {"fc": "mlp", "head": null}.')
    ] = None,
    under: Annotated[str | None, typer.Option(metavar="KEY", help="Which model to take, if there are several.")] = None,
    extractor: Extractor = None,
    as_json: AsJson = False,
    summary: Annotated[
        str,
        typer.Option(
            help=f"The parts in your order. Default: {WHOLE_SUMMARY.replace(',', ', ')}.",
            show_default=False,
            rich_help_panel=NETWORK,
        ),
    ] = WHOLE_SUMMARY,
    heads: Annotated[int, typer.Option(help="Attention heads.", rich_help_panel=NETWORK)] = Config.heads,
    temperature: Temperature = Config.temperature,
    negative_slope: Annotated[
        float, typer.Option(help="Of the MLP's LeakyReLU; 0 is ReLU.", rich_help_panel=NETWORK)
    ] = Config.negative_slope,
    pool_unit_rows: Annotated[
        bool, typer.Option(help="Whether the weighted sum is of L2-normalised rows.", rich_help_panel=NETWORK)
    ] = Config.pool_unit_rows,
    row_norm: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Refuse templates of another mean row norm.", rich_help_panel=NETWORK),
    ] = None,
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
    conversion = importing.convert(
        importing.read_state(weights),
        importing.read_key_map(key_map) if key_map else None,
        under=under,
        summary=split_list(summary),
        heads=heads,
        temperature=temperature,
        negative_slope=negative_slope,
        pool_unit_rows=pool_unit_rows,
        extractor=extractor,
        row_norm=row_norm,
    )
    checkpoint, unmatched, filled = conversion.checkpoint, conversion.unmatched, conversion.filled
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
    if as_json:
        report = {"difference": difference, "unmatched": unmatched, "filled": filled}
        config = json.loads(checkpoint.config.to_json())
        print(json.dumps({"path": str(output), "fingerprint": str(checkpoint.fingerprint), **report, "config": config}))
    else:
        verdict = "NOT verified" if difference is None else f"within {difference:.1e} of the reference"
        print(f"wrote {output}: fingerprint {checkpoint.fingerprint}, {verdict}")
