"""The entry point, which lists the commands. A new command is a module in `commands`, added to `_COMMANDS`."""

import logging
import sys
from importlib import import_module
from typing import Annotated

import typer

from conan_cli.output.errors import describe
from conan_cli.output.help import PanelledCommand
from conan_engine import __version__
from conan_engine.errors import ConanError

app = typer.Typer(
    help="Train, export and serve CoNAN, which fuses a set of face embeddings into one vector.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # its tracebacks can print local variables, and so embeddings
)
_MODEL_COMMANDS = "demo", "embed", "init", "train", "import_weights", "evaluate", "compare", "export"
_COMMANDS = *_MODEL_COMMANDS, "serve", "probe", "aggregate", "match", "bench", "info", "doctor"
for name in _COMMANDS:  # each module has a function of the same name
    command = getattr(import_module(f"conan_cli.commands.{name}"), name)
    typed_as = "import" if name == "import_weights" else name
    app.command(typed_as, cls=PanelledCommand, short_help=command.__doc__)(command)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version, and exit.")] = False) -> None:
    if version:
        print(f"conan-engine {__version__}")
        raise typer.Exit


def main() -> None:
    """Runs the command line. A user's mistake gets one line on stderr and the exit status 1, with no traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("conan_export.serving")  # the download notice, and the warnings of a running server
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    try:
        app()
    except (ConanError, OSError) as error:
        print(f"error: {describe(error)}", file=sys.stderr)
        sys.exit(1)
