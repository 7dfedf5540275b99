"""Plots latency against throughput."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from conan_bench.report import BenchmarkReport
from conan_bench.step import Step

_COLOURS = {"p50": "#0072b2", "p95": "#009e73", "p99": "#d55e00"}  # safe for colour blindness


def write_plot(report: BenchmarkReport, path: Path) -> None:
    """Writes a panel for fixed concurrencies and one for fixed rates. The suffix of `path` gives the format."""
    panels: dict[str, list[Step]] = {}
    for step in report.steps_by_load():
        panels.setdefault("Fixed arrival rate" if step.rate else "Fixed concurrency", []).append(step)
    figure = Figure(figsize=(2 + 5 * len(panels), 4.5), layout="constrained")
    figure.suptitle(report.title, parse_math=False, fontsize="medium")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, steps) in zip(row, panels.items(), strict=True):
        axes.set(title=title, xlabel="Templates a second", yscale="log")
        _draw(axes, steps)
    if report.p99_ms is not None:
        row[-1].axhline(report.p99_ms, color="grey", linestyle="dashed", label=f"limit, {report.p99_ms:g} ms")
    if (best := report.highest) and best.latency_ms:
        point = best.templates_per_second, best.latency_ms["p99"]
        row[-1].plot(*point, "k*", markersize=12, label=f"highest rate, {best.label}")
    lines = {line.get_label(): line for axes in row for line in axes.get_lines()}
    figure.legend(handles=list(lines.values()), frameon=False, fontsize="small", loc="outside lower center", ncols=6)
    row[0].set_ylabel("Latency (ms)")
    low, high = row[0].get_ylim()
    latency_axis = row[0].yaxis
    latency_axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else range(1, 10)))
    latency_axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    latency_axis.set_minor_formatter(NullFormatter())
    figure.savefig(path, dpi=130)


def _draw(axes: Axes, steps: list[Step]) -> None:
    points = [(step.templates_per_second, step.latency_ms) for step in steps if step.latency_ms]
    throughputs = [throughput for throughput, _ in points]
    for name, colour in _COLOURS.items():
        latencies = [latency[name] for _, latency in points]
        axes.plot(throughputs, latencies, marker="o", markersize=4, color=colour, label=name)
    for step in steps:
        if not step.latency_ms:
            continue
        point = step.templates_per_second, step.latency_ms["p99"]
        if step.answered < step.requests:
            axes.plot(*point, "kx", markersize=9, label="not all answered")
        if step.concurrency:
            axes.annotate(str(step.concurrency), point, (-3, 5), textcoords="offset points", ha="right", size="small")
    axes.set_xlim(0, 1.08 * max(step.templates_per_second for step in steps) or 1)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.7g}"))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
