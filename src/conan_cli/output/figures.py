"""What the commands that score share: their options, and metrics as tables on a terminal."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console

    from conan_engine.evaluation import Metrics

Pairs = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Score these pairs, not every probe against the gallery.")
]
Draws = Annotated[int, typer.Option(min=0, max=100_000, help="Draws for the intervals. 0 gives none.")]
ReportPath = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one HTML page.")]


def print_figures(methods: Mapping[str, Metrics]) -> None:
    """A line for each method, in percent, and then what the marks mean."""
    from rich.console import Console
    from rich.text import Text

    from conan_engine.evaluation.metrics import by_gallery, legend

    console = Console(width=10_000, highlight=False)  # a narrow terminal must not cut digits off
    if galleries := by_gallery(methods):
        for title, results in {"All galleries as one": methods, **galleries}.items():
            console.print(Text(title, style="bold"))
            _print_tables(console, results)
    else:
        _print_tables(console, methods)
    for line in legend(list(methods.values())):
        print(line)


def _print_tables(console: Console, methods: Mapping[str, Metrics]) -> None:
    """The verification table, and the identification table if there is one."""
    from rich.table import Column, Table
    from rich.text import Text

    for part in ("verification", "identification"):
        labels = getattr(next(iter(methods.values())), part)
        if not labels:
            continue
        table = Table("%", *(Column(label, justify="right") for label in labels), box=None, pad_edge=False)
        for method, metrics in methods.items():
            figures = getattr(metrics, part).values()
            table.add_row(Text(method), *map(str, figures))
            if any(intervals := [figure.interval for figure in figures]):
                spans = ("" if span is None else f"({100 * span[0]:.1f}-{100 * span[1]:.1f})" for span in intervals)
                table.add_row("", *spans, style="dim")
        console.print(table)
        console.print()
