"""`conan-engine compare`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conan_cli.options.checkpoint import WHOLE_SUMMARY, split_list
from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.training import TrainingOptions, Validation, load_labelled, progress_bar, warn_of_shared_people
from conan_cli.output.figures import Draws, Pairs, ReportPath, print_figures
from conan_engine import baselines
from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from conan_engine.evaluation import Figure

_LEAD_AT = "TAR@1e-2"


@with_groups
def compare(
    data: Annotated[Path, typer.Argument(help=f"What is scored. {DATA_HELP}")],
    train: Annotated[Path, typer.Option("--train", metavar="DATA", help="Other people, whom the methods learn from.")],
    train_table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The table of --train, if elsewhere.")
    ] = None,
    methods: Annotated[
        str | None, typer.Option(help=f"Any of {', '.join(baselines.METHODS)}. Default: all.", show_default=False)
    ] = None,
    ablation: Annotated[
        bool, typer.Option("--ablation", help="Compare CoNANs with ever more of the summary: the paper's Table 3.")
    ] = False,
    seeds: Annotated[int, typer.Option(min=1, help="Train each so many times, from --seed up, and average.")] = 1,
    pairs: Pairs = None,
    bootstrap: Draws = 1000,
    report: ReportPath = None,
    as_json: AsJson = False,
    *,
    validation: Validation,
    options: TrainingOptions,
    reading: DataOptions,
) -> None:
    """Train CoNAN and other methods alike, and score them side by side: the paper's Table 1."""
    if ablation and (methods is not None or options.summary != WHOLE_SUMMARY):
        raise InputError(f"give {'--summary' if methods is None else '--methods'} or --ablation, not both")
    settings, for_training = options.keywords(), reading.for_other(train_table)
    if report:
        check_output(report, pairs, *reading.inputs(data), *for_training.inputs(train), *validation.inputs(reading))
        with needs_extra("report"):
            from conan_engine.report import Report

    from conan_engine.evaluation import AllPairs, Metrics, PairList

    test = reading.load(data, for_two_files=True, need_subjects=not pairs, need_roles=False).with_faces()
    protocol = PairList.read(pairs, test, reading.settings().columns) if pairs else AllPairs(test)
    if isinstance(protocol, PairList) and not test.has_roles:
        test = protocol.with_roles(test)
    entries = (
        baselines.ablation() if ablation else baselines.choose(None if methods is None else split_list(methods), test)
    )
    dataset, val = load_labelled(for_training, train, for_two_files=True), validation.load(reading)
    shared = warn_of_shared_people({"--train": dataset, "--val": val, "DATA": test})

    runs: dict[str, list[Metrics]] = {entry.name: [] for entry in entries}
    with progress_bar(options.epochs) as show:
        for entry, vectors in baselines.run(entries, dataset, test, val, seeds=seeds, progress=show, **settings):
            runs[entry.name].append(protocol.score(vectors, draws=bootstrap))
    means = {name: Metrics.mean(each) for name, each in runs.items()}
    conan = next((entry.name for entry in entries if entry.is_whole_conan), None)
    leads = {
        name: means[conan].figures[_LEAD_AT] - mean.figures[_LEAD_AT]
        for name, mean in means.items()
        if conan and conan != name
    }

    labels = {entry.name: entry.label for entry in entries}
    labelled = {labels[name]: mean for name, mean in means.items()}
    cautions = [*protocol.notes, *test.subject_doubts(), *(f"{line}." for line in shared)]
    notes = [f"{protocol.mated_pairs:,} mated and {protocol.non_mated_pairs:,} non-mated pairs.", *cautions]
    notes += [f"A trained method's figures are the mean of {seeds} seeds."] * (seeds > 1)
    if misses := max(mean.misses for mean in means.values()):
        notes.append(f"Templates with no usable face, which count as misses: {misses:,}.")
    notes += [_lead(labels[name], lead) for name, lead in leads.items() if lead.value is not None]
    if report:
        facts = {"Data": data, "Training data": train, "Pairs": pairs or "every probe against every gallery template"}
        Report(labelled, {name: str(value) for name, value in facts.items()}, notes, None).write(report)
    if as_json:
        figures = {
            name: mean.to_json() | {"runs": [run.to_json() for run in runs[name]]} for name, mean in means.items()
        }
        ahead = {name: {_LEAD_AT: {"value": lead.value, "interval": lead.interval}} for name, lead in leads.items()}
        print(json.dumps({**protocol.counts, "seeds": seeds, "notes": cautions, "methods": figures, "lead": ahead}))
    else:
        print_figures(labelled)
        print(*notes, sep="\n")


def _lead(label: str, lead: "Figure") -> str:
    assert lead.value is not None
    span = f" ({100 * lead.interval[0]:+.1f} to {100 * lead.interval[1]:+.1f})" if lead.interval else ""
    return f"CoNAN's lead at {_LEAD_AT} over {label}: {100 * lead.value:+.1f} points{span}."
