"""What `evaluate` and `compare` share: the choice of protocol, and the output of the results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from conan_cli.options.data import DataOptions
from conan_cli.options.groups import panel
from conan_cli.options.output import AsJson, check_output
from conan_engine.errors import needs_extra

if TYPE_CHECKING:
    from conan_engine.data import Dataset
    from conan_engine.evaluation import AllPairs, Metrics, PairList

_option = panel("Scoring")


@dataclass(frozen=True)
class Scoring:
    """The options that say which pairs are scored, and where the results go."""

    pairs: Annotated[Path | None, _option("Score these pairs, not all probe-gallery pairs.", metavar="FILE")] = None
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

    def show(
        self,
        protocol: "AllPairs | PairList",
        methods: "Mapping[str, Metrics]",
        notes: list[str],
        json_fields: dict[str, Any],
        facts: dict[str, Any],
        examples: Any = (),
    ) -> None:
        """Prints the `methods` and `notes`, or the `json_fields`. The report also has the `facts` and `examples`."""
        from conan_cli.output.metrics import print_metrics

        counts = "{mated_pairs:,} mated and {non_mated_pairs:,} non-mated pairs.".format_map(protocol.counts)
        notes = [counts, *protocol.notes, *notes]
        if self.report:
            from conan_engine.report import write_report

            pairs = self.pairs or "every probe against every gallery template"
            write_report(self.report, methods, facts | {"Pairs": pairs}, notes, examples)
        if self.as_json:
            print(json.dumps({**protocol.counts, "notes": protocol.notes, **json_fields}))
        else:
            print_metrics(methods)
            print(*notes, sep="\n")
