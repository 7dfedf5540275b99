"""The entry point, which lists the commands. A new command is a module in `commands`, added to `_COMMANDS`."""

import logging
import sys
from typing import Annotated

import typer

from conan_cli.commands.aggregate import aggregate
from conan_cli.commands.bench import bench
from conan_cli.commands.compare import compare
from conan_cli.commands.demo import demo
from conan_cli.commands.doctor import doctor
from conan_cli.commands.embed import embed
from conan_cli.commands.evaluate import evaluate
from conan_cli.commands.export import export
from conan_cli.commands.import_weights import import_weights
from conan_cli.commands.info import info
from conan_cli.commands.init import init
from conan_cli.commands.match import match
from conan_cli.commands.probe import probe
from conan_cli.commands.serve import serve
from conan_cli.commands.train import train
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
_MODEL_COMMANDS = demo, embed, init, train, import_weights, evaluate, compare, export
_COMMANDS = *_MODEL_COMMANDS, serve, probe, aggregate, match, bench, info, doctor
for command in _COMMANDS:
    name = "import" if command is import_weights else None
    app.command(name, cls=PanelledCommand, short_help=command.__doc__)(command)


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
