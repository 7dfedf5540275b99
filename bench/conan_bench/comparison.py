"""Sets the reports of one sweep in several precisions side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conan_bench.report import BenchmarkReport, environment, milliseconds, print_rows
from conan_engine.arguments import Floats


@dataclass
class Comparison:
    """A report for each precision, and the vectors [T, D] that each gave for the same templates."""

    reports: Sequence[BenchmarkReport]
    vectors: Sequence[Floats]

    def distances(self) -> list[dict[str, float]]:
        """Returns, for each precision, how far its vectors are from those of the first."""
        norms = [np.linalg.norm(vectors - self.vectors[0], axis=1) for vectors in self.vectors]
        return [{"median": float(np.median(one)), "max": float(one.max())} for one in norms]

    def to_dict(self) -> dict[str, Any]:
        pairs = zip(self.reports, self.distances(), strict=True)
        return environment() | {"precisions": [report.to_dict() | {"distance": one} for report, one in pairs]}

    def print_table(self) -> None:
        """Prints each report, and then a table with a column for each precision."""
        for report in self.reports:
            report.print_table()
            print()
        columns = list(map(self._cells, self.reports, self.distances()))
        names = [report.target["precision"] for report in self.reports]
        lines = [[figure, *(cells[figure] for cells in columns)] for figure in columns[0]]
        print_rows([dict(zip(["side by side", *names], line, strict=True)) for line in lines])

    def _cells(self, report: BenchmarkReport, distance: dict[str, float]) -> dict[str, str]:
        first, cells = self.reports[0], {}

        def beside_first(value: float | None, baseline: float | None) -> str:
            ratio = f" ({value / baseline:.2f}x)" if value and baseline and report is not first else ""
            return "-" if value is None else f"{value:,.1f}{ratio}"

        for step, baseline in zip(report.fixed_steps, first.fixed_steps, strict=True):
            cells[f"{step.label}, templates/s"] = beside_first(step.templates_per_second, baseline.templates_per_second)
            cells[f"{step.label}, p99 ms"] = milliseconds(step.p99_ms) if step.latency_ms else "-"
        if report.search and first.search:
            cells["highest rate, requests/s"] = beside_first(report.search.rate, first.search.rate)
        if report.sizing:
            cells["servers needed"] = f"{needed:,}" if (needed := report.sizing["servers_needed"]) else "-"
        for name, value in distance.items():
            cells[f"{name} distance from {first.target['precision']}"] = "-" if report is first else f"{value:.1e}"
        return cells
