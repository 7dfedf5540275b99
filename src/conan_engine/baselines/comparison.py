"""Every method on the same batches, under the same loss and the same rule for stopping."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from conan_engine.baselines.entries import Entry
from conan_engine.baselines.fixed import MeanPooling, MediaPooling
from conan_engine.baselines.mcn import MCN
from conan_engine.baselines.nan import NAN
from conan_engine.baselines.proxy_fusion import ProxyFusion
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation import mean_pooling, media_pooling
from conan_engine.training.corpus import Corpus
from conan_engine.training.geometry import Geometry
from conan_engine.training.loop import find_device, fit
from conan_engine.training.method import Method
from conan_engine.training.packed import PackedCoNAN
from conan_engine.training.settings import Progress, Settings

_UNTRAINED = {"mean": mean_pooling, "ijb": media_pooling}
_BASELINES: dict[str, type[Method]] = {
    "mean": MeanPooling,
    "ijb": MediaPooling,
    "nan": NAN,
    "mcn": MCN,
    "proxyfusion": ProxyFusion,
}


def vectors_by_entry(
    entries: Sequence[Entry],
    data: Dataset,
    test: Dataset,
    val: Dataset | None,
    settings: Settings,
    seeds: int,
    report: Callable[[str, Progress], object],
) -> Iterator[tuple[Entry, NDArray[np.float32]]]:
    """Whatever can be refused is refused before the first batch."""
    find_device(settings.device)
    settings.config(data.dim)
    test = test.with_faces()
    if not test.lengths.any():
        raise InputError("no template has a usable face")
    for number, seeded in enumerate([replace(settings, seed=settings.seed + step) for step in range(seeds)]):
        corpus = Corpus(data, val, seeded.seed, settings.check_extractor)
        if not number:
            corpus.check(test.without_empty(), "test")
        for entry in entries:
            if entry.probe_layer or entry.pooling not in _UNTRAINED:
                name = f"{entry.label}, seed {seeded.seed}"
                yield entry, fit(partial(build, entry), corpus, seeded, partial(report, name)).vectors(test).numpy()
            elif not number:
                yield entry, _UNTRAINED[entry.pooling](test)


def build(entry: Entry, geometry: Geometry, settings: Settings) -> Method:
    if entry.pooling in _BASELINES:
        return _BASELINES[entry.pooling](geometry, settings, probe_layer=entry.probe_layer)
    settings = replace(settings, summary=entry.summary or settings.summary)
    return PackedCoNAN(geometry, settings, settings.config(geometry.dim))
