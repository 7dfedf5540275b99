"""The options that choose between a model file and a server, and the aggregation of a data file by either."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, cast

import typer

from conan_cli.options.backends import backend_help, precision_help
from conan_cli.options.client import ClientOptions
from conan_cli.options.groups import panel
from conan_cli.output.stderr import progress_bar
from conan_engine.backends import CHECKPOINT_BACKENDS
from conan_engine.errors import InputError, Setting, needs_extra

if TYPE_CHECKING:
    from collections.abc import Mapping

    from conan_engine import Client, Engine
    from conan_engine.arguments import Floats
    from conan_engine.config import Config
    from conan_engine.data import Dataset
    from conan_engine.protocol import Limits
    from conan_engine.tails import NonMatedTails

model_option = panel("With a model file")
server_option = panel("With a server")

Model = Annotated[Path | None, model_option("A checkpoint, .onnx or .plan file to run here.")]
_URL_HELP = "host:port for gRPC, or grpcs://, http:// or https://host:port. Commas separate several servers."


@dataclass(frozen=True)
class ModelOrServer(ClientOptions):
    """The options of every command that either runs a model file or calls the server at `url`."""

    model: Path | None = None  # set by `with_model`, as some commands take it as an argument
    backend: Annotated[str, model_option(backend_help(CHECKPOINT_BACKENDS), show_default=False)] = "auto"
    precision: Annotated[str | None, model_option(precision_help(CHECKPOINT_BACKENDS))] = None
    check_row_norm: Annotated[bool, model_option("Refuse rows that aren't scaled as in training.")] = True
    url: Annotated[str | None, server_option(_URL_HELP)] = None
    name: Annotated[str, server_option("The served model's name.")] = "conan"
    model_only: ClassVar[list[str]] = ["backend", "precision", "check_row_norm"]  # a server has no use for these

    def with_model(self, model: Path | None) -> Self:
        """Returns these options with the model file, if there is one, and refuses those that don't go together."""
        if model is not None and self.url is not None:
            raise InputError("give either a model file or --url, not both")
        given = [name for name in self.model_only if getattr(self, name) != getattr(type(self), name)]
        if given and model is None:
            settings = [Setting(name, getattr(self, name)) for name in given]
            raise InputError("a server has its own settings, so these options go with a model file", *settings)
        return replace(self, model=model)

    def is_given(self) -> bool:
        """Returns whether there is a model file or a server."""
        return self.model is not None or self.url is not None

    def load_engine(self) -> "Engine":
        """Loads the model file."""
        with needs_extra("serve"):
            from conan_engine import Engine

        return Engine.load(str(self.model), self.backend, self.precision, check_row_norm=self.check_row_norm)


@dataclass(frozen=True)
class AggregatorOptions(ModelOrServer):
    """The model file or server that computes a data file's vectors, and how it does so."""

    gallery_pooling: Annotated[
        Literal["flat", "media"],
        typer.Option(help="Pool a gallery template's rows at once, or per medium and then across media."),
    ] = "flat"
    check_extractor: Annotated[
        bool, typer.Option(help="Refuse rows of another extractor than the model's, or than another file's.")
    ] = True
    timeout: Annotated[float, server_option("Seconds for each request.")] = 60
    fingerprint: Annotated[
        str | None, server_option("Use the loaded version that has this one, instead of the newest.", metavar="NUMBER")
    ] = None

    def with_model(self, model: Path | None) -> Self:
        if self.fingerprint is not None and self.url is None:
            raise InputError("--fingerprint chooses among a server's versions, so it goes with --url")
        return super().with_model(model)

    @property
    def by_media(self) -> bool:
        return self.gallery_pooling == "media"

    @cached_property
    def _engine(self) -> "Engine":
        """The model file's engine, which is loaded only once however many files it aggregates."""
        return self.load_engine()

    def open(self) -> "AbstractContextManager[Engine | Client]":
        """Returns the engine or a client of the server, for a `with` block."""
        return nullcontext(self._engine) if self.model else self._client()

    def _client(self) -> "Client":
        from conan_engine import Client

        return Client(
            str(self.url), model=self.name, fingerprint=self.fingerprint, timeout=self.timeout, **self.keywords()
        )

    def expected_rows(self) -> "Config | Limits":
        """Returns what the model file or the served model says of the rows that it takes."""
        from conan_engine.data.aggregation import expected_rows

        with self.open() as opened:
            return cast("Config | Limits", expected_rows(opened))

    def non_mated_tails(self) -> "Mapping[int, NonMatedTails]":
        """Returns the tails of the model file, or of the server's versions, by fingerprint."""
        if self.model:
            tails = self._engine.config.non_mated_tails
            return {self._engine.fingerprint: tails} if tails else {}
        with self._client() as client:
            return client.limits.non_mated_tails

    def is_untrained(self) -> bool:
        """Returns whether there is a model file, and `init` wrote its checkpoint."""
        if not self.model:
            return False
        from conan_engine.untrained import is_untrained

        return is_untrained(self._engine.config, self._engine.fingerprint)

    def current_fingerprint(self) -> int:
        """Returns the fingerprint of the model file, or of the version that the server would use."""
        with self.open() as aggregator:
            return aggregator.aggregate([], role="probe").fingerprint

    def aggregate(self, dataset: "Dataset", **options: Any) -> tuple["Floats", "Floats", int]:
        """Runs `aggregate_dataset` with these `options`, and shows a progress bar on a terminal."""
        from conan_engine.data import aggregate_dataset

        options = {"by_media": self.by_media, "check_extractor": self.check_extractor} | options
        with self.open() as aggregator, progress_bar("Aggregating", len(dataset)) as progress:
            return aggregate_dataset(aggregator, dataset, progress, **options)
