"""Describes a model's versions in the one config that they share, from which clients read their `Limits`."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from conan_engine.backends.labels import Label, read_label
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import ConanError, UnavailableError
from conan_engine.protocol.limits import ROWS_PREFIX, TAILS_PREFIX
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_export.repository.config import NATIVE_FILES, ModelConfig, parameter, set_parameters


class ModelInfo(NamedTuple):
    """A version's model without its weights, so that those of many versions fit in memory."""

    config: Config
    fingerprint: int
    label: Label | None = None  # if it is a graph


def read_model(version: Path) -> ModelInfo | None:
    """Reads a version's checkpoint or its graph's label. Returns None if no reader for its file is installed."""
    if (version / CHECKPOINT_FILE).is_file():
        checkpoint = Checkpoint.load(version / CHECKPOINT_FILE)
        return ModelInfo(checkpoint.config, checkpoint.fingerprint)
    if graphs := [version / name for name in NATIVE_FILES.values() if (version / name).is_file()]:
        with suppress(UnavailableError):
            label = read_label(graphs[0])
            return ModelInfo(label.config, label.fingerprint, label)
    return None


def readable_models(versions: Iterable[Path]) -> dict[int, ModelInfo]:
    """Returns the models of these versions by number. A damaged one is skipped, so that it can be replaced."""
    models = {}
    for version in versions:
        with suppress(ConanError):
            if model := read_model(version):
                models[int(version.name)] = model
    return models


def describe_versions(config: ModelConfig, models: Mapping[int, ModelInfo]) -> None:
    """Sets the parameters that tell clients which rows each version expects, and its non-mated tails.

    The plain parameters describe the highest version. One that expects other rows has a parameter of its own, as it may
    answer a pinned client, or every client after a rollback that leaves the config as it is.
    """
    rows = {number: _expected_rows(model.config) for number, model in models.items()}
    for number, own in rows.items():
        if models[number].label and not own["row_sketch"]:  # a large model's plan has no room for it
            own["row_sketch"] = _exported_sketch(config, number, own["row_norm"])
    plain = rows[max(rows)]
    parameters = dict.fromkeys(key for key in config.parameters if key.startswith((ROWS_PREFIX, TAILS_PREFIX))) | plain
    for number, model in models.items():
        if tails := model.config.non_mated_tails:
            parameters[f"{TAILS_PREFIX}{model.fingerprint}"] = ",".join(map(repr, tails))
        if rows[number] != plain:
            parameters[f"{ROWS_PREFIX}{number}"] = json.dumps(rows[number])
    set_parameters(config, parameters)


def _exported_sketch(config: ModelConfig, version: int, row_norm: str | None) -> str | None:
    """Returns the sketch that the config has for a version, unless the row norm shows that it is another model's."""
    rows = {key: parameter(config, key) or None for key in ("row_norm", "row_sketch")}
    rows |= json.loads(parameter(config, f"{ROWS_PREFIX}{version}") or "{}")
    return rows["row_sketch"] if rows["row_norm"] == row_norm else None


def _expected_rows(model: Config) -> dict[str, str | None]:
    return {
        "row_norm": ",".join(map(repr, model.row_norm)) if model.row_norm else None,
        "row_sketch": model.row_sketch,
        "extractor_hash": model.extractor_hash,
    }
