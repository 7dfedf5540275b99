"""Writes matches as one HTML page, with each probe's most and least weighted crops beside those of its match."""

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from conan_engine.arguments import Floats, Integers
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.pages import write_page
from conan_faces.alignment import align
from conan_faces.frames import Video
from conan_faces.images import read_photo
from conan_faces.origins import Origins
from conan_faces.recogniser import Pixels

MAX_PROBES = 500
_CROPS = 3


class Side(NamedTuple):
    """The probes or the gallery. Without `origins`, it has no crops to show."""

    dataset: Dataset
    origins: Origins | None


class _Crop(NamedTuple):
    weight: float
    time: float | None
    jpeg: str | None  # in base64


def write_report(
    path: Path,
    results: Sequence[Mapping[str, Any]],
    probes: Side,
    gallery: Side,
    weigh: Callable[[Dataset], Floats],
    facts: Mapping[str, object],
) -> None:
    """Writes the page. `results` has each probe's entry of the JSON output, and `weigh` gives a dataset's weights."""
    shown = sorted(range(len(results)), key=lambda index: not results[index]["matches"])[:MAX_PROBES]
    index_of = {name: index for index, name in enumerate(gallery.dataset.template_ids.tolist())}
    matched = {i: index_of[results[i]["matches"][0]["gallery_id"]] for i in shown if results[i]["matches"]}
    own, enrolled = _crops(probes, shown, weigh), _crops(gallery, sorted(set(matched.values())), weigh)
    lines = [{**results[i], "crops": own.get(i, []), "enrolled": enrolled.get(matched.get(i, -1), [])} for i in shown]
    write_page(
        path, __package__, "report.html", {"clock": _clock}, lines=lines, total=len(results), facts=facts, count=_CROPS
    )


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(10 * seconds), 600)
    return f"{minutes // 60}:{minutes % 60:02}:{tenths / 10:04.1f}"


def _crops(side: Side, indices: Sequence[int], weigh: Callable[[Dataset], Floats]) -> dict[int, list[_Crop]]:
    """Returns the most and the least weighted crops of each of these templates, by falling weight."""
    if side.origins is None or not indices:
        return {}
    part = side.dataset.select(np.array(indices)).with_faces()
    if not part.lengths.any():
        return {}
    weights, chosen = weigh(part), {}
    for position, index in enumerate(indices):
        rows = sorted(part.rows_of(position).tolist(), key=lambda row: -weights[row])
        chosen[index] = rows[:_CROPS] + rows[_CROPS:][-_CROPS:]
    jpegs = {
        row: base64.b64encode(cv2.imencode(".jpg", crop[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1].data).decode()
        for row, crop in _cut_out(side.origins, {row for rows in chosen.values() for row in rows})
    }
    times = side.origins.times
    return {
        index: [_Crop(weights[row], None if np.isnan(times[row]) else times[row], jpegs.get(row)) for row in rows]
        for index, rows in chosen.items()
    }


def _cut_out(origins: Origins, rows: set[int]) -> Iterator[tuple[int, Pixels]]:
    """Yields each row with its crop, unless its file has changed size or can't be read. Each file is decoded once."""
    paths = origins.paths.iloc[[row for row in rows if np.isfinite(origins.landmarks[row]).all()]]
    for name, group in paths.groupby(paths, observed=True):
        own, path = group.index.to_numpy(), origins.folder / name
        if not path.is_file() or path.stat().st_size != origins.sizes[own[0]]:
            continue
        with suppress(InputError):
            for image, shown in _images(path, own, origins.frames[own]):
                yield from zip(shown.tolist(), align(image, origins.landmarks[shown]), strict=True)


def _images(path: Path, rows: Integers, frames: Floats) -> Iterator[tuple[Pixels, Integers]]:
    """Yields each of a file's images that holds some of the rows, with those rows."""
    if np.isnan(frames).any():
        yield read_photo(path)[0], rows
        return
    for frame in Video(path).frames():
        if frame.number in frames:
            yield frame.pixels(), rows[frames == frame.number]
        if frame.number >= frames.max():
            return
