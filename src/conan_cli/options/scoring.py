"""What `evaluate` and `compare` share: the choice of protocol, and the output of the results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from conan_cli.options.data import DataOptions
from conan_cli.options.groups import panel
from conan_cli.options.output import AsJson, check_output
from conan_engine.errors import needs_extra

if TYPE_CHECKING:
    from conan_engine.data import Dataset
    from conan_engine.evaluation import AllPairs, Metrics, MixedMetrics, MixedTracks, PairList

_option = panel("Scoring")


@dataclass
class Findings:
    """What a command has measured. Methods are keyed by their names in JSON, and `labels` has those in tables."""

    protocol: "AllPairs | PairList"
    tracks: "MixedTracks | None"
    labels: Mapping[str, str]
    methods: "dict[str, Metrics]" = field(default_factory=dict)
    mixed: "dict[str, MixedMetrics]" = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warning: str | None = None


@dataclass(frozen=True)
class Scoring:
    """The options that say which pairs are scored, and where the results go."""

    pairs: Annotated[Path | None, _option("Score these pairs, not all probe-gallery pairs.", metavar="FILE")] = None
    mixed_tracks: Annotated[bool, _option("Also score tracks into which a second person's frames are mixed.")] = True
    bootstrap: Annotated[int, _option("Resamples for the 95 % intervals. 0 gives none.", min=0, max=100_000)] = 1000
    report: Annotated[Path | None, _option("Also write the results as one HTML page.", metavar="FILE")] = None
    as_json: AsJson = False

    def check_report(self, *inputs: Path | None) -> None:
        """Fails before the work if the report couldn't be written, or would replace an input."""
        if self.report:
            check_output(self.report, self.pairs, *inputs)
            with needs_extra("report"):
                import_module("conan_engine.report")

    def load(
        self, reading: DataOptions, path: Path, for_model: bool, **wanted: Any
    ) -> "tuple[Dataset, AllPairs | PairList]":
        """Returns the data without its blank rows, and its protocol. A pair list can give a model its roles."""
        from conan_engine.evaluation import AllPairs, PairList

        dataset = reading.load(path, need_subjects=not self.pairs, need_roles=False, **wanted).with_faces()
        protocol = PairList.read(self.pairs, dataset, reading.settings().columns) if self.pairs else AllPairs(dataset)
        if for_model and isinstance(protocol, PairList) and not dataset.has_roles:
            dataset = protocol.with_roles(dataset)
        protocol.notes += dataset.subject_warnings()
        return dataset, protocol

    def mix(self, dataset: "Dataset", seed: int = 0) -> "MixedTracks | None":
        """Returns the mixed tracks, unless they were turned off or a pair list is scored."""
        from conan_engine.evaluation import MixedTracks

        return MixedTracks(dataset, seed) if self.mixed_tracks and not self.pairs else None

    def show(self, found: Findings, json_fields: dict[str, Any], facts: dict[str, Any], **sections: Any) -> None:
        """Prints the findings as tables, or as JSON with the `json_fields`. The rest goes to `write_report`."""
        from conan_cli.output.metrics import print_metrics

        protocol, tracks = found.protocol, found.tracks
        mixed_notes = tracks.notes if tracks else []
        if self.mixed_tracks and self.pairs:
            mixed_notes = ["There are no mixed tracks, as a pair list has no gallery to search."]
        counts = "{mated_pairs:,} mated and {non_mated_pairs:,} non-mated pairs.".format_map(protocol.counts)
        notes = [counts, *protocol.notes, *mixed_notes, *found.notes]
        methods = {found.labels.get(name, name): metrics for name, metrics in found.methods.items()}
        mixed = {found.labels.get(name, name): metrics for name, metrics in found.mixed.items()}
        if self.report:
            from conan_engine.report import write_report

            facts = facts | {"Pairs": self.pairs or "every probe against every gallery template"}
            write_report(self.report, methods, facts, notes, mixed=mixed, warning=found.warning, **sections)
        if self.as_json:
            mixed_fields = {
                "counts": tracks.counts if tracks else {},
                "notes": mixed_notes,
                "warning": found.warning,
                "methods": {name: metrics.to_json() for name, metrics in found.mixed.items()},
            }
            print(json.dumps({**protocol.counts, "notes": protocol.notes, **json_fields, "mixed_tracks": mixed_fields}))
        else:
            print_metrics(methods, mixed)
            print(*notes, *([f"\nWarning: {found.warning}"] if found.warning else []), sep="\n")
