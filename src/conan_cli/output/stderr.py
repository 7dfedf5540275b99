"""What a command tells the user beside its result: notes, warnings and progress."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def note(text: str) -> None:
    """Prints a note on stderr."""
    print(f"note: {text}", file=sys.stderr)


def warn(text: str) -> None:
    """Prints a warning on stderr."""
    print(f"warning: {text}", file=sys.stderr)


@contextmanager
def progress_bar(title: str, total: float | None, *columns: Any) -> Iterator[Callable[..., None]]:
    """Yields a function that is told how much is done, and may be told a new `description` and `total`.

    The bar is drawn on stderr, if that is a terminal. `columns` replace Rich's usual ones.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done, **changes: bar.update(task, completed=done, **changes)
