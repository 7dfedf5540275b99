"""`conan-engine aggregate`: turns a data file into a vectors file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.aggregator import AggregatorOptions, Model
from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.default_threshold import suited_to_gallery
from conan_cli.options.groups import with_groups
from conan_cli.options.media import is_from_embed, origins_of
from conan_cli.options.output import AsJson, check_output
from conan_cli.output.stderr import note
from conan_engine.errors import InputError, MissingModelError
from conan_engine.files import atomic


@with_groups
def aggregate(
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    model: Model = None,
    keep_misses: Annotated[
        bool, typer.Option("--keep-misses", help="Give a template with no usable face zeros, instead of stopping.")
    ] = False,
    as_json: AsJson = False,
    *,
    aggregator: AggregatorOptions,
    reading: DataOptions,
) -> None:
    """Write one vector per template of a file, and one weight per row."""
    aggregator = aggregator.with_model(model)
    if not aggregator.is_given():
        raise MissingModelError("give either --model or --url")
    check_output(output, model, *reading.inputs(data))

    from conan_engine.data.aggregation import write_vectors
    from conan_engine.data.folders import HDF5_SUFFIXES
    from conan_engine.data.formats import ARRAY_FORMATS, TABLE_FORMATS
    from conan_engine.data.scratch import scratch_matrix

    if output.suffix.lower() in {*ARRAY_FORMATS, *TABLE_FORMATS, *HDF5_SUFFIXES} - {".npz"}:
        raise InputError(f"can't write {output}: vectors are written as a .npz file, so give it that suffix")
    dataset = reading.load(data, media=aggregator.by_media)
    tails = aggregator.non_mated_tails() if is_from_embed(dataset) else {}  # only such probes get a default threshold
    origins = origins_of(data, reading) if tails and len(dataset.with_role("gallery")) else None
    with atomic(output) as draft:
        out = scratch_matrix(len(dataset), dataset.dim, draft.parent)
        vectors, weights, fingerprint = aggregator.aggregate(dataset, keep_misses=keep_misses, out=out)
        if fingerprint in tails:
            dataset = replace(dataset, non_mated_tails=suited_to_gallery(tails[fingerprint], dataset, origins))
        write_vectors(draft, dataset, vectors, weights, fingerprint)

    # Only a row with the weight 0 can have been skipped, so most files need no second look.
    if not weights.all() and (blank := len(dataset.row_indices) - len(dataset.with_faces().row_indices)):
        note(f"{blank:,} rows are empty, all NaN or all zero, and were skipped")
    facts = {"output": str(output), "templates": len(vectors), "rows": len(weights), "fingerprint": str(fingerprint)}
    line = f"wrote {output}: {len(vectors):,} templates, {len(weights):,} rows, fingerprint {fingerprint}"
    print(json.dumps(facts) if as_json else line)
