"""A data file through a model file or a server: the options and the work that commands share."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from conan_cli.options.client import URL_HELP, ClientOptions
from conan_engine.errors import InputError, needs_extra

if TYPE_CHECKING:
    from conan_engine.data import Aggregator, Dataset
    from conan_engine.folding import Floats

_LOCAL, _REMOTE = "With a model file", "With a server"

Model = Annotated[
    Path | None, typer.Option(help="A checkpoint, .onnx or .plan file to run here.", rich_help_panel=_LOCAL)
]
GalleryPooling = Annotated[
    Literal["flat", "media"],
    typer.Option(help="Pool a gallery template's rows at once, or per medium and then across media."),
]


@dataclass(frozen=True)
class Source(ClientOptions):
    """Where vectors come from: a model file that the command names, or the server at `url`."""

    backend: Annotated[str, typer.Option(help="auto, cpu or cuda.", rich_help_panel=_LOCAL)] = "auto"
    precision: Annotated[
        str | None, typer.Option(help="Of the MLP: fp32 (the default), fp16 or int8.", rich_help_panel=_LOCAL)
    ] = None
    check_row_norm: Annotated[
        bool, typer.Option(help="Refuse rows that aren't scaled as in training.", rich_help_panel=_LOCAL)
    ] = True
    check_extractor: Annotated[
        bool, typer.Option(help="Refuse rows that are plainly from another extractor than the training rows.")
    ] = True
    url: Annotated[str | None, typer.Option(help=URL_HELP, rich_help_panel=_REMOTE)] = None
    name: Annotated[str, typer.Option(help="The served model's name.", rich_help_panel=_REMOTE)] = "conan"
    timeout: Annotated[float, typer.Option(help="Seconds for each request.", rich_help_panel=_REMOTE)] = 60

    def is_given(self, model: Path | None) -> bool:
        """Whether there is a model file or a server. Options that don't go together are refused."""
        if model is not None and self.url is not None:
            raise InputError("give either a model file or --url, not both")
        if model is None and (self.backend, self.precision, self.check_row_norm) != ("auto", None, True):
            raise InputError("--backend, --precision and --no-check-row-norm go with a model file")
        return model is not None or self.url is not None

    def aggregate(self, model: Path | None, dataset: "Dataset", **options: Any) -> tuple["Floats", "Floats", int]:
        """`aggregate_dataset` with these `options`, and a progress bar on a terminal."""
        from rich.console import Console
        from rich.progress import Progress

        from conan_engine.data import aggregate_dataset

        console = Console(stderr=True)
        with ExitStack() as stack:
            aggregator = self._open(model, stack)
            bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
            task = bar.add_task("Aggregating", total=len(dataset))
            options["check_extractor"] = self.check_extractor
            return aggregate_dataset(aggregator, dataset, lambda done: bar.update(task, completed=done), **options)

    def _open(self, model: Path | None, stack: ExitStack) -> "Aggregator":
        if model is None:
            return stack.enter_context(self.client(str(self.url), model=self.name, timeout=self.timeout))
        with needs_extra("serve"):
            from conan_engine import Engine

        return Engine.load(model, self.backend, self.precision, check_row_norm=self.check_row_norm)
