"""Draws the charts. The legend is in the page, so that no user's text goes into an SVG."""

import io
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from conan_engine.evaluation.metrics import FARS, Estimate, Metrics, Rates, rate_label

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # safe for colour blindness
_LINES = ("solid", "dashed", "dotted")  # the gaps show a curve that lies under another
_RANK_TICKS = (1, 2, 5, 10, 20, 50, 100)


def style(method: int) -> tuple[str, str]:
    """Returns the colour and line style of the method at this index, in names that Matplotlib and CSS share."""
    return _COLOURS[method % len(_COLOURS)], _LINES[method % len(_LINES)]


def roc_chart(results: Sequence[Metrics]) -> bytes:
    """Returns the ROC curves as SVG, with bars for the confidence intervals."""
    axes = _axes("False accept rate", "True accept rate (%)")
    return _trade_off(axes, [metrics.roc for metrics in results], [metrics.tar for metrics in results])


def open_set_chart(results: Sequence[Metrics]) -> bytes:
    """Returns the curves of FNIR against FPIR as SVG, with bars for the confidence intervals."""
    axes = _axes("Strangers who get a match (FPIR)", "Mated searches that fail (FNIR, %)")
    return _trade_off(axes, [metrics.open_set for metrics in results], [metrics.fnir for metrics in results])


def _trade_off(axes: Axes, curves: Sequence[Rates], points: Sequence[Mapping[float, Estimate]]) -> bytes:
    for method, ((rates, values), estimates) in enumerate(zip(curves, points, strict=True)):
        colour, line = style(method)
        axes.step(rates, 100 * values, where="post", color=colour, linestyle=line)
        _draw_intervals(axes, estimates.items(), colour)
    axes.set_xlim(np.clip(curves[0][0, 0], min(FARS) / 2, 0.1), 1)
    axes.xaxis.set_major_formatter(lambda rate, _: "1" if rate == 1 else rate_label(float(f"{rate:.1g}")))
    return _svg(axes)


def cmc_chart(results: Sequence[Metrics]) -> bytes:
    """Returns the cumulative match characteristic (CMC) curves as SVG."""
    axes = _axes("Rank", "Identification rate (%)")
    ranks = np.arange(1, len(results[0].cmc) + 1)
    marker = "." if len(ranks) <= 20 else ""
    for method, metrics in enumerate(results):
        colour, line = style(method)
        axes.plot(ranks, 100 * metrics.cmc, color=colour, linestyle=line, marker=marker)
    ticks = [rank for rank in _RANK_TICKS if rank <= len(ranks)]
    axes.set_xticks(ticks, [str(rank) for rank in ticks])
    return _svg(axes)


def length_chart(results: Sequence[Metrics]) -> bytes:
    """Returns the first figure of the results by track length as SVG, with bars for the confidence intervals."""
    label, groups = next(iter(results[0].by_length)), results[0].length_counts
    axes = _axes("Rows in the probe", f"{label} (%)", "linear")
    for method, metrics in enumerate(results):
        colour, line = style(method)
        estimates = metrics.by_length[label].values()
        positions = np.arange(len(groups)) + 0.3 * ((method + 0.5) / len(results) - 0.5)  # the bars stand side by side
        axes.plot(positions, [100 * (one.value or 0) for one in estimates], color=colour, linestyle=line, marker=".")
        _draw_intervals(axes, zip(positions, estimates, strict=True), colour)
    axes.set_xticks(range(len(groups)), list(groups))
    return _svg(axes)


def _draw_intervals(axes: Axes, points: Iterable[tuple[float, Estimate]], colour: str) -> None:
    for position, estimate in points:
        if interval := estimate.interval:
            axes.vlines(position, 100 * interval[0], 100 * interval[1], color=colour, alpha=0.3, linewidth=5)


def _axes(xlabel: str, ylabel: str, xscale: str = "log") -> Axes:
    axes = Figure(figsize=(5.4, 3.8), layout="constrained").add_subplot()
    axes.set(xscale=xscale, xlabel=xlabel, ylabel=ylabel, ylim=(-1, 101))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e3e6ea")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _svg(axes: Axes) -> bytes:
    drawn = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(drawn, format="svg", metadata={"Date": None})
    return drawn.getvalue()
