"""`conan-engine train`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.checkpoint import Extractor, Output, print_written
from conan_cli.options.data import DATA_HELP, DataOptions
from conan_cli.options.default_threshold import TRAINING_NEEDS
from conan_cli.options.groups import with_groups
from conan_cli.options.media import is_from_embed
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.training import TrainingOptions, Validation, load_training, training_progress, warn_of_overlap
from conan_cli.output.stderr import note, warn
from conan_engine import training
from conan_engine.errors import InputError, needs_extra
from conan_engine.training.settings import SAVE_SECONDS, Progress


@with_groups
def train(
    data: Annotated[Path, typer.Argument(help=DATA_HELP)],
    output: Output,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this checkpoint, keeping its network.")
    ] = None,
    unlabelled: Annotated[
        bool, typer.Option("--unlabelled", help="Learn from tracks alone, without subject ids or a gallery.")
    ] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run, if there is one.")] = False,
    save_every: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="The minimum time between two saves for --resume.")
    ] = SAVE_SECONDS,
    extractor: Extractor = None,
    as_json: AsJson = False,
    *,
    validation: Validation,
    options: TrainingOptions,
    reading: DataOptions,
) -> None:
    """Train CoNAN on your extractor's embeddings, and write a checkpoint."""
    with needs_extra("train"):
        from conan_engine.checkpoint import Checkpoint
        from conan_engine.training.mixing import mixing_warnings
        from conan_engine.training.unlabelled import describe_tracks

    settings = replace(options.settings(), extractor=extractor)
    check_output(output, start, *reading.inputs(data), *validation.inputs(reading))
    state = output.with_name(f"{output.name}.resume")
    if state.exists() and not resume:
        raise InputError(f"{state} holds an interrupted run: give --resume to continue it, or delete it")
    if resume and not state.exists():
        print(f"there is no {state}, so training starts afresh", file=sys.stderr)
    elif resume:
        print(f"resuming from {state}" + ("" if start else "; any teacher is trained again first"), file=sys.stderr)
    pretrained = Checkpoint.load(start) if start else None
    with training.suggesting_unlabelled(pretrained):
        dataset = load_training(reading, data, for_two_files=bool(validation.val), unlabelled=unlabelled)
        val = validation.load(reading, unlabelled)
    if unlabelled:
        notes, warnings = describe_tracks(dataset)
        for path, texts in ((data, notes), (validation.val, describe_tracks(val)[0] if val else [])):
            for text in texts:
                note(f"{path}: {text}")
    else:
        warn_of_overlap({"DATA": dataset, "--val": val})
        warnings = dataset.subject_warnings() + mixing_warnings(dataset, settings)
    for warning in warnings:
        warn(warning)

    last = Progress()
    with _suggesting_resume(state), training_progress() as show:

        def on_progress(progress: Progress) -> None:
            nonlocal last
            last = progress
            show("Teacher" if progress.is_teacher else "CoNAN", progress)

        checkpoint = training.train(
            dataset,
            val,
            progress=on_progress,
            start=pretrained,
            unlabelled=unlabelled,
            state=state,
            save_every=save_every,
            **asdict(settings),
        )
    checkpoint.save(output)
    state.unlink(missing_ok=True)
    if not last.best_epoch:
        advice = "keep using the checkpoint of --from" if start else "there may be too little data"
        warn(f"no epoch did better than the start, so the start was written: {advice}")
    if not (checkpoint.config.row_sketch or checkpoint.config.extractor_hash):
        note("nothing in these rows identifies their extractor, so another's won't be noticed")
    if is_from_embed(dataset) and not checkpoint.config.non_mated_tails:
        note(f"a default threshold needs {TRAINING_NEEDS}, so with this model, give `match` --fpir or --threshold")
    if layers := checkpoint.config.float32_layers:
        kept = f"{len(layers)} of its {len(checkpoint.config.hidden) + 1} layers"
        note(f"this model is sensitive to rounding, so int8 and fp16 keep {kept} in float32")
    run = {"epochs": last.epoch, "best_epoch": last.best_epoch, "validation_loss": last.best_loss}
    print_written(output, checkpoint, as_json, f"from epoch {last.best_epoch} of {last.epoch}", **run)


@contextmanager
def _suggesting_resume(state: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if state.exists():
            note(f"the run is saved in {state}: to continue it, add --resume to the same command")
        raise
