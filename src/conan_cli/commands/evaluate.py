"""`conan-engine evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conan_cli.options.aggregator import AggregatorOptions
from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.scoring import Findings, Scoring
from conan_engine.backends import EXPORTS
from conan_engine.errors import InputError, TemplateError

if TYPE_CHECKING:
    from conan_engine.evaluation import MixedMetrics
    from conan_engine.evaluation.vectors import Aggregate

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
    seed: Annotated[int, typer.Option(min=0, help="The random seed of the bootstrap and the mixed tracks.")] = 0,
    image_root: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Where the table's image paths start. Default: beside it.")
    ] = None,
    *,
    scoring: Scoring,
    aggregator: AggregatorOptions,
    reading: DataOptions,
) -> None:
    """Measure TAR@FAR, rank-k and FNIR@FPIR, with thresholds and on mixed tracks too, beside mean pooling."""
    if len(paths) > 2:
        raise InputError("give MODEL and DATA, or DATA alone")
    model = paths[0] if len(paths) == 2 else None
    data = paths[-1]
    aggregator = aggregator.with_model(model)
    has_model = aggregator.is_given()
    if aggregator.by_media and not has_model:
        raise InputError("--gallery-pooling needs a model: give MODEL or --url")
    vector_files = [file for path in vectors or [] for file in DataOptions().inputs(path)]
    scoring.check_report(model, *vector_files, *reading.inputs(data))
    try:
        dataset, protocol = scoring.load(reading, data, for_model=has_model, images=bool(scoring.report))
    except InputError as error:
        if not has_model and data.suffix.lower() in _MODEL_SUFFIXES:
            raise InputError(f"{error.message}; to score a model, give MODEL and DATA", *error.settings) from None
        raise

    from conan_engine.evaluation.vectors import mean_pooling, media_pooling, vectors_for, vectors_of

    poolings: dict[str, Aggregate] = {}
    is_finished = not has_model and dataset.lengths.max() <= 1  # the data has vectors, which are scored as they are
    if not is_finished:
        poolings["mean_pooling"] = mean_pooling
        if dataset.media is not None or dataset.scores is not None:
            poolings["media_pooling"] = media_pooling
    methods = {str(data): vectors_of(dataset)} if is_finished else {name: f(dataset) for name, f in poolings.items()}
    for path in vectors or []:
        methods[str(path)] = vectors_for(dataset, DataOptions().load(path, need_roles=False, media=False), path)
    fingerprint, weights = dataset.fingerprint, None
    if has_model:
        conan, weights, fingerprint = aggregator.aggregate(dataset, keep_misses=True)
        methods = {"conan": conan, **methods}
        # Mixed tracks are made of the same rows, which have now passed their checks.
        unchecked = replace(aggregator, check_extractor=False, check_row_norm=False, fingerprint=str(fingerprint))
        poolings = {"conan": lambda tracks: unchecked.aggregate(tracks, keep_misses=True)[0], **poolings}

    found = Findings(protocol, scoring.mix(dataset, seed), _LABELS)
    found.methods = {name: protocol.score(one, draws=scoring.bootstrap, seed=seed) for name, one in methods.items()}
    _score_mixed_tracks(found, poolings, scoring.bootstrap, seed)
    if fingerprint is not None:
        found.notes.append(f"The model's fingerprint is {fingerprint}.")
    if aggregator.is_untrained():
        found.notes.append("The model is untrained, so CoNAN's figures are those of mean pooling.")
    for name, metrics in found.methods.items():
        if metrics.misses:
            label = _LABELS.get(name, name)
            found.notes.append(f"{label}: templates with no usable face, which count as misses: {metrics.misses:,}.")
    json_fields = {
        "fingerprint": None if fingerprint is None else str(fingerprint),
        "methods": {name: metrics.to_json() for name, metrics in found.methods.items()},
    }
    sections: dict[str, Any] = {}
    if scoring.report:
        from conan_engine.report import choose_examples, illustrate

        images, first = image_root or (reading.table or data).parent, next(iter(found.methods.values()))
        sections["false_accepts"] = illustrate(dataset, first.false_accepts, weights, images)
        sections["examples"] = [] if weights is None else choose_examples(dataset, weights, images)
    facts = {"Data": data, "Model": model, "Gallery pooling": has_model and aggregator.gallery_pooling}
    scoring.show(found, json_fields, facts, **sections)


def _score_mixed_tracks(found: Findings, poolings: "dict[str, Aggregate]", draws: int, seed: int) -> None:
    """Adds the figures on mixed tracks to `found`, with a warning if the model lets bystanders in."""
    if not (tracks := found.tracks) or not tracks.counts:
        return
    if len(poolings) < len(found.methods):
        tracks.notes.append("Finished vectors can't be mixed, so they have no figures on mixed tracks.")
    for name, pooling in poolings.items():
        try:
            found.mixed[name] = tracks.score(pooling, draws=draws, seed=seed)
        except TemplateError as error:  # the added rows may take a template past a server's limits
            tracks.notes.append(f"{_LABELS[name]} has no figures on mixed tracks: {error.message}.")
    if "conan" in found.mixed and found.mixed["conan"].lets_bystanders_in:
        found.warning = _warning(found.mixed["conan"])


def _warning(conan: "MixedMetrics") -> str:
    harm = f"A bystander takes over {conan.taken['bystander'].percent()} % of tracks"
    if (admitted := conan.open_set["admitted"].value) is not None:
        harm += f", and a single frame gets {100 * admitted:.1f} % of strangers admitted at a threshold set for 1 %"
    return (
        f"This model lets bystanders in. {harm}. Don't use it on tracks that may hold a second person. "
        "Earlier versions trained without mixed tracks, so if one of those made it, train it again."
    )
