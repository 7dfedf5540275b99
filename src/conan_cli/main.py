"""The entry point: the list of commands, and one line for a user's mistake."""

import sys

import typer

from conan_engine.errors import ConanError

app = typer.Typer(
    help="Train, export and serve CoNAN, which fuses a set of face embeddings into one vector.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can print local variables, and so embeddings
)


def main() -> None:
    try:
        app()
    except (ConanError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
