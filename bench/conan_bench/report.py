"""Presents a finished sweep as a table and as JSON."""

import json
import os
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from conan_bench.step import NOTES, PERCENTILES, Step


@dataclass
class BenchmarkReport:
    """The steps of a sweep, with what was measured and how."""

    target: dict[str, Any]
    workload: dict[str, Any]
    settings: dict[str, Any]
    steps: list[Step]
    p99_ms: float | None

    @property
    def highest(self) -> Step | None:
        """The step with the highest fixed rate that stayed within `p99_ms`."""
        passed = [step for step in self.steps if step.rate and self.p99_ms and step.is_within(self.p99_ms)]
        return max(passed, key=lambda step: step.rate or 0, default=None)

    @property
    def title(self) -> str:
        target = "{model} at {url}" if "url" in self.target else "{backend} {precision} in process"
        return (target + ": requests of {batch:,} x {rows} rows, D = {dim}").format(**self.target, **self.workload)

    def steps_by_load(self) -> list[Step]:
        """Returns the steps at a fixed concurrency and then those at a fixed rate, each from the lightest load."""
        return sorted(self.steps, key=lambda step: (step.rate or 0, step.concurrency or 0))

    def to_json(self) -> str:
        search = {"p99_ms": self.p99_ms, "step": self.highest and asdict(self.highest)}
        report = {
            "version": version("conan-engine"),
            "machine": {"cores": os.cpu_count(), "platform": platform.platform(), "python": platform.python_version()},
            "target": self.target,
            "workload": self.workload,
            "settings": self.settings,
            "steps": list(map(asdict, self.steps)),
            "highest_rate": None if self.p99_ms is None else search,
            "notes": {note: NOTES[note] for note in self._notes()},
        }
        return json.dumps(report, indent=2)

    def print_table(self) -> None:
        """Prints a line for each step, followed by the notes, the errors and the result of the search."""
        notes = self._notes()
        rows = [self._cells(step, notes) for step in self.steps_by_load()]
        table = Table(*(Column(name, justify="right") for name in rows[0]), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row.values())
        print(f"{self.title}, fingerprint {self.target['fingerprint']}\n")
        Console(width=10_000, highlight=False).print(table)  # a narrow terminal must not cut digits off
        examples = {name: text for step in self.steps for name, text in step.error_examples.items()}
        lines = [f"{number}: {NOTES[note]}" for number, note in enumerate(notes, 1)]
        for name, text in examples.items():
            count = sum(step.errors.get(name, 0) for step in self.steps)
            lines.append(f"{count:,} x {name}, such as: {text}")
        if best := self.highest:
            found = f"{best.label} ({best.templates_per_second:,.0f} templates/s)"
            lines.append(f"The highest rate within a p99 of {self.p99_ms:g} ms: {found}")
        elif self.p99_ms is not None:
            lines.append(f"No rate that was tried stayed within a p99 of {self.p99_ms:g} ms.")
        if lines:
            print("", *lines, sep="\n")

    def _cells(self, step: Step, notes: list[str]) -> dict[str, str]:
        cells = {"load": step.label, "templates/s": f"{step.templates_per_second:,.1f}"}
        for percent in PERCENTILES:
            cells[f"p{percent} ms"] = _milliseconds(step.latency_ms[f"p{percent}"]) if step.latency_ms else "-"
        if "url" in self.target:
            server = step.server
            cells["queue ms"] = _milliseconds(server.queue_ms) if server else "-"
            cells["compute ms"] = _milliseconds(server.compute_ms) if server else "-"
            cells["batch"] = f"{server.batch:,.1f}" if server else "-"
        for name in ("answered", "refused", "failed", "unsent"):
            cells[name] = f"{getattr(step, name):,}"
        if notes:
            cells["notes"] = ",".join(str(number) for number, note in enumerate(notes, 1) if note in step.notes)
        return cells

    def _notes(self) -> list[str]:
        return [note for note in NOTES if any(note in step.notes for step in self.steps)]


def _milliseconds(value: float) -> str:
    if value < 1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 100 else f"{value:,.0f}"
