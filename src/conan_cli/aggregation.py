"""A data file through a model file or a server: the options and the work that commands share."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from conan_engine.data import Aggregator, Dataset
    from conan_engine.folding import Floats

_LOCAL, _REMOTE = "With a model file", "With --url"

Url = Annotated[str | None, typer.Option(help="A server: host:port for gRPC, or http://host:port.")]
TablePath = Annotated[Path | None, typer.Option(help="The table, if it isn't beside the matrix.")]
Backend = Annotated[str, typer.Option(help="auto, cpu or cuda.", rich_help_panel=_LOCAL)]
Precision = Annotated[str | None, typer.Option(help="Of the MLP. Default: fp32.", rich_help_panel=_LOCAL)]
CheckRowNorm = Annotated[
    bool, typer.Option(help="Refuse rows that aren't scaled as in training.", rich_help_panel=_LOCAL)
]
Name = Annotated[str, typer.Option(help="The served model's name.", rich_help_panel=_REMOTE)]
Timeout = Annotated[float, typer.Option(help="Seconds for each request.", rich_help_panel=_REMOTE)]


@dataclass(frozen=True)
class Source:
    """Where vectors come from: `model`, or if that is None, the server at `url`."""

    model: Path | None
    url: str | None
    backend: str
    precision: str | None
    check_row_norm: bool
    name: str
    timeout: float

    def __post_init__(self) -> None:
        if self.model is None and (self.backend, self.precision, self.check_row_norm) != ("auto", None, True):
            raise InputError(
                "--backend, --precision and --no-check-row-norm go with a model file: a server has its own"
            )

    def aggregate(self, dataset: Dataset) -> tuple[Floats, Floats, int]:
        """`aggregate_dataset`, with a progress bar on a terminal."""
        from rich.console import Console
        from rich.progress import Progress

        from conan_engine.data import aggregate_dataset

        console = Console(stderr=True)
        with ExitStack() as stack:
            aggregator = self._open(stack)
            bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
            task = bar.add_task("Aggregating", total=len(dataset))
            return aggregate_dataset(aggregator, dataset, lambda done: bar.update(task, completed=done))

    def _open(self, stack: ExitStack) -> Aggregator:
        if self.model is None:
            from conan_engine import Client

            return stack.enter_context(Client(str(self.url), model=self.name, timeout=self.timeout))
        with needs_extra("serve"):
            from conan_engine import Engine

        return Engine.load(self.model, self.backend, self.precision, check_row_norm=self.check_row_norm)
