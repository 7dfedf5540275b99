"""Describes a model's versions in the one config that they share, from which clients read their `Limits`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from conan_engine.backends.labels import Label, read_label
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import ConanError, UnavailableError
from conan_engine.protocol.limits import ROWS_PREFIX, TAILS_PREFIX
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_export.repository.config import NATIVE_FILES, ModelConfig, parameter, set_parameters

Model = Checkpoint | Label


def read_model(version: Path) -> Model | None:
    """Returns a version's checkpoint or its graph's label, or None if no reader for its file is installed."""
    if (version / CHECKPOINT_FILE).is_file():
        return Checkpoint.load(version / CHECKPOINT_FILE)
    graphs = [version / name for name in NATIVE_FILES.values() if (version / name).is_file()]
    with suppress(UnavailableError):
        return read_label(graphs[0]) if graphs else None
    return None


def readable_models(versions: Iterable[Path]) -> Iterator[Model]:
    """Yields the models of these versions. It skips a damaged one, which must not block the export that replaces it."""
    for version in versions:
        with suppress(ConanError):
            if model := read_model(version):
                yield model


def describe_versions(config: ModelConfig, latest: Model, others: Iterable[Model] = ()) -> None:
    """Sets the parameters that tell clients which rows each version expects, and its non-mated tails.

    The plain parameters describe `latest`. A version that expects other rows has its own description under its
    fingerprint, as it may answer a pinned client, or every client after a rollback that leaves the config as it is.
    """
    rows = _expected_rows(latest.config)
    if isinstance(latest, Label) and rows["row_norm"] == parameter(config, "row_norm"):
        # A large model's plan has no room for the sketch, so keep the one that its export wrote.
        rows["row_sketch"] = rows["row_sketch"] or parameter(config, "row_sketch") or None
    parameters = dict.fromkeys(key for key in config.parameters if key.startswith((ROWS_PREFIX, TAILS_PREFIX))) | rows
    for model in (latest, *others):
        if tails := model.config.non_mated_tails:
            parameters[f"{TAILS_PREFIX}{model.fingerprint}"] = ",".join(map(repr, tails))
        if model.fingerprint != latest.fingerprint and (own := _expected_rows(model.config)) != rows:
            parameters[f"{ROWS_PREFIX}{model.fingerprint}"] = json.dumps(own)
    set_parameters(config, parameters)


def _expected_rows(model: Config) -> dict[str, str | None]:
    return {
        "row_norm": ",".join(map(repr, model.row_norm)) if model.row_norm else None,
        "row_sketch": model.row_sketch,
        "extractor_hash": model.extractor_hash,
    }
