"""From data to a CoNAN checkpoint: afresh, from another checkpoint, or from where a run stopped."""

from __future__ import annotations

from dataclasses import asdict, replace

import numpy as np

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.data.aggregation import require_extractor
from conan_engine.errors import InputError
from conan_engine.files import PathLike
from conan_engine.training.corpus import Corpus
from conan_engine.training.geometry import Geometry
from conan_engine.training.loop import fit
from conan_engine.training.packed import PackedCoNAN
from conan_engine.training.resume import StateFile
from conan_engine.training.scaling import for_scaled_rows, row_norm_bounds
from conan_engine.training.settings import Report, Settings

_MAY_CHANGE_ON_RESUME = ("epochs", "patience", "device", "check_extractor")


def run(
    corpus: Corpus, settings: Settings, report: Report, start: Checkpoint | None, state: PathLike | None, seconds: float
) -> Checkpoint:
    config = settings.config(corpus.data.dim) if start is None else _inherited(start.config, corpus, settings)
    config = replace(config, row_norm=row_norm_bounds(corpus.norms, config.row_norm))
    config = replace(config, row_sketch=config.row_sketch or corpus.row_sketch)

    def build(geometry: Geometry, settings: Settings) -> PackedCoNAN:
        method = PackedCoNAN(geometry, settings, config)
        if start is not None:
            method.start_from(for_scaled_rows(start, 1 / corpus.scale), geometry)
        return method

    file = None
    if state is not None:
        same = {name: str(value) for name, value in asdict(settings).items() if name not in _MAY_CHANGE_ON_RESUME}
        same |= {"summary": str(config.summary), "hidden": str(config.hidden), "data": corpus.digest}
        file = StateFile(state, same | {"starting checkpoint": str(start and start.fingerprint)}, seconds)
    best = fit(build, corpus, settings, report, file).average
    assert isinstance(best, PackedCoNAN)
    return for_scaled_rows(best.to_checkpoint(), corpus.scale)


def _inherited(config: Config, corpus: Corpus, settings: Settings) -> Config:
    if config.dim != corpus.data.dim:
        raise InputError(f"the rows have dimension {corpus.data.dim}, and the checkpoint to start from {config.dim}")
    low, high = config.row_norm or (0, np.inf)
    if not low <= corpus.scale <= high:
        raise InputError(
            f"the rows have a norm of about {corpus.scale:.3g}, and the checkpoint to start from takes {low:g} to "
            f"{high:g}: both must come from one extractor, scaled alike"
        )
    if settings.check_extractor:
        require_extractor(corpus.data, config.row_sketch)
    else:  # the new rows may be another extractor's
        config = replace(config, row_sketch=None)
    return replace(config, extractor=settings.extractor or config.extractor)
