"""`conan-engine compare`."""

from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.checkpoint import split_list
from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.scoring import Scoring
from conan_cli.options.training import TrainingOptions, Validation, load_labelled, progress_bar, warn_of_overlap
from conan_engine import baselines
from conan_engine.config import PARTS
from conan_engine.errors import InputError, needs_extra

_LEAD_AT = "TAR@1e-2"


@with_groups
def compare(
    data: Annotated[Path, typer.Argument(help=f"The test data. {DATA_HELP}")],
    train: Annotated[Path, typer.Option("--train", metavar="DATA", help="The training data, of other subjects.")],
    train_table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table of --train, if elsewhere.")
    ] = None,
    methods: Annotated[
        str | None, typer.Option(help=f"Any of {', '.join(baselines.METHODS)}. Default: all.", show_default=False)
    ] = None,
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
        from conan_engine.evaluation import Metrics

    test, protocol = scoring.load(reading, data, for_model=True, for_two_files=True)
    names = None if methods is None else split_list(methods)
    variants = baselines.ABLATION if ablation else baselines.choose(names, test)
    dataset = load_labelled(for_training, train, for_two_files=True)
    val = validation.load(reading)
    protocol.notes += [f"{line}." for line in warn_of_overlap({"--train": dataset, "--val": val, "DATA": test})]

    runs: dict[baselines.Variant, list[Metrics]] = {variant: [] for variant in variants}
    with progress_bar(settings.epochs) as show:
        for variant, vectors in run(variants, dataset, test, settings, val, seeds, show):
            runs[variant].append(protocol.score(vectors, draws=scoring.bootstrap))
    means = {variant: Metrics.mean(each) for variant, each in runs.items()}

    notes = [f"A trained method's figures are the mean of {seeds} seeds."] if seeds > 1 else []
    if misses := max(mean.misses for mean in means.values()):
        notes.append(f"Templates with no usable face, which count as misses: {misses:,}.")
    conan = next((mean for variant, mean in means.items() if variant.is_full_conan), None)
    results, leads = {}, {}
    for variant, mean in means.items():
        results[variant.name] = mean.to_json() | {"runs": [one.to_json() for one in runs[variant]]}
        if conan and conan is not mean:
            lead = conan.estimates[_LEAD_AT] - mean.estimates[_LEAD_AT]
            leads[variant.name] = {_LEAD_AT: {"value": lead.value, "interval": lead.interval}}
            if lead.value is not None:
                points = f"{100 * lead.value:+.1f} points {lead.percent_interval(sign='+')}".strip()
                notes.append(f"CoNAN's lead at {_LEAD_AT} over {variant.label}: {points}.")
    labelled = {variant.label: mean for variant, mean in means.items()}
    json_fields = {"seeds": seeds, "methods": results, "lead": leads}
    scoring.show(protocol, labelled, notes, json_fields, {"Data": data, "Training data": train})
