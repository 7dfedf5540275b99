"""`conan-engine aggregate`: turns a data file into a vectors file."""

import json
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.source import GalleryPooling, Model, Source
from conan_cli.output.notes import note
from conan_engine.errors import InputError, MissingModelError
from conan_engine.files import atomic


@with_groups
def aggregate(
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    model: Model = None,
    gallery_pooling: GalleryPooling = "flat",
    keep_misses: Annotated[
        bool, typer.Option("--keep-misses", help="Give a template with no usable face zeros, instead of stopping.")
    ] = False,
    as_json: AsJson = False,
    *,
    source: Source,
    reading: DataOptions,
) -> None:
    """Write one vector per template of a file, and one weight per row."""
    if not source.is_given(model):
        raise MissingModelError("give either --model or --url")
    check_output(output, model, *reading.inputs(data))

    from conan_engine.data.aggregation import write_vectors
    from conan_engine.data.folders import HDF5_SUFFIXES
    from conan_engine.data.formats import ARRAY_FORMATS, TABLE_FORMATS
    from conan_engine.data.scratch import scratch_matrix

    if output.suffix.lower() in {*ARRAY_FORMATS, *TABLE_FORMATS, *HDF5_SUFFIXES} - {".npz"}:
        raise InputError(f"can't write {output}: vectors are written as a .npz file, so give it that suffix")
    by_media = gallery_pooling == "media"
    dataset = reading.load(data, media=by_media)
    with atomic(output) as draft:
        out = scratch_matrix(len(dataset), dataset.dim, draft.parent)
        result = source.aggregate(model, dataset, by_media=by_media, keep_misses=keep_misses, out=out)
        write_vectors(draft, dataset, *result)
    vectors, weights, fingerprint = result

    # Only a row with the weight 0 can have been skipped, so most files need no second look.
    if not weights.all() and (blank := len(dataset.row_indices) - len(dataset.with_faces().row_indices)):
        note(f"{blank:,} rows are empty, all NaN or all zero, and were skipped")
    facts = {"output": str(output), "templates": len(vectors), "rows": len(weights), "fingerprint": str(fingerprint)}
    line = f"wrote {output}: {len(vectors):,} templates, {len(weights):,} rows, fingerprint {fingerprint}"
    print(json.dumps(facts) if as_json else line)
