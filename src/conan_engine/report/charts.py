"""Draws the ROC and CMC curves. The legend is in the page, so that no user's text goes into an SVG."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from conan_engine.evaluation.metrics import FARS, Metrics, rate_label

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")  # safe for colour blindness
_LINES = ("solid", "dashed", "dotted")  # the gaps show a curve that lies under another
_RANK_TICKS = (1, 2, 5, 10, 20, 50, 100)


def style(method: int) -> tuple[str, str]:
    """Returns the colour and line style of the method at this index, in names that Matplotlib and CSS share."""
    return _COLOURS[method % len(_COLOURS)], _LINES[method % len(_LINES)]


def roc_chart(results: Sequence[Metrics]) -> bytes:
    """Returns the ROC curves as SVG, with bars for the confidence intervals."""
    axes = _axes("False accept rate", "True accept rate (%)")
    for method, metrics in enumerate(results):
        colour, line = style(method)
        fars, tars = metrics.roc
        axes.step(fars, 100 * tars, where="post", color=colour, linestyle=line)
        for far, tar in metrics.tar.items():
            if interval := tar.interval:
                axes.vlines(far, 100 * interval[0], 100 * interval[1], color=colour, alpha=0.3, linewidth=5)
    axes.set_xlim(max(results[0].roc[0, 0], min(FARS) / 2), 1)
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


def _axes(xlabel: str, ylabel: str) -> Axes:
    axes = Figure(figsize=(5.4, 3.8), layout="constrained").add_subplot()
    axes.set(xscale="log", xlabel=xlabel, ylabel=ylabel, ylim=(-1, 101))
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
