"""A finished benchmark, as a table and as JSON."""

from __future__ import annotations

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
class Report:
    target: dict[str, Any]
    workload: dict[str, Any]
    settings: dict[str, Any]
    steps: list[Step]
    p99_ms: float | None = None
    highest: Step | None = None

    @property
    def title(self) -> str:
        target, workload = self.target, self.workload
        if "url" in target:
            what = f"{target['model']} at {target['url']}"
        else:
            what = f"{target['backend']} {target['precision']} in process"
        return f"{what}: requests of {workload['batch']:,} x {workload['rows']} rows, D = {target['dim']}"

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

    def show(self) -> None:
        notes = self._notes()
        steps = sorted(self.steps, key=lambda step: (step.rate or 0, step.concurrency or 0))
        rows = [self._cells(step, notes) for step in steps]
        table = Table(*(Column(name, justify="right") for name in rows[0]), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row.values())
        print(f"{self.title}, fingerprint {self.target['fingerprint']}\n")
        Console(width=10_000, highlight=False).print(table)  # a narrow terminal must not cut digits off
        examples = {name: text for step in self.steps for name, text in step.error_examples.items()}
        lines = [f"{number}: {NOTES[note]}" for number, note in enumerate(notes, 1)]
        for name, text in examples.items():
            lines.append(f"{sum(step.errors.get(name, 0) for step in self.steps):,} x {name}, such as: {text}")
        if self.highest:
            found = f"{self.highest.label} ({self.highest.templates_per_second:,.0f} templates/s)"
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
        counts = {"answered": step.answered, "refused": step.refused, "failed": step.failed, "unsent": step.unsent}
        cells |= {name: f"{count:,}" for name, count in counts.items()}
        numbers = sorted(notes.index(note) + 1 for note in step.notes)
        return cells | ({"notes": ",".join(map(str, numbers))} if notes else {})

    def _notes(self) -> list[str]:
        return [note for note in NOTES if any(note in step.notes for step in self.steps)]


def _milliseconds(value: float) -> str:
    return f"{value:,.{3 if value < 1 else 2 if value < 100 else 0}f}"
