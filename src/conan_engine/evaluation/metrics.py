"""The results of an evaluation, and their labels in tables and JSON."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conan_engine.decimals import THRESHOLD_DECIMALS

if TYPE_CHECKING:
    from conan_engine.evaluation.mixed_tracks import MixedMetrics

FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
FPIRS = (1e-1, 1e-2, 1e-3)
RANKS = (1, 5, 10, 20)
ENOUGH_ERRORS = 30
"""With fewer false accepts than this, their rate is uncertain by more than about a third (the rule of 30)."""

_THRESHOLD_LEGEND = (
    "threshold: the lowest score to accept. Use a TAR's for 1:1 verification, and an FNIR's for a search."
)

Rates = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Estimate:
    """A rate from 0 to 1. Its value is None where there are too few pairs or searches for even one false accept."""

    value: float | None
    replicates: Rates  # the value in each bootstrap resample, or NaN where it is undefined
    is_rough: bool = False  # it rests on fewer than ENOUGH_ERRORS false accepts
    threshold: float | None = None  # accepting the scores at or above it gives this value; a mean has none

    @property
    def interval(self) -> tuple[float, float] | None:
        """Returns the 95 % percentile bootstrap interval."""
        if self.value is None or np.isnan(self.replicates).all():
            return None
        low, high = np.nanquantile(self.replicates, [0.025, 0.975])
        return float(low), float(high)

    def __sub__(self, other: Estimate) -> Estimate:
        """Returns the difference. Its interval is paired if both were scored with one seed."""
        value = None if self.value is None or other.value is None else self.value - other.value
        return Estimate(value, self.replicates - other.replicates, self.is_rough)

    def complement(self) -> Estimate:
        return replace(self, value=None if self.value is None else 1 - self.value, replicates=1 - self.replicates)

    def percent(self, sign: str = "") -> str:
        """Formats the value in percent, with the marks that `legend` explains. A `sign` of "+" always shows one."""
        return "-" if self.value is None else f"{100 * self.value:{sign}.1f}{'*' * self.is_rough}"

    def percent_interval(self, between: str = " to ", sign: str = "") -> str:
        """Formats the interval in percent and in brackets, or as "" if there is none."""
        if self.interval is None:
            return ""
        low, high = self.interval
        return f"({100 * low:{sign}.1f}{between}{100 * high:{sign}.1f})"

    def threshold_text(self) -> str:
        """Formats the threshold with every digit that it has, as a rounded one would give other rates."""
        return (
            "" if self.threshold is None else np.format_float_positional(self.threshold, min_digits=THRESHOLD_DECIMALS)
        )

    def to_json(self) -> dict[str, Any]:
        return {"value": self.value, "interval": self.interval, "rough": self.is_rough, "threshold": self.threshold}


class FalseAccept(NamedTuple):
    """A non-mated pair with a high score. The templates are indices into the dataset."""

    score: float
    first: int
    second: int


@dataclass(frozen=True, eq=False)
class Metrics:
    """One method's accuracy under one protocol. A pair list has no searches, and so no `rank`, `fnir` or `cmc`."""

    tar: dict[float, Estimate]  # by FAR
    roc: Rates  # [2, points]: FAR, and the TAR there
    misses: int  # templates with no usable vector
    rank: dict[int, Estimate] = field(default_factory=dict)
    fnir: dict[float, Estimate] = field(default_factory=dict)  # by FPIR
    cmc: Rates = field(default_factory=lambda: np.empty(0))  # rank-1, rank-2, ...
    galleries: dict[str, Metrics] = field(default_factory=dict)  # where there are several, each searched by itself
    gallery_size: int | None = None  # the templates that a search covers
    open_set: Rates = field(default_factory=lambda: np.empty((2, 0)))  # [2, points]: FPIR, and the FNIR there
    by_length: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # by figure, and then by the probe's rows
    length_counts: dict[str, int] = field(default_factory=dict)  # the mated probes of each of those lengths
    false_accepts: list[FalseAccept] = field(default_factory=list)  # the worst first; a mean has none

    @property
    def verification(self) -> dict[str, Estimate]:
        return {f"TAR@{rate_label(far)}": estimate for far, estimate in self.tar.items()}

    @property
    def identification(self) -> dict[str, Estimate]:
        ranks = {f"rank-{k}": estimate for k, estimate in self.rank.items()}
        return ranks | {f"FNIR@{rate_label(fpir)}": estimate for fpir, estimate in self.fnir.items()}

    @property
    def estimates(self) -> dict[str, Estimate]:
        return self.verification | self.identification

    @property
    def shown(self) -> list[Estimate]:
        """Returns every figure of the tables, with those of each gallery."""
        return [one for part in (self, *self.galleries.values()) for one in part.estimates.values()]

    @property
    def gallery_mean(self) -> Metrics | None:
        return Metrics.mean(list(self.galleries.values())) if self.galleries else None

    @classmethod
    def mean(cls, runs: Sequence[Metrics]) -> Metrics:
        """Averages several models' metrics under one protocol, or one model's over several galleries."""
        if len(runs) == 1:
            return runs[0]
        ranks = min(len(run.cmc) for run in runs)
        by_length = runs[0].by_length
        return cls(
            tar=mean_by_key([run.tar for run in runs]),
            rank=mean_by_key([run.rank for run in runs]),
            fnir=mean_by_key([run.fnir for run in runs]),
            roc=np.mean([run.roc for run in runs], axis=0),
            cmc=np.mean([run.cmc[:ranks] for run in runs], axis=0),
            open_set=np.mean([run.open_set for run in runs], axis=0),
            by_length={label: mean_by_key([run.by_length[label] for run in runs]) for label in by_length},
            length_counts=runs[0].length_counts,
            misses=max(run.misses for run in runs),
            galleries={name: cls.mean([run.galleries[name] for run in runs]) for name in runs[0].galleries},
            gallery_size=runs[0].gallery_size if len({run.gallery_size for run in runs}) == 1 else None,
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the object that the commands print for a method."""
        fields = {"misses": self.misses, "gallery_size": self.gallery_size, **as_json(self.estimates)}
        if not (mean := self.gallery_mean):
            return fields
        galleries = {name: metrics.to_json() for name, metrics in self.galleries.items()}
        return {**fields, "galleries": galleries, "gallery_mean": mean.to_json()}


def as_json(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    return {label: estimate.to_json() for label, estimate in estimates.items()}


def mean_by_key(runs: list[dict[Any, Estimate]]) -> dict[Any, Estimate]:
    """Averages the estimates of each key. Every run has its own threshold, so a mean of several has none."""
    if len(runs) == 1:
        return runs[0]
    means = {}
    for key in runs[0]:
        estimates = [run[key] for run in runs]
        replicates = np.mean([estimate.replicates for estimate in estimates], axis=0)
        values = [estimate.value for estimate in estimates if estimate.value is not None]
        if len(values) < len(runs):
            means[key] = Estimate(None, replicates)
        else:
            means[key] = Estimate(float(np.mean(values)), replicates, any(one.is_rough for one in estimates))
    return means


def by_gallery(methods: Mapping[str, Metrics]) -> dict[str, dict[str, Metrics]]:
    """Regroups the methods' metrics into titled tables: one for each gallery, and one for their mean."""
    tables: dict[str, dict[str, Metrics]] = {}
    for method, metrics in methods.items():
        parts = {f"Gallery {name}": part for name, part in metrics.galleries.items()}
        if mean := metrics.gallery_mean:
            parts[f"Mean of {' and '.join(metrics.galleries)}"] = mean
        for title, part in parts.items():
            tables.setdefault(title, {})[method] = part
    return tables


def rate_label(rate: float) -> str:
    """Formats a rate as in 1e-2 or 2.5e-3."""
    return np.format_float_scientific(rate, trim="-", exp_digits=1).replace("e+", "e")


def legend(results: Sequence[Metrics | MixedMetrics]) -> list[str]:
    """Returns the sentences that explain the marks in a table of these results."""
    shown = [one for metrics in results for one in metrics.shown]
    lines = {
        "In brackets: the 95 % interval, from a bootstrap over subjects.": any(one.interval for one in shown),
        f"*: rough, as this rate allows fewer than {ENOUGH_ERRORS} false accepts.": any(one.is_rough for one in shown),
        "-: too few non-mated pairs or searches to measure this rate.": any(one.value is None for one in shown),
        _THRESHOLD_LEGEND: any(one.threshold is not None for one in shown),
    }
    return [line for line, is_used in lines.items() if is_used]
