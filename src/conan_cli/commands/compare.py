"""`conan-engine compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conan_cli.options.checkpoint import split_list
from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.scoring import Findings, Scoring
from conan_cli.options.training import TrainingOptions, Validation, load_training, training_progress, warn_of_overlap
from conan_engine import baselines
from conan_engine.config import PARTS
from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from conan_engine.evaluation import Estimate

_LEAD_AT = "TAR@1e-2"


@with_groups
def compare(
    data: Annotated[Path, typer.Argument(help=f"The test data. {DATA_HELP}")],
    train: Annotated[Path, typer.Option("--train", metavar="DATA", help="The training data, of other subjects.")],
    train_table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table of --train, if elsewhere.")
    ] = None,
    methods: Annotated[str | None, typer.Option(help=f"Any of {', '.join(baselines.METHODS)}. Default: all.")] = None,
    ablation: Annotated[
        bool, typer.Option("--ablation", help="Add the summary's parts one at a time: the paper's Table 3.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, help="Average over this many seeds, from --seed up.")] = 1,
    *,
    scoring: Scoring,
    validation: Validation,
    options: TrainingOptions,
    reading: DataOptions,
) -> None:
    """Train CoNAN and other methods alike, and score them side by side: the paper's Table 1."""
    settings = options.settings()
    if ablation and (methods is not None or set(settings.summary) != set(PARTS)):
        raise InputError(f"give {'--summary' if methods is None else '--methods'} or --ablation, not both")
    for_training = reading.for_other(train_table)
    scoring.check_report(*reading.inputs(data), *for_training.inputs(train), *validation.inputs(reading))
    with needs_extra("train"):
        from conan_engine.baselines.comparison import run
        from conan_engine.evaluation import Metrics, MixedMetrics

    test, protocol = scoring.load(reading, data, for_model=True, for_two_files=True)
    names = None if methods is None else split_list(methods)
    variants = baselines.ABLATION if ablation else baselines.choose(names, test)
    dataset = load_training(for_training, train, for_two_files=True)
    val = validation.load(reading)
    protocol.notes += [f"{line}." for line in warn_of_overlap({"--train": dataset, "--val": val, "DATA": test})]

    tracks = scoring.mix(test)
    runs: dict[str, list[Metrics]] = {variant.name: [] for variant in variants}
    mixed_runs: dict[str, list[MixedMetrics]] = {}
    with training_progress() as show:
        for variant, aggregate in run(variants, dataset, test, settings, val, seeds, show):
            runs[variant.name].append(protocol.score(aggregate(test), draws=scoring.bootstrap))
            if tracks and tracks.counts:
                mixed_runs.setdefault(variant.name, []).append(tracks.score(aggregate, draws=scoring.bootstrap))
    found = Findings(protocol, tracks, {variant.name: variant.label for variant in variants})
    found.methods = {name: Metrics.mean(each) for name, each in runs.items()}
    found.mixed = {name: MixedMetrics.mean(each) for name, each in mixed_runs.items()}

    if seeds > 1:
        found.notes.append(f"A trained method's figures are the mean of {seeds} seeds, and so have no one threshold.")
    if misses := max(mean.misses for mean in found.methods.values()):
        found.notes.append(f"Templates with no usable face, which count as misses: {misses:,}.")
    results = {
        name: mean.to_json() | {"runs": [one.to_json() for one in runs[name]]} for name, mean in found.methods.items()
    }
    conan = next((variant.name for variant in variants if variant.is_full_conan), None)
    leads = {name: _lead(found, conan, name) for name in runs if conan and name != conan}
    json_fields = {"seeds": seeds, "methods": results, "lead": leads}
    scoring.show(found, json_fields, {"Data": data, "Training data": train}, reference=conan and found.labels[conan])


def _lead(found: Findings, conan: str, other: str) -> dict[str, Any]:
    """Notes CoNAN's paired lead over another method, and returns it for the JSON."""
    lead = found.methods[conan].estimates[_LEAD_AT] - found.methods[other].estimates[_LEAD_AT]
    fields, text = {_LEAD_AT: lead.to_json()}, _points(lead)
    if found.mixed:
        mixed = found.mixed[conan] - found.mixed[other]
        fields["mixed_tracks"] = mixed.to_json()
        if (bystander := mixed.tar.get("bystander")) and bystander.value is not None:
            text += f", and with a bystander {_points(bystander)}"
    if lead.value is not None:
        found.notes.append(f"CoNAN's lead at {_LEAD_AT} over {found.labels[other]}: {text}.")
    return fields


def _points(lead: "Estimate") -> str:
    return f"{100 * (lead.value or 0):+.1f} points {lead.percent_interval(sign='+')}".strip()
