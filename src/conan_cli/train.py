"""`conan-engine train`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from conan_cli.checkpoint_options import (
    NETWORK,
    WHOLE_SUMMARY,
    AsJson,
    Extractor,
    Output,
    Temperature,
    check_output,
    split_list,
)
from conan_engine.config import PRESETS
from conan_engine.errors import InputError
from conan_engine.training import Progress, Settings


def _network(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=NETWORK, **more)


def _learning(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Learning")


def train(
    data: Annotated[Path, typer.Argument(help="The embedding matrix X.npy, with its table X.csv beside it.")],
    output: Output,
    val: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Other people, to stop early on. Default: some of DATA's.")
    ] = None,
    table: Annotated[Path | None, typer.Option(help="DATA's table, if it is elsewhere.")] = None,
    val_table: Annotated[Path | None, typer.Option(help="The table of --val, if it is elsewhere.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed on the same machine gives the same model.")] = Settings.seed,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto: CUDA where present.")] = Settings.device,
    extractor: Extractor = None,
    as_json: AsJson = False,
    preset: Annotated[str, _network(f"The MLP's size: {' or '.join(PRESETS)}.")] = Settings.preset,
    hidden: Annotated[str | None, _network("The MLP's hidden widths instead, as in 512,512.")] = None,
    heads: Annotated[int | None, _network("Attention heads. Default: 4, or fewer where 4 doesn't divide D.")] = None,
    temperature: Temperature = Settings.temperature,
    summary: Annotated[
        str, _network(f"Any of {WHOLE_SUMMARY.replace(',', ', ')}. Default: all.", show_default=False)
    ] = WHOLE_SUMMARY,
    epochs: Annotated[int, _learning("The most passes over the people.")] = Settings.epochs,
    patience: Annotated[int, _learning("Stop after so many epochs with no gain.")] = Settings.patience,
    batch_people: Annotated[int, _learning("People in a batch.")] = Settings.batch_people,
    learning_rate: Annotated[float, _learning("Adam's rate.")] = Settings.learning_rate,
    probe_learning_rate: Annotated[float, _learning("The probe layer's rate.")] = Settings.probe_learning_rate,
    loss_temperature: Annotated[float, _learning("Of the contrastive loss.")] = Settings.loss_temperature,
    least_kept: Annotated[
        float, _learning("Templates are cut to a random share of their rows, at least this. 1 cuts nothing.")
    ] = Settings.least_kept,
) -> None:
    """Train CoNAN on your extractor's embeddings, and write a checkpoint."""
    from rich import progress as bars
    from rich.console import Console

    from conan_engine import training
    from conan_engine.data import load_dataset

    if val_table and not val:
        raise InputError("--val-table goes with --val")
    check_output(output, data, table or data.with_suffix(".csv"), val, val_table or (val and val.with_suffix(".csv")))
    widths = _widths(hidden)
    dataset = load_dataset(data, table, need_subjects=True)
    validation = load_dataset(val, val_table, need_subjects=True) if val else None
    if validation and (shared := dataset.shared_people(validation)):
        print(f"warning: {shared:,} subjects are in both DATA and --val, so training may stop late", file=sys.stderr)

    console, last = Console(stderr=True), Progress(batches=0)
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("reading", total=None)

        def show(progress: Progress) -> None:
            nonlocal last
            text = f"epoch {progress.epoch} of at most {epochs}, best validation loss {progress.best_loss:.3f}"
            bar.update(
                task,
                description=text if progress.epoch else "training",
                completed=progress.batch,
                total=progress.batches,
            )
            if not console.is_terminal and progress.epoch > last.epoch:
                print(text, file=sys.stderr)
            last = progress

        checkpoint = training.train(
            dataset,
            validation,
            progress=show,
            preset=preset,
            hidden=widths,
            heads=heads,
            temperature=temperature,
            summary=split_list(summary),
            extractor=extractor,
            seed=seed,
            epochs=epochs,
            patience=patience,
            batch_people=batch_people,
            learning_rate=learning_rate,
            probe_learning_rate=probe_learning_rate,
            loss_temperature=loss_temperature,
            least_kept=least_kept,
            device=device,
        )
    checkpoint.save(output)
    if as_json:
        run = {"epochs": last.epoch, "best_epoch": last.best_epoch, "validation_loss": last.best_loss}
        config = json.loads(checkpoint.config.to_json())
        print(json.dumps({"path": str(output), "fingerprint": checkpoint.fingerprint, **run, "config": config}))
    else:
        print(f"wrote {output}: fingerprint {checkpoint.fingerprint}, from epoch {last.best_epoch} of {last.epoch}")


def _widths(hidden: str | None) -> list[int] | None:
    try:
        return None if hidden is None else [int(width) for width in split_list(hidden)]
    except ValueError:
        raise InputError(f"--hidden takes whole numbers, as in 512,512, not {hidden!r}") from None
