"""Latency against throughput."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from conan_bench.report import Report
from conan_bench.step import Step

_COLOURS = {"p50": "#0072b2", "p95": "#009e73", "p99": "#d55e00"}  # safe for colour blindness


def write_plot(report: Report, path: Path) -> None:
    """A panel for the concurrency sweep, and one for the fixed rates. The suffix of `path` gives the format."""
    steps = sorted(report.steps, key=lambda step: step.rate or step.concurrency or 0)
    panels = {
        "Fixed concurrency": [step for step in steps if step.rate is None],
        "Fixed arrival rate": [step for step in steps if step.rate is not None],
    }
    panels = {title: some for title, some in panels.items() if some}
    figure = Figure(figsize=(2 + 5 * len(panels), 4.5), layout="constrained")
    figure.suptitle(report.title, parse_math=False, fontsize="medium")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, some) in zip(row, panels.items(), strict=True):
        axes.set(title=title, xlabel="Templates a second", yscale="log")
        _draw(axes, some)
    if report.p99_ms is not None:
        row[-1].axhline(report.p99_ms, color="grey", linestyle="dashed", label=f"limit, {report.p99_ms:g} ms")
    if (best := report.highest) and best.latency_ms:
        point = best.templates_per_second, best.latency_ms["p99"]
        row[-1].plot(*point, "k*", markersize=12, label=f"highest rate, {best.label}")
    lines = {line.get_label(): line for axes in row for line in axes.get_lines()}
    figure.legend(handles=list(lines.values()), frameon=False, fontsize="small", loc="outside lower center", ncols=6)
    row[0].set_ylabel("Latency (ms)")
    low, high = row[0].get_ylim()
    row[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else range(1, 10)))
    row[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    row[0].yaxis.set_minor_formatter(NullFormatter())
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, steps: list[Step]) -> None:
    points = [(step, step.latency_ms) for step in steps if step.latency_ms]
    for name, colour in _COLOURS.items():
        speeds, latencies = [step.templates_per_second for step, _ in points], [one[name] for _, one in points]
        axes.plot(speeds, latencies, marker="o", markersize=4, color=colour, label=name)
    if lossy := [(step.templates_per_second, one["p99"]) for step, one in points if step.answered < step.requests]:
        axes.plot(*zip(*lossy, strict=True), "kx", markersize=9, label="not all answered")
    for step, latency in points:
        if step.concurrency:
            place = step.templates_per_second, latency["p99"]
            axes.annotate(str(step.concurrency), place, (-3, 5), textcoords="offset points", ha="right", size="small")
    axes.set_xlim(0, 1.08 * max(step.templates_per_second for step in steps) or 1)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
