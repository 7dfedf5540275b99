"""`conan-engine evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.scoring import Scoring
from conan_cli.options.source import GalleryPooling, Source
from conan_engine.backends import EXPORTS
from conan_engine.errors import InputError

if TYPE_CHECKING:
    from conan_engine.data import Dataset

_LABELS = {"conan": "CoNAN", "mean_pooling": "mean pooling", "media_pooling": "IJB media mean"}
_MODEL_SUFFIXES = (".safetensors", *EXPORTS)


@with_groups
def evaluate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="[MODEL] DATA", help=f"A checkpoint, .onnx or .plan file. {DATA_HELP}")
    ],
    vectors: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also score these vectors of DATA's templates. Repeat it.")
    ] = None,
    gallery_pooling: GalleryPooling = "flat",
    seed: Annotated[int, typer.Option(min=0, help="The random seed of the bootstrap.")] = 0,
    image_root: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the table's image paths start. Default: beside it.")
    ] = None,
    *,
    scoring: Scoring,
    source: Source,
    reading: DataOptions,
) -> None:
    """Measure TAR@FAR, rank-k and FNIR@FPIR, with intervals, beside mean pooling."""
    if len(paths) > 2:
        raise InputError("give MODEL and DATA, or DATA alone")
    model = paths[0] if len(paths) == 2 else None
    data = paths[-1]
    has_model = source.is_given(model)
    if gallery_pooling == "media" and not has_model:
        raise InputError("--gallery-pooling needs a model: give MODEL or --url")
    vector_files = [file for path in vectors or [] for file in DataOptions().inputs(path)]
    scoring.check_report(model, *vector_files, *reading.inputs(data))
    try:
        dataset, protocol = scoring.load(reading, data, for_model=has_model, images=bool(scoring.report))
    except InputError as error:
        if not has_model and data.suffix.lower() in _MODEL_SUFFIXES:
            raise InputError(f"{error.message}; to score a model, give MODEL and DATA", *error.settings) from None
        raise

    methods = _other_methods(dataset, None if has_model else data, vectors or [])
    fingerprint, examples = dataset.fingerprint, []
    if has_model:
        by_media = gallery_pooling == "media"
        conan, weights, fingerprint = source.aggregate(model, dataset, by_media=by_media, keep_misses=True)
        methods = {"conan": conan, **methods}
        if scoring.report:
            from conan_engine.report import choose_examples

            examples = choose_examples(dataset, weights, image_root or (reading.table or data).parent)
    results = {name: protocol.score(one, draws=scoring.bootstrap, seed=seed) for name, one in methods.items()}

    labelled = {_LABELS.get(name, name): metrics for name, metrics in results.items()}
    notes = [] if fingerprint is None else [f"The model's fingerprint is {fingerprint}."]
    for label, metrics in labelled.items():
        if metrics.misses:
            notes.append(f"{label}: templates with no usable face, which count as misses: {metrics.misses:,}.")
    json_fields = {
        "fingerprint": None if fingerprint is None else str(fingerprint),
        "methods": {name: metrics.to_json() for name, metrics in results.items()},
    }
    facts = {"Data": data, "Model": model, "Gallery pooling": has_model and gallery_pooling}
    scoring.show(protocol, labelled, notes, json_fields, facts, examples)


def _other_methods(dataset: "Dataset", own_name: Path | None, files: list[Path]) -> dict[str, Any]:
    """Returns the vectors of the pooling baselines and of `files`, by method.

    With `own_name`, data that has one row per template is itself scored, under that name, in place of the baselines.
    """
    from conan_engine.data import load_dataset
    from conan_engine.evaluation.vectors import mean_pooling, media_pooling, vectors_for, vectors_of

    if own_name and dataset.lengths.max() <= 1:
        methods = {str(own_name): vectors_of(dataset)}
    else:
        methods = {"mean_pooling": mean_pooling(dataset)}
        if dataset.media is not None or dataset.scores is not None:
            methods["media_pooling"] = media_pooling(dataset)
    for path in files:
        methods[str(path)] = vectors_for(dataset, load_dataset(path, need_roles=False, media=False), path)
    return methods
