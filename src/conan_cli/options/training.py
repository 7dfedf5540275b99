"""What `train` and `compare` share: the settings, the loading of training data, and the progress bar."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin, get_type_hints

import typer

from conan_cli.options.checkpoint import ALL_PARTS, network_option, split_list
from conan_cli.options.data import DataOptions
from conan_cli.options.groups import panel
from conan_cli.output.stderr import note, progress_bar, warn
from conan_engine.errors import InputError
from conan_engine.training.settings import NETWORK_SETTINGS, Progress, Settings

if TYPE_CHECKING:
    from conan_engine.data import Dataset

_learning_option = panel("Learning")


def _with_annotated_settings(group: Any) -> Any:
    """Gives a class an option for each field of `Settings` that is annotated with its help."""
    for name, hint in get_type_hints(Settings, include_extras=True).items():
        if get_origin(hint) is Annotated:
            kind, text = get_args(hint)
            option = network_option if name in NETWORK_SETTINGS else _learning_option
            group.__annotations__[name] = Annotated[kind, option(text)]
            setattr(group, name, getattr(Settings, name))
    return group


@dataclass(frozen=True)
@_with_annotated_settings
class TrainingOptions:
    """`Settings` as options. Only those that are written differently on the command line are declared here."""

    hidden: Annotated[str | None, network_option("The MLP's hidden widths, as in 512,512. Overrides --preset.")] = None
    summary: Annotated[str, network_option("The parts of the summary that the MLP reads.")] = ALL_PARTS
    across_roles: Annotated[
        bool, _learning_option("Compare probes with the gallery only, or all pairs.", "--across-roles/--all-templates")
    ] = Settings.across_roles

    def settings(self) -> Settings:
        try:
            hidden = None if self.hidden is None else [int(width) for width in split_list(self.hidden)]
        except ValueError:
            raise InputError(f"--hidden takes whole numbers, as in 512,512, not {self.hidden!r}") from None
        keywords: dict[str, Any] = asdict(self) | {"hidden": hidden, "summary": tuple(split_list(self.summary))}
        return Settings(**keywords)


@dataclass(frozen=True)
class Validation:
    """The options that name the validation data."""

    val: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Other subjects, for early stopping. Default: held out.")
    ] = None
    val_table: Annotated[Path | None, typer.Option(metavar="FILE", help="The table of --val, if elsewhere.")] = None

    def __post_init__(self) -> None:
        if self.val_table and not self.val:
            raise InputError("--val-table goes with --val")

    def load(self, reading: DataOptions, unlabelled: bool = False) -> "Dataset | None":
        if not self.val:
            return None
        return load_training(reading.for_other(self.val_table), self.val, for_two_files=True, unlabelled=unlabelled)

    def inputs(self, reading: DataOptions) -> list[Path]:
        return reading.for_other(self.val_table).inputs(self.val) if self.val else []


def load_training(reading: DataOptions, path: Path, for_two_files: bool, unlabelled: bool = False) -> "Dataset":
    """Loads training or validation data, which needs no roles, and needs subjects unless it is `unlabelled`."""
    labelled = not unlabelled
    dataset = reading.load(
        path, for_two_files=for_two_files, subjects=labelled, need_subjects=labelled, need_roles=False
    )
    if not (dataset.has_roles or unlabelled):
        note(f"{path} has no roles, so they are drawn at random within each subject")
    return dataset


def warn_of_overlap(datasets: "Mapping[str, Dataset | None]") -> list[str]:
    """Prints and returns a warning for each pair of the named datasets that has subject ids in common."""
    lines = []
    for (first, one), (second, other) in combinations(datasets.items(), 2):
        if one and other and (shared := one.shared_subjects(other)):
            lines.append(f"{shared:,} subjects are in both {first} and {second}, so figures on them will look too good")
            warn(lines[-1])
    return lines


@contextmanager
def training_progress() -> Iterator[Callable[[str, Progress], None]]:
    """Yields `show(name of the run, progress)`. If stderr isn't a terminal, that prints a line for each epoch."""
    from rich.console import Console
    from rich.progress import BarColumn, TimeElapsedColumn

    is_terminal, printed = Console(stderr=True).is_terminal, ""
    with progress_bar("reading", None, "{task.description}", BarColumn(), TimeElapsedColumn()) as update:

        def show(name: str, progress: Progress) -> None:
            nonlocal printed
            epoch = f"epoch {progress.epoch} of at most {progress.epochs}"
            text = f"{name}: {epoch}, best validation loss {progress.best_loss:.3f}"
            update(progress.batch, description=text, total=progress.batches)
            if not is_terminal and text != printed:
                print(text, file=sys.stderr)
            printed = text

        yield show
