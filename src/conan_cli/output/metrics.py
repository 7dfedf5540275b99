"""Prints an evaluation's metrics as tables."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from conan_engine.evaluation.metrics import Estimate, Metrics, by_gallery, legend
from conan_engine.evaluation.mixed_tracks import TAR, MixedMetrics, mixed_legend

Rows = Mapping[str, Mapping[str, Estimate]]
"""For each method, its figures by column."""


def print_metrics(methods: Mapping[str, Metrics], mixed: Mapping[str, MixedMetrics]) -> None:
    """Prints a row for each method, in percent, and then what the columns and marks mean."""
    console = Console(width=10_000, highlight=False)  # a narrow terminal must not cut digits off
    galleries = by_gallery(methods)
    for title, results in {"All galleries as one": methods, **galleries}.items():
        if galleries:
            console.print(Text(title, style="bold"))
        _print_table(console, {name: metrics.verification for name, metrics in results.items()})
        size = next(iter(results.values())).gallery_size
        corner = f"%, gallery of {size:,}" if size else "%"
        _print_table(console, {name: metrics.identification for name, metrics in results.items()}, corner)
    if mixed:
        console.print(Text("Mixed tracks", style="bold"))
        unmixed = {name: metrics.verification_unmixed for name, metrics in mixed.items()}
        _print_table(console, {name: metrics.verification for name, metrics in mixed.items()}, f"%, {TAR}", unmixed)
        _print_table(console, {name: metrics.identification for name, metrics in mixed.items()})
    print(*mixed_legend(list(mixed.values())), *legend([*methods.values(), *mixed.values()]), sep="\n")


def _print_table(console: Console, rows: Rows, corner: str = "%", unmixed: Rows | None = None) -> None:
    labels = next(iter(rows.values()))
    if not labels:
        return
    table = Table(corner, *(Column(label, justify="right") for label in labels), box=None, pad_edge=False)
    for method, estimates in rows.items():
        table.add_row(Text(method), *(estimate.percent() for estimate in estimates.values()))
        before = unmixed[method] if unmixed else {}
        details = {
            "": [estimate.percent_interval("-") for estimate in estimates.values()],
            "  unmixed": [before[label].percent() if label in before else "" for label in labels],
            "  threshold": [estimate.threshold_text() for estimate in estimates.values()],
        }
        for name, cells in details.items():
            if any(cells):
                table.add_row(name, *cells, style="dim")
    console.print(table, "")
