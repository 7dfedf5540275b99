"""What `train` and `compare` share: the settings, the validation data, the warning and the progress bar."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conan_cli.options.checkpoint import NETWORK, WHOLE_SUMMARY, Temperature, split_list
from conan_cli.options.data import DataOptions
from conan_engine.config import PRESETS
from conan_engine.errors import InputError
from conan_engine.training import Progress, Settings

if TYPE_CHECKING:
    from conan_engine.data import Dataset


def _network(text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=NETWORK, **more)


def learning(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Learning", **more)


@dataclass(frozen=True)
class TrainingOptions:
    seed: Annotated[int, learning("The same seed on the same machine gives the same model.")] = Settings.seed
    device: Annotated[str, learning("cpu, cuda, cuda:N, or auto: CUDA where present.")] = Settings.device
    preset: Annotated[str, _network(f"The MLP's size: {' or '.join(PRESETS)}.")] = Settings.preset
    hidden: Annotated[str | None, _network("The MLP's hidden widths instead, as in 512,512.")] = None
    heads: Annotated[int | None, _network("Attention heads. Default: 4, or fewer where 4 doesn't divide D.")] = None
    temperature: Temperature = Settings.temperature
    summary: Annotated[
        str, _network(f"Any of {WHOLE_SUMMARY.replace(',', ', ')}. Default: all.", show_default=False)
    ] = WHOLE_SUMMARY
    epochs: Annotated[int, learning("The most epochs.")] = Settings.epochs
    patience: Annotated[int, learning("Stop after so many epochs with no gain.")] = Settings.patience
    batch_people: Annotated[int, learning("People in a batch.")] = Settings.batch_people
    learning_rate: Annotated[float, learning("Adam's rate.")] = Settings.learning_rate
    probe_learning_rate: Annotated[float, learning("The probe layer's rate.")] = Settings.probe_learning_rate
    whitening: Annotated[float, learning("How far the probe layer starts from the identity.")] = Settings.whitening
    dropout: Annotated[float, learning("After each layer of CoNAN's MLP.")] = Settings.dropout
    loss_temperature: Annotated[float, learning("Of the contrastive loss.")] = Settings.loss_temperature
    across_roles: Annotated[
        bool, learning("Compare probes with gallery templates only, or all.", "--across-roles/--all-templates")
    ] = Settings.across_roles
    pooled_loss: Annotated[float, learning("The weight of a second loss, taken before the probe layer.")] = (
        Settings.pooled_loss
    )
    memory: Annotated[int, learning("Templates of earlier batches that the loss compares with.")] = Settings.memory
    least_kept: Annotated[
        float, learning("Templates are cut to a random share of their rows, at least this. 1 cuts nothing.")
    ] = Settings.least_kept
    composed: Annotated[float, learning("The share of templates made anew from a person's media.")] = Settings.composed
    check_extractor: Annotated[
        bool, learning("Refuse validation, test or fine-tuning rows that are plainly from another extractor.")
    ] = Settings.check_extractor

    def keywords(self) -> dict[str, Any]:
        """The fields of `Settings`, checked."""
        try:
            hidden = None if self.hidden is None else [int(width) for width in split_list(self.hidden)]
        except ValueError:
            raise InputError(f"--hidden takes whole numbers, as in 512,512, not {self.hidden!r}") from None
        keywords: dict[str, Any] = asdict(self) | {"hidden": hidden, "summary": tuple(split_list(self.summary))}
        Settings(**keywords)
        return keywords


@dataclass(frozen=True)
class Validation:
    val: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Other people, to stop early on. Default: some are held out.")
    ] = None
    val_table: Annotated[Path | None, typer.Option(metavar="FILE", help="The table of --val, if elsewhere.")] = None

    def __post_init__(self) -> None:
        if self.val_table and not self.val:
            raise InputError("--val-table goes with --val")

    def load(self, reading: DataOptions) -> "Dataset | None":
        return load_labelled(reading.for_other(self.val_table), self.val, for_two_files=True) if self.val else None

    def inputs(self, reading: DataOptions) -> list[Path]:
        return reading.for_other(self.val_table).inputs(self.val) if self.val else []


def load_labelled(reading: DataOptions, path: Path, for_two_files: bool) -> "Dataset":
    """Loads data to learn from or to validate on. It needs subjects, and training draws its roles if it has none."""
    dataset = reading.load(path, for_two_files=for_two_files, need_subjects=True, need_roles=False)
    if not dataset.has_roles:
        print(f"note: {path} has no roles, so they are drawn at random within each subject", file=sys.stderr)
    return dataset


def warn_of_shared_people(datasets: "Mapping[str, Dataset | None]") -> list[str]:
    """Prints and returns a line for each two of the named datasets that have subject ids in common."""
    lines = [
        f"{shared:,} subjects are in both {first} and {second}, so figures on them will look too good"
        for (first, one), (second, other) in combinations(datasets.items(), 2)
        if one and other and (shared := one.shared_people(other))
    ]
    for line in lines:
        print(f"warning: {line}", file=sys.stderr)
    return lines


@contextmanager
def progress_bar(epochs: int) -> Iterator[Callable[[str, Progress], None]]:
    """Yields `show(name of the run, progress)`. Where stderr is no terminal, that prints a line for each epoch."""
    from rich import progress as bars
    from rich.console import Console

    console, printed = Console(stderr=True), ""
    columns = bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("reading", total=None)

        def show(name: str, progress: Progress) -> None:
            nonlocal printed
            text = f"{name}: epoch {progress.epoch} of at most {epochs}, best validation loss {progress.best_loss:.3f}"
            bar.update(task, description=text, completed=progress.batch, total=progress.batches)
            if not console.is_terminal and text != printed:
                print(printed := text, file=sys.stderr)

        yield show
