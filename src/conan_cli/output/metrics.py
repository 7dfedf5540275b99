"""Prints an evaluation's metrics as tables."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from conan_engine.evaluation.metrics import Estimate, Metrics, by_gallery, legend


def print_metrics(methods: Mapping[str, Metrics]) -> None:
    """Prints a row for each method, in percent, and then what the marks mean."""
    console = Console(width=10_000, highlight=False)  # a narrow terminal must not cut digits off
    galleries = by_gallery(methods)
    for title, results in {"All galleries as one": methods, **galleries}.items():
        if galleries:
            console.print(Text(title, style="bold"))
        _print_table(console, {name: metrics.verification for name, metrics in results.items()})
        _print_table(console, {name: metrics.identification for name, metrics in results.items()})
    for line in legend(list(methods.values())):
        print(line)


def _print_table(console: Console, rows: dict[str, dict[str, Estimate]]) -> None:
    labels = next(iter(rows.values()))
    if not labels:
        return
    table = Table("%", *(Column(label, justify="right") for label in labels), box=None, pad_edge=False)
    for method, estimates in rows.items():
        table.add_row(Text(method), *(estimate.percent() for estimate in estimates.values()))
        intervals = [estimate.percent_interval("-") for estimate in estimates.values()]
        if any(intervals):
            table.add_row("", *intervals, style="dim")
    console.print(table, "")
