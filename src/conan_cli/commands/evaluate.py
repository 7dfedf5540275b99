"""`conan-engine evaluate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.source import GalleryPooling, Source
from conan_cli.output.figures import Draws, Pairs, ReportPath, print_figures
from conan_engine.backends import EXPORTS
from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from conan_engine.data import Dataset

_LABELS = {"conan": "CoNAN", "mean_pooling": "mean pooling", "media_pooling": "IJB media mean"}
_MODEL_SUFFIXES = (".safetensors", *EXPORTS)


@with_groups
def evaluate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="[MODEL] DATA", help=f"A checkpoint, .onnx or .plan file. {DATA_HELP}")
    ],
    pairs: Pairs = None,
    vectors: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also score these vectors of DATA's templates. Repeat it.")
    ] = None,
    gallery_pooling: GalleryPooling = "flat",
    bootstrap: Draws = 1000,
    seed: Annotated[int, typer.Option(min=0, help="For the draws.")] = 0,
    report: ReportPath = None,
    image_root: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the table's image paths start. Default: beside it.")
    ] = None,
    as_json: AsJson = False,
    *,
    source: Source,
    reading: DataOptions,
) -> None:
    """Measure TAR@FAR, rank-k and FNIR@FPIR, with intervals, beside mean pooling."""
    if len(paths) > 2:
        raise InputError("give MODEL and DATA, or DATA alone")
    model, data = paths[0] if len(paths) == 2 else None, paths[-1]
    has_model = source.is_given(model)
    if gallery_pooling == "media" and not has_model:
        raise InputError("--gallery-pooling needs a model: give MODEL or --url")
    if report:
        others = [file for path in vectors or [] for file in DataOptions().inputs(path)]
        check_output(report, model, pairs, *others, *reading.inputs(data))
        with needs_extra("report"):
            from conan_engine.report import Report, Weighted

    from conan_engine.evaluation import AllPairs, PairList

    try:
        dataset = reading.load(data, need_subjects=not pairs, need_roles=False, images=bool(report))
    except InputError as error:
        if len(paths) == 1 and not has_model and data.suffix.lower() in _MODEL_SUFFIXES:
            raise InputError(f"{error}; to score a model, give MODEL and DATA") from None
        raise
    dataset = dataset.with_faces()
    protocol = PairList.read(pairs, dataset, reading.settings().columns) if pairs else AllPairs(dataset)
    if has_model and isinstance(protocol, PairList) and not dataset.has_roles:  # only a model asks for roles
        dataset = protocol.with_roles(dataset)
    methods, fingerprint, weights = (
        _other_methods(dataset, None if has_model else data, vectors or []),
        dataset.fingerprint,
        None,
    )
    if has_model:
        made, weights, fingerprint = source.aggregate(
            model, dataset, by_media=gallery_pooling == "media", keep_misses=True
        )
        methods = {"conan": made, **methods}
    results = {name: protocol.score(made, draws=bootstrap, seed=seed) for name, made in methods.items()}

    labelled = {_LABELS.get(name, name): metrics for name, metrics in results.items()}
    cautions = [*protocol.notes, *dataset.subject_doubts()]
    counts = f"{protocol.mated_pairs:,} mated and {protocol.non_mated_pairs:,} non-mated pairs"
    notes = [counts + ("." if fingerprint is None else f"; fingerprint {fingerprint}."), *cautions]
    notes += [
        f"{label}: templates with no usable face, which count as misses: {metrics.misses:,}."
        for label, metrics in labelled.items()
        if metrics.misses
    ]
    if report:
        root = image_root or (reading.table or data).parent
        weighted = None if weights is None else Weighted(dataset, weights, root)
        inputs = {"Data": data, "Model": model, "Pairs": pairs or "every probe against every gallery template"}
        facts = {name: str(value) for name, value in inputs.items() if value}
        Report(labelled, facts | ({"Gallery pooling": gallery_pooling} if has_model else {}), notes, weighted).write(
            report
        )
    if as_json:
        figures = {name: metrics.to_json() for name, metrics in results.items()}
        made_by = None if fingerprint is None else str(fingerprint)
        print(json.dumps({"fingerprint": made_by, **protocol.counts, "notes": cautions, "methods": figures}))
    else:
        print_figures(labelled)
        print(*notes, sep="\n")


def _other_methods(dataset: "Dataset", own_name: Path | None, files: list[Path]) -> dict[str, Any]:
    """Vectors by method: the baselines, and those in `files`. With `own_name`, single rows are vectors themselves."""
    from conan_engine.data import load_dataset
    from conan_engine.evaluation import mean_pooling, media_pooling
    from conan_engine.evaluation.vectors import vectors_for, vectors_of

    if own_name and dataset.lengths.max() <= 1:
        methods = {str(own_name): vectors_of(dataset)}
    else:
        methods = {"mean_pooling": mean_pooling(dataset)}
        if dataset.media is not None or dataset.scores is not None:
            methods["media_pooling"] = media_pooling(dataset)
    for path in files:
        methods[str(path)] = vectors_for(dataset, load_dataset(path, need_roles=False, media=False), path)
    return methods
