"""What the ONNX file and the TensorRT plan share: the label that each carries, and how a call is cut to fit them."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from conan_engine import wire
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import CheckpointError, InputError
from conan_engine.result import Outputs
from conan_engine.templates import Templates

FAMILY = "conan-engine-export/"
FORMAT = f"{FAMILY}1"


@dataclass(frozen=True)
class Label:
    """What an export says about itself."""

    config: Config
    fingerprint: int
    precision: str
    checks_row_norm: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> Label:
        config = checkpoint.config
        return cls(config, checkpoint.fingerprint, precision, check_row_norm and config.row_norm is not None)

    def entries(self) -> dict[str, str]:
        return {
            "format": FORMAT,
            "config": self.config.to_json(),
            "fingerprint": str(self.fingerprint),
            "precision": self.precision,
            "checks_row_norm": json.dumps(self.checks_row_norm),
        }

    @classmethod
    def read(cls, path: Path, entries: dict[str, str]) -> Label:
        found = entries.get("format", "")
        if not found.startswith(FAMILY):
            raise CheckpointError(f"{path}: not written by `conan-engine export`")
        if found != FORMAT:
            raise CheckpointError(f"{path}: its format {found} is newer than {FORMAT}: upgrade conan-engine")
        try:
            config, fingerprint = Config.from_json(entries["config"]), int(entries["fingerprint"])
            return cls(config, fingerprint, entries["precision"], entries["checks_row_norm"] == "true")
        except (KeyError, ValueError) as error:
            raise CheckpointError(f"{path}: its description of the model is damaged ({error})") from None

    def require(self, path: Path, precision: str | None, check_row_norm: bool) -> None:
        """Refuses settings other than those built in."""
        if precision not in (None, self.precision):
            raise InputError(f"{path} has {self.precision} built in, not {precision}: export it again with --precision")
        if self.checks_row_norm and not check_row_norm:
            raise InputError(f"{path} has the row_norm check built in: export it again with --no-check-row-norm")


class ExportedBackend:
    """Runs a graph with the wire's signature, on at most `max_batch` templates and `batch_rows` rows at a time."""

    def __init__(
        self,
        label: Label,
        infer: Callable[[wire.Tensors], wire.Tensors],
        max_batch: int,
        max_rows: int,
        batch_rows: int,
    ) -> None:
        self.config, self.fingerprint, self.precision = label.config, label.fingerprint, label.precision
        self.infer, self.max_batch, self.max_rows, self.batch_rows = infer, max_batch, max_rows, batch_rows

    def run(self, templates: Templates) -> Outputs:
        templates = templates.on_host()
        outputs = Outputs.empty(templates)
        for group in wire.groups(templates.lengths, self.max_batch, self.batch_rows):
            group.collect(self.infer(group.inputs(templates)), templates, outputs)
        return outputs
