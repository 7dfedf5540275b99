"""Writes, reads and checks an export's label: the metadata that describes the model in an ONNX file or a plan."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from conan_engine.backends import EXPORTS
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import CheckpointError, InputError, Setting, UnavailableError, needs_extra

FAMILY = "conan-engine-export/"
FORMAT = f"{FAMILY}1"
BLANK_DIGEST = {"sha256": "0" * 64}
"""The last entry of a label. Once the file is complete, `seal_onnx` or `seal_plan` writes its SHA-256 there."""
KNOWN_ANSWER = "known_answer"
DAMAGED = "damaged or edited since it was exported"

_FOREIGN = "not written by `conan-engine export`"
_DIGEST_SIZE = len(BLANK_DIGEST["sha256"])
_PLAN_DIGEST = re.compile(rb'"sha256": "([^"]{64})"}')
_MAX_PLAN_NAME = 4095


@dataclass(frozen=True)
class Label:
    """The model that an export holds, and the settings that were built into it."""

    config: Config
    fingerprint: int
    precision: str
    checks_row_norm: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, precision: str, check_row_norm: bool) -> Label:
        """Returns the label for an export of this checkpoint."""
        config = checkpoint.config
        return cls(config, checkpoint.fingerprint, precision, check_row_norm and config.row_norm is not None)

    def entries(self) -> dict[str, str]:
        """Returns the label as metadata entries."""
        return {
            "format": FORMAT,
            "config": self.config.to_json(),
            "fingerprint": str(self.fingerprint),
            "precision": self.precision,
            "checks_row_norm": json.dumps(self.checks_row_norm),
        }

    @classmethod
    def read(cls, path: Path, entries: dict[str, str]) -> Label:
        """Parses the metadata entries of the file at `path`, and refuses a foreign or newer format."""
        found = entries.get("format", "")
        if not found.startswith(FAMILY):
            raise CheckpointError(f"{path}: {_FOREIGN}")
        if found != FORMAT:
            raise CheckpointError(f"{path}: its format {found} is newer than {FORMAT}: upgrade conan-engine")
        try:
            config, fingerprint = Config.from_json(entries["config"]), int(entries["fingerprint"])
            return cls(config, fingerprint, entries["precision"], entries["checks_row_norm"] == "true")
        except (KeyError, ValueError) as error:
            raise CheckpointError(f"{path}: its description of the model is damaged ({error})") from None

    def check_settings(self, path: Path, precision: str | None, check_row_norm: bool) -> None:
        """Refuses settings other than those built in."""
        if precision not in (None, self.precision):
            raise InputError(
                f"{path} has {self.precision} built in, so export it again", Setting("precision", precision)
            )
        if self.checks_row_norm and not check_row_norm:
            raise InputError(
                f"{path} has the row_norm check built in: export it again", Setting("check_row_norm", False)
            )


@dataclass(frozen=True)
class PlanLabel:
    """A plan's label, limits and build host. They are stored as the network's name, which needs no TensorRT to read."""

    label: Label
    max_batch: int
    max_rows: int
    library: str
    gpu: str | None  # None for TensorRT-RTX, whose plans are compiled for the GPU as they load

    def to_name(self) -> str:
        """Returns the network's name, which is JSON with a blank checksum."""
        build = {"max_batch": self.max_batch, "max_rows": self.max_rows, "library": self.library, "gpu": self.gpu}
        # The row sketch grows with D. It is left out if it doesn't fit.
        for label in (self.label, replace(self.label, config=replace(self.label.config, row_sketch=None))):
            if len(name := json.dumps({**label.entries(), **build, **BLANK_DIGEST})) <= _MAX_PLAN_NAME:
                return name
        raise InputError(f"a plan has room for {_MAX_PLAN_NAME:,} characters of config: shorten its `extractor` text")

    @classmethod
    def find(cls, path: Path, plan: bytes) -> PlanLabel:
        """Reads a plan's label, and refuses a damaged plan. A plan from version 0.1 has no checksum."""
        start = plan.find(f'{{"format": "{FAMILY}'.encode())
        if start < 0:
            raise CheckpointError(f"{path}: {_FOREIGN}")
        try:
            entries, _ = json.JSONDecoder().raw_decode(plan[start : start + _MAX_PLAN_NAME].decode("latin-1"))
            build = [entries[key] for key in ("max_batch", "max_rows", "library", "gpu")]
        except (KeyError, ValueError):
            raise CheckpointError(f"{path}: its description of the model is damaged") from None
        if "sha256" in entries and plan != seal_plan(plan):
            raise CheckpointError(f"{path}: {DAMAGED}")
        return cls(Label.read(path, entries), *build)


def seal_onnx(model: bytes) -> bytes:
    """Returns the model with the SHA-256 of all its other bytes in its last metadata entry, which ends the file."""
    body = model[:-_DIGEST_SIZE]
    return body + hashlib.sha256(body).hexdigest().encode()


def seal_plan(plan: bytes) -> bytes:
    """Returns the plan with the SHA-256 of all its other bytes in its name, as TensorRT refuses appended bytes."""
    pieces = _PLAN_DIGEST.split(plan)[::2]
    digest = hashlib.sha256(b"".join(pieces)).hexdigest()
    return f'"sha256": "{digest}"}}'.encode().join(pieces)


def check_onnx(path: Path, model: bytes) -> None:
    """Refuses a damaged or foreign ONNX file. A file that doesn't match its checksum must give its known answer."""
    if model == seal_onnx(model):
        return
    if KNOWN_ANSWER.encode() not in model:
        raise CheckpointError(f"{path}: {DAMAGED if b'conan-engine' in model else _FOREIGN}")
    try:
        with needs_extra("export"):
            from conan_engine.backends.known_answer import check_known_answer
    except UnavailableError as error:
        raise UnavailableError(f"{path} has changed since it was exported, and can't be checked, as {error}") from None
    check_known_answer(path, model)


def check_export(path: Path, contents: bytes) -> None:
    """Refuses a damaged or foreign ONNX file or plan. Only an ONNX file that has been rewritten needs an extra."""
    (PlanLabel.find if _is_plan(path) else check_onnx)(path, contents)


def read_label(path: Path) -> Label:
    """Returns the label of an ONNX file or a plan, after checking the file as `check_export` does."""
    contents = path.read_bytes()
    if _is_plan(path):
        return PlanLabel.find(path, contents).label
    check_onnx(path, contents)
    with needs_extra("export"):
        import onnx

    return Label.read(path, {entry.key: entry.value for entry in onnx.load_from_string(contents).metadata_props})


def _is_plan(path: Path) -> bool:
    return EXPORTS[path.suffix.lower()] == "tensorrt"
