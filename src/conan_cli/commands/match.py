"""`conan-engine match`: searches a gallery for each probe."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conan_cli.options.data import DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.source import GalleryPooling, Model, Source
from conan_cli.output.matches import by_probe, write_csv, write_json
from conan_engine.errors import InputError, Setting
from conan_engine.files import atomic

if TYPE_CHECKING:
    from conan_engine.data import Dataset


@with_groups
def match(
    probes: Annotated[
        Path, typer.Argument(help="Vectors that `aggregate` wrote, or embeddings, which need --model or --url.")
    ],
    gallery: Annotated[Path | None, typer.Argument(help="The same. Default: the gallery templates in PROBES.")] = None,
    top: Annotated[int, typer.Option("--top", "-k", min=1, help="Matches for each probe.")] = 10,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write. Default: stdout.")] = None,
    as_json: AsJson = False,
    exact_ids: Annotated[
        bool, typer.Option("--exact-ids", help="In CSV, put no apostrophe before ids that look like formulas.")
    ] = False,
    gallery_table: Annotated[Path | None, typer.Option(metavar="FILE", help="As --table, for GALLERY.")] = None,
    gallery_pooling: GalleryPooling = "flat",
    model: Model = None,
    *,
    source: Source,
    reading: DataOptions,
) -> None:
    """List each probe's best gallery templates."""
    has_model, by_media = source.is_given(model), gallery_pooling == "media"
    if gallery_table and not gallery:
        raise InputError("--gallery-table goes with GALLERY")
    sides = {"probe": (probes, reading)}
    sides["gallery"] = (gallery, reading.for_other(gallery_table)) if gallery else sides["probe"]
    if output:
        check_output(output, model, *(file for path, options in sides.values() for file in options.inputs(path)))

    from conan_engine import matching
    from conan_engine.evaluation.vectors import require_vectors

    stored, dataset = [], None
    for role, (path, options) in sides.items():
        if gallery or dataset is None:
            default_role = role if gallery else None
            dataset = options.load(
                path, for_two_files=bool(gallery), need_roles=False, default_role=default_role, media=by_media
            )
        part = dataset.select(dataset.with_role(role))
        if not len(part):
            raise InputError(f"{path}: it has no {role} template")
        if has_model and part.fingerprint is None:
            part = _aggregated(part, source, model, by_media and role == "gallery")
        require_vectors(part, path, Setting("model"), Setting("url"))
        stored.append(part)
    probe_vectors, gallery_vectors = stored
    runs = matching.match(probe_vectors, gallery_vectors, top)
    first = next(runs)  # it reads the whole gallery, so a fault in that comes before any output
    found = by_probe(chain([first], runs), probe_vectors, gallery_vectors)

    with ExitStack() as stack:
        file = sys.stdout
        if output:
            file = stack.enter_context(stack.enter_context(atomic(output)).open("w", encoding="utf-8", newline=""))
        elif isinstance(file, TextIOWrapper):
            file.reconfigure(encoding="utf-8", newline="")  # the same bytes as in a file, whatever the locale
        if as_json or (output and output.suffix.lower() == ".json"):
            write_json(file, found, probe_vectors.fingerprint)
        elif write_csv(file, found, exact_ids):
            advice = "--exact-ids or --json gives them unchanged"
            print(f"note: ids that a spreadsheet would run as formulas got an apostrophe; {advice}", file=sys.stderr)


def _aggregated(dataset: "Dataset", source: Source, model: Path | None, by_media: bool) -> "Dataset":
    """Returns the same templates, each with its vector as its one row."""
    import numpy as np

    from conan_engine.data.scratch import scratch_matrix

    out = scratch_matrix(len(dataset), dataset.dim)
    _, _, fingerprint = source.aggregate(model, dataset, by_media=by_media, keep_misses=True, out=out)
    rows = np.arange(len(dataset))
    return replace(
        dataset, matrix=out, row_indices=rows, lengths=np.ones_like(rows), media=None, fingerprint=fingerprint
    )
