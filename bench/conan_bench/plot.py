"""Plots latency against throughput."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from conan_bench.report import BenchmarkReport
from conan_bench.step import Step

_COLOURS = {"p50": "#0072b2", "p95": "#009e73", "p99": "#d55e00"}  # safe for colour blindness


def write_plot(reports: Sequence[BenchmarkReport], path: Path) -> None:
    """Writes a row of panels for each report, on the same scales. The suffix of `path` gives the format."""
    kinds = {step.rate is None for step in reports[0].steps}
    figure = Figure(figsize=(2 + 5 * len(kinds), 4.5 * len(reports)), layout="constrained")
    parts = figure.subfigures(len(reports), squeeze=False)[:, 0]
    rows = [_draw_report(part, report) for part, report in zip(parts, reports, strict=True)]
    for column in zip(*rows, strict=True):
        right = max(axes.get_xlim()[1] for axes in column)
        for axes in column:
            axes.set_xlim(0, right)
    low, high = min(row[0].get_ylim()[0] for row in rows), max(row[0].get_ylim()[1] for row in rows)
    for first, *_ in rows:
        first.set(ylabel="Latency (ms)", ylim=(low, high))
        first.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else range(1, 10)))
        first.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        first.yaxis.set_minor_formatter(NullFormatter())
    figure.savefig(path, dpi=130)


def _draw_report(figure: SubFigure, report: BenchmarkReport) -> list[Axes]:
    """Draws a panel for fixed concurrencies and one for fixed rates."""
    panels: dict[str, list[Step]] = {}
    for step in report.steps_by_load():
        panels.setdefault("Fixed arrival rate" if step.rate else "Fixed concurrency", []).append(step)
    figure.suptitle(report.title, parse_math=False, fontsize="medium", wrap=True)
    row = list(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0])
    for axes, (title, steps) in zip(row, panels.items(), strict=True):
        axes.set(title=title, xlabel="Templates a second", yscale="log")
        _draw(axes, steps)
    if search := report.search:
        row[-1].axhline(search.p99_ms, color="grey", linestyle="dashed", label=f"limit, {search.p99_ms:g} ms")
        if best := search.winner:
            point = best.templates_per_second, best.p99_ms
            row[-1].plot(*point, "k*", markersize=12, label=f"highest rate, {best.label}")
    lines = {line.get_label(): line for axes in row for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(lines.values()), frameon=False, fontsize="small", loc="outside lower center", ncols=6)
    return row


def _draw(axes: Axes, steps: list[Step]) -> None:
    """Draws a dot for each step, and a line through the median of each load's repeats."""
    for name, colour in _COLOURS.items():
        medians = []
        for _, repeats in groupby(steps, lambda step: step.label):
            if points := [(one.templates_per_second, one.latency_ms[name]) for one in repeats if one.latency_ms]:
                axes.plot(*np.transpose(points), "o", markersize=4, color=colour)
                medians.append(np.median(points, axis=0))
        axes.plot(*np.reshape(medians, (-1, 2)).T, color=colour, label=name)
    for step in steps:
        if not step.latency_ms:
            continue
        point = step.templates_per_second, step.p99_ms
        if step.answered < step.requests:
            axes.plot(*point, "kx", markersize=9, label="not all answered")
        if step.concurrency:
            axes.annotate(str(step.concurrency), point, (-3, 5), textcoords="offset points", ha="right", size="small")
    axes.set_xlim(0, 1.08 * max(step.templates_per_second for step in steps) or 1)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
