"""The options that set `match`'s threshold, and the reading of its files as vectors of one checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from conan_cli.options.groups import panel
from conan_cli.options.media import is_from_embed
from conan_cli.options.source import Source
from conan_engine.errors import InputError, Setting

if TYPE_CHECKING:
    from conan_engine.data import Dataset

_option = panel("Answering 'no match'", show_default=False)


@dataclass(frozen=True)
class Thresholding:
    """A threshold, or the rate and the strangers from which to set one."""

    threshold: Annotated[float | None, _option("List only matches with at least this score.", metavar="COSINE")] = None
    fpir: Annotated[
        float | None, _option("Set the threshold that gives this share of strangers a match.", metavar="RATE")
    ] = None
    strangers: Annotated[
        Path | None, _option("For --fpir: probes of people who aren't enrolled, in the form of PROBES.", metavar="DATA")
    ] = None
    strangers_table: Annotated[Path | None, _option("As --table, for --strangers.", metavar="FILE")] = None

    def __post_init__(self) -> None:
        from conan_engine.matching.calibration import check_fpir
        from conan_engine.matching.top_k import check_threshold

        if self.threshold is not None and self.fpir is not None:
            raise InputError("give either --threshold or --fpir, not both")
        if (self.fpir is None) != (self.strangers is None):
            raise InputError("--fpir and --strangers go together: the threshold is set from people who aren't enrolled")
        if self.strangers_table and not self.strangers:
            raise InputError("--strangers-table goes with --strangers")
        check_threshold(self.threshold)
        if self.fpir is not None:
            check_fpir(self.fpir)


def as_vectors(
    parts: list[tuple[Path, "Dataset"]], source: Source, model: Path | None, by_media: bool
) -> list["Dataset"]:
    """Returns each file's templates with one vector each. Embeddings are aggregated, if there is a model or a server.

    The files must be of one extractor, and the model must have the fingerprint of every vectors file. Both are checked
    before any work is done.
    """
    from conan_engine.data.extractor import require_one_extractor
    from conan_engine.evaluation.vectors import require_vectors

    if source.check_extractor:
        require_one_extractor({str(path): part.extractor_hash for path, part in parts})
    if not source.is_given(model):
        for path, part in parts:
            require_vectors(part, path, Setting("model"), Setting("url"))
        return [part for _, part in parts]

    known = {str(path): part.fingerprint for path, part in parts if part.fingerprint is not None}
    if known:
        _require_fingerprint(known, _fingerprint(source, model), source, model)
    stored = []
    for path, part in parts:
        if part.fingerprint is None:
            part = _aggregated(part, source, model, by_media)
            _require_fingerprint(known, part.fingerprint, source, model)  # a server may have changed its model
            known[f"{path}, aggregated just now,"] = part.fingerprint or 0
        require_vectors(part, path)
        stored.append(part)
    return stored


def _fingerprint(source: Source, model: Path | None) -> int:
    if model:
        return source.loaded_engine(model).fingerprint
    with source.connect() as client:
        return client.aggregate([], role="probe").fingerprint


def _require_fingerprint(known: dict[str, int], found: int | None, source: Source, model: Path | None) -> None:
    for name, fingerprint in known.items():
        if fingerprint != found:
            can_pin = source.url and len(set(known.values())) == 1
            raise InputError(
                f"vectors from different checkpoints can't be compared: {name} has the fingerprint {fingerprint}, "
                f"and {model or f'the model at {source.url}'} has {found}; aggregate every file with one model",
                *([Setting("fingerprint", fingerprint)] if can_pin else []),
            )


def _aggregated(dataset: "Dataset", source: Source, model: Path | None, by_media: bool) -> "Dataset":
    """Returns the same templates, each with its vector as its one row. `by_media` applies to gallery templates."""
    import numpy as np

    from conan_engine.data.scratch import scratch_matrix

    out = scratch_matrix(len(dataset), dataset.dim)
    by_media = by_media and len(dataset.with_role("gallery")) > 0
    if is_from_embed(dataset) and not dataset.roles.any() and not dataset.with_faces().lengths.any():
        out[:], fingerprint = 0, _fingerprint(source, model)  # such as a video that shows nobody
    else:
        _, _, fingerprint = source.aggregate(model, dataset, by_media=by_media, keep_misses=True, out=out)
    rows = np.arange(len(dataset))
    return replace(
        dataset, matrix=out, row_indices=rows, lengths=np.ones_like(rows), media=None, fingerprint=fingerprint
    )
