"""What an ONNX file or a TensorRT plan says about itself, and the checksum that shows whether it is damaged."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from conan_engine.backends import EXPORTS
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import CheckpointError, InputError, needs_extra

FAMILY = "conan-engine-export/"
FORMAT = f"{FAMILY}1"
BLANK_DIGEST = {"sha256": "0" * 64}
"""The last entry of a label. Once the file is complete, `seal_onnx` or `seal_plan` writes its SHA-256 there."""

_DIGEST_SIZE = len(BLANK_DIGEST["sha256"])
_PLAN_DIGEST = re.compile(rb'"sha256": "([^"]{64})"}')
_MAX_PLAN_NAME = 4095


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


@dataclass(frozen=True)
class PlanLabel:
    """A plan's label. It is the network's name, so the plan stays plain, and can be read without TensorRT."""

    label: Label
    max_batch: int
    max_rows: int
    library: str
    gpu: str | None  # None for TensorRT-RTX, whose plans are compiled for the GPU as they load

    def to_name(self) -> str:
        build = {"max_batch": self.max_batch, "max_rows": self.max_rows, "library": self.library, "gpu": self.gpu}
        # The row sketch grows with D. Where it doesn't fit, the plan does without it.
        for label in (self.label, replace(self.label, config=replace(self.label.config, row_sketch=None))):
            if len(name := json.dumps({**label.entries(), **build, **BLANK_DIGEST})) <= _MAX_PLAN_NAME:
                return name
        raise InputError(f"a plan has room for {_MAX_PLAN_NAME:,} characters of config: shorten its `extractor` text")

    @classmethod
    def find(cls, path: Path, plan: bytes) -> PlanLabel:
        """Reads the label, and refuses a damaged plan. One from version 0.1 has no checksum."""
        start = plan.find(f'{{"format": "{FAMILY}'.encode())
        if start < 0:
            raise CheckpointError(f"{path}: not written by `conan-engine export`")
        try:
            entries, _ = json.JSONDecoder().raw_decode(plan[start : start + _MAX_PLAN_NAME].decode("latin-1"))
            build = [entries[key] for key in ("max_batch", "max_rows", "library", "gpu")]
        except (KeyError, ValueError):
            raise CheckpointError(f"{path}: its description of the model is damaged") from None
        if "sha256" in entries and plan != seal_plan(plan):
            raise CheckpointError(f"{path}: damaged or edited since it was exported")
        return cls(Label.read(path, entries), *build)


def seal_onnx(model: bytes) -> bytes:
    """The model with the SHA-256 of all its other bytes at its end, which is where the last metadata entry lies."""
    body = model[:-_DIGEST_SIZE]
    return body + hashlib.sha256(body).hexdigest().encode()


def seal_plan(plan: bytes) -> bytes:
    """The plan with the SHA-256 of all its other bytes in its name. TensorRT refuses a plan with bytes appended."""
    pieces = _PLAN_DIGEST.split(plan)[::2]
    digest = hashlib.sha256(b"".join(pieces)).hexdigest()
    return f'"sha256": "{digest}"}}'.encode().join(pieces)


def check_onnx(path: Path, model: bytes) -> None:
    """Refuses a damaged or foreign ONNX file."""
    if model != seal_onnx(model):
        is_ours = b"conan-engine" in model[:_DIGEST_SIZE]  # the producer's name
        problem = "damaged or edited since it was exported" if is_ours else "not written by `conan-engine export`"
        raise CheckpointError(f"{path}: {problem}")


def check_export(path: Path, contents: bytes) -> None:
    """Refuses a damaged or foreign ONNX file or plan. It needs neither ONNX nor TensorRT."""
    (PlanLabel.find if _is_plan(path) else check_onnx)(path, contents)


def read_label(path: Path) -> Label:
    """The label of an ONNX file or a plan, which is checked but not run."""
    contents = path.read_bytes()
    if _is_plan(path):
        return PlanLabel.find(path, contents).label
    check_onnx(path, contents)
    with needs_extra("export"):
        import onnx

    return Label.read(path, {entry.key: entry.value for entry in onnx.load_from_string(contents).metadata_props})


def _is_plan(path: Path) -> bool:
    return EXPORTS[path.suffix.lower()] == "tensorrt"
