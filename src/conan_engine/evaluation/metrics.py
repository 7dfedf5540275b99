"""What an evaluation gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
FPIRS = (1e-1, 1e-2, 1e-3)
RANKS = (1, 5, 10, 20)
ENOUGH_ERRORS = 30
"""With fewer false accepts than this, their rate is known no better than to about a third."""

Shares = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Figure:
    """A share from 0 to 1. It is None where too few pairs or searches exist to allow even one false accept."""

    value: float | None
    draws: Shares = field(default_factory=lambda: np.empty(0))  # the value in each bootstrap draw, NaN if it has none
    is_rough: bool = False

    @property
    def interval(self) -> tuple[float, float] | None:
        """The middle 95 % of the draws."""
        if self.value is None or np.isnan(self.draws).all():
            return None
        low, high = np.nanquantile(self.draws, [0.025, 0.975])
        return float(low), float(high)

    def __sub__(self, other: Figure) -> Figure:
        """Figures scored with one seed drew the same people, so the difference has the paired interval."""
        value = None if self.value is None or other.value is None else self.value - other.value
        return Figure(value, self.draws - other.draws, self.is_rough)

    def complement(self) -> Figure:
        return Figure(None if self.value is None else 1 - self.value, 1 - self.draws, self.is_rough)

    @classmethod
    def mean(cls, figures: Sequence[Figure]) -> Figure:
        values = [figure.value for figure in figures if figure.value is not None]
        value = float(np.mean(values)) if len(values) == len(figures) else None
        is_rough = value is not None and any(figure.is_rough for figure in figures)
        return cls(value, np.mean([figure.draws for figure in figures], axis=0), is_rough)

    def __str__(self) -> str:
        """In percent."""
        return "-" if self.value is None else f"{100 * self.value:.1f}{'*' * self.is_rough}"


@dataclass(frozen=True, eq=False)
class Metrics:
    """A pair list has no searches, and so no `rank`, `fnir` or `cmc`."""

    tar: dict[float, Figure]  # by FAR
    roc: Shares  # [2, points]: FAR, and the TAR there
    misses: int  # templates with no usable vector
    rank: dict[int, Figure] = field(default_factory=dict)
    fnir: dict[float, Figure] = field(default_factory=dict)  # by FPIR
    cmc: Shares = field(default_factory=lambda: np.empty(0))  # rank-1, rank-2, ...
    galleries: dict[str, Metrics] = field(default_factory=dict)  # where there are several, each searched by itself

    @property
    def tar_at_far(self) -> dict[float, float | None]:
        return {far: figure.value for far, figure in self.tar.items()}

    @property
    def rank_1(self) -> float:
        return float(self.cmc[0])

    @property
    def verification(self) -> dict[str, Figure]:
        return {f"TAR@{rate_label(far)}": figure for far, figure in self.tar.items()}

    @property
    def identification(self) -> dict[str, Figure]:
        ranks = {f"rank-{k}": figure for k, figure in self.rank.items()}
        return ranks | {f"FNIR@{rate_label(fpir)}": figure for fpir, figure in self.fnir.items()}

    @property
    def figures(self) -> dict[str, Figure]:
        return self.verification | self.identification

    @property
    def gallery_mean(self) -> Metrics | None:
        return Metrics.mean(list(self.galleries.values())) if self.galleries else None

    @classmethod
    def mean(cls, runs: Sequence[Metrics]) -> Metrics:
        """Of several models on one protocol, or of one model on several galleries."""
        figures: dict[str, Any] = {
            name: {key: Figure.mean([getattr(run, name)[key] for run in runs]) for key in getattr(runs[0], name)}
            for name in ("tar", "rank", "fnir")
        }
        ranks = min(len(run.cmc) for run in runs)
        return cls(
            roc=np.mean([run.roc for run in runs], axis=0),
            cmc=np.mean([run.cmc[:ranks] for run in runs], axis=0),
            misses=max(run.misses for run in runs),
            galleries={name: cls.mean([run.galleries[name] for run in runs]) for name in runs[0].galleries},
            **figures,
        )

    def to_json(self) -> dict[str, Any]:
        figures = {
            label: {"value": figure.value, "interval": figure.interval, "rough": figure.is_rough}
            for label, figure in self.figures.items()
        }
        if not (mean := self.gallery_mean):
            return {"misses": self.misses, **figures}
        galleries = {name: metrics.to_json() for name, metrics in self.galleries.items()}
        return {"misses": self.misses, **figures, "galleries": galleries, "gallery_mean": mean.to_json()}


def by_gallery(methods: Mapping[str, Metrics]) -> dict[str, dict[str, Metrics]]:
    """Under a title, the methods' results for each of several galleries, and then for their mean."""
    tables: dict[str, dict[str, Metrics]] = {}
    for method, metrics in methods.items():
        parts = {f"Gallery {name}": part for name, part in metrics.galleries.items()}
        if mean := metrics.gallery_mean:
            parts[f"Mean of {' and '.join(metrics.galleries)}"] = mean
        for title, part in parts.items():
            tables.setdefault(title, {})[method] = part
    return tables


def rate_label(rate: float) -> str:
    """1e-2, or 2.5e-3."""
    return np.format_float_scientific(rate, trim="-", exp_digits=1).replace("e+", "e")


def legend(results: Sequence[Metrics]) -> list[str]:
    """What the marks in a table of these results mean."""
    figures = [figure for one in results for part in (one, *one.galleries.values()) for figure in part.figures.values()]
    lines = {
        "In brackets: the 95 % interval, from drawing people again.": any(figure.interval for figure in figures),
        f"*: rough, as this rate allows fewer than {ENOUGH_ERRORS} false accepts.": any(f.is_rough for f in figures),
        "-: too few non-mated pairs or searches to measure this rate.": any(f.value is None for f in figures),
    }
    return [line for line, is_used in lines.items() if is_used]
