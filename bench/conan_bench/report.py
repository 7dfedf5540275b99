"""Presents a finished sweep as a table and as JSON."""

import os
import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from conan_bench.search import Search
from conan_bench.step import NOTES, PERCENTILES, Step, rate_label


@dataclass
class BenchmarkReport:
    """The steps of a sweep, with what was measured and how."""

    target: dict[str, Any]
    workload: dict[str, Any]
    settings: dict[str, Any]
    fixed_steps: list[Step]  # those that were asked for, as opposed to the search's
    search: Search | None = None
    sizing: dict[str, Any] | None = None  # from `Sizing.assess`

    @property
    def steps(self) -> list[Step]:
        return self.fixed_steps + (self.search.steps if self.search else [])

    @property
    def missed_target(self) -> bool:
        """Whether no rate stayed within the latency limit, or the target rate needs more servers than there are."""
        return bool((self.search and not self.search.rate) or (self.sizing and not self.sizing["met"]))

    @property
    def title(self) -> str:
        if "url" in self.target:
            name = "{model} {precision}" if "precision" in self.target else "{model}"
            target = f"{name} at {{url}}, {'with' if self.target['shared_memory'] else 'without'} shared memory"
        else:
            target = "{backend} {precision} in process"
        rows = "{rows} {dtype} rows of {data}" if self.workload["data"] else "{rows} rows"
        return f"{target}: requests of {{batch:,}} x {rows}, D = {{dim}}".format(**self.target, **self.workload)

    def steps_by_load(self) -> list[Step]:
        """Returns the steps at a fixed concurrency and then those at a fixed rate, each from the lightest load."""
        return sorted(self.steps, key=lambda step: (step.rate or 0, step.concurrency or 0))

    def to_dict(self) -> dict[str, Any]:
        return environment() | {
            "target": self.target,
            "workload": self.workload,
            "settings": self.settings,
            "steps": list(map(asdict, self.steps)),
            "highest_rate": self.search and self.search.to_dict(),
            "sizing": self.sizing,
            "notes": {note: NOTES[note] for note in self._notes()},
        }

    def print_table(self) -> None:
        """Prints a line for each step, followed by the notes, the errors and the result of the search."""
        notes = self._notes()
        print(f"{self.title}, fingerprint {self.target['fingerprint']}\n")
        print_rows([self._cells(step, notes) for step in self.steps_by_load()])
        examples = {name: text for step in self.steps for name, text in step.error_examples.items()}
        lines = [f"{number}: {NOTES[note]}" for number, note in enumerate(notes, 1)]
        for name, text in examples.items():
            count = sum(step.errors.get(name, 0) for step in self.steps)
            lines.append(f"{count:,} x {name}, such as: {text}")
        if self.search:
            lines += _search_lines(self.search)
        if self.sizing and self.sizing["servers_needed"]:
            lines.append(_sizing_line(**self.sizing))
        if lines:
            print("", *lines, sep="\n")

    def _cells(self, step: Step, notes: list[str]) -> dict[str, str]:
        cells = {"load": step.label, "templates/s": f"{step.templates_per_second:,.1f}"}
        for percent in PERCENTILES:
            cells[f"p{percent} ms"] = milliseconds(step.latency_ms[f"p{percent}"]) if step.latency_ms else "-"
        if "url" in self.target:
            server = step.server
            cells["queue ms"] = milliseconds(server.queue_ms) if server else "-"
            cells["compute ms"] = milliseconds(server.compute_ms) if server else "-"
            cells["batch"] = f"{server.batch:,.1f}" if server else "-"
        for name in ("answered", "refused", "failed", "unsent"):
            cells[name] = f"{getattr(step, name):,}"
        if notes:
            cells["notes"] = ",".join(str(number) for number, note in enumerate(notes, 1) if note in step.notes)
        return cells

    def _notes(self) -> list[str]:
        return [note for note in NOTES if any(note in step.notes for step in self.steps)]


def environment() -> dict[str, Any]:
    """Returns the version and the machine of the load generator."""
    machine = {"cores": os.cpu_count(), "platform": platform.platform(), "python": platform.python_version()}
    return {"version": version("conan-engine"), "machine": machine}


def print_rows(rows: list[dict[str, str]]) -> None:
    """Prints a table whose headings are the rows' keys."""
    table = Table(*(Column(name, justify="right") for name in rows[0]), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row.values())
    Console(width=10_000, highlight=False).print(table)  # a narrow terminal must not cut digits off


def _search_lines(search: Search) -> list[str]:
    best, spread = search.winner, search.spread()
    if best and spread:
        found = f"{best.label} ({best.templates_per_second:,.0f} templates/s)"
        low, middle, high = map(milliseconds, spread["p99_ms"].values())
        failed = spread["lowest_failed_rate"]
        lines = [
            f"The highest rate within a p99 of {search.p99_ms:g} ms: {found}",
            f"It passed {spread['passed']} of {spread['repeats']} repeats, whose p99 was {low} to {high} ms "
            f"(median {middle}).",
            f"Single steps passed at up to {rate_label(spread['highest_passed_rate'])}, and "
            + (f"failed from {rate_label(failed)}." if failed else "none failed."),
        ]
        if not search.converged:
            lines.append("The search reached its limit of steps or of requests, so a higher rate may pass too.")
    else:
        lowest = min(search.steps, key=lambda step: step.rate or 0)
        lines = [f"No rate down to {lowest.label} stayed within a p99 of {search.p99_ms:g} ms."]
    if search.is_generator_limited:
        lines.append("The generator was short of CPU in the steps that failed, so a higher rate may be possible.")
    return lines


def _sizing_line(
    target_rate: float, servers: int, headroom: float, rate_per_server: float, servers_needed: int, met: bool
) -> str:
    needed = f"{servers_needed:,} server{'s' if servers_needed > 1 else ''} at up to {rate_label(rate_per_server)}"
    spare = f", which leaves {headroom:g} % headroom" if headroom else ""
    verdict = f"With {servers:,}, the target is {'met' if met else 'missed'}."
    return f"{rate_label(target_rate)} needs {needed}{spare}. {verdict}"


def milliseconds(value: float) -> str:
    if value < 1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 100 else f"{value:,.0f}"
