"""The page. Jinja escapes every value, so ids and paths stay text."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from conan_engine.evaluation.metrics import Metrics, by_gallery, legend
from conan_engine.files import PathLike, atomic
from conan_engine.report.charts import cmc_chart, roc_chart, style
from conan_engine.report.weights import Weighted


@dataclass(frozen=True)
class Report:
    methods: Mapping[str, Metrics]  # of one protocol and one seed; the first is compared with the others
    facts: Mapping[str, str]
    notes: Sequence[str] = ()
    weighted: Weighted | None = None

    def write(self, path: PathLike) -> None:
        environment = Environment(
            loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
        )
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        results = list(self.methods.values())
        strips = self.weighted.strips() if self.weighted else []
        page = environment.get_template("page.html").render(
            report=self,
            styles=[style(method) for method in range(len(results))],
            roc=roc_chart(results),
            cmc=cmc_chart(results) if len(results[0].cmc) else None,
            galleries=by_gallery(self.methods),
            legend=legend(results),
            strips=strips,
            unread=sum(bool(row.path) and not row.thumbnail for strip in strips for row in strip.rows),
        )
        with atomic(path) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
