"""Tells `match`'s photos and videos from its data files, and checks the face models that are to embed them."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from conan_cli.options.aggregator import AggregatorOptions
from conan_cli.options.data import DataOptions
from conan_cli.options.faces import Detection
from conan_engine.errors import InputError, MissingModelError
from conan_faces.suffixes import PHOTO_SUFFIXES, VIDEO_SUFFIXES

if TYPE_CHECKING:
    from conan_engine.data import Dataset
    from conan_faces import FaceModels
    from conan_faces.origins import Origins

_SUFFIXES = PHOTO_SUFFIXES | VIDEO_SUFFIXES


def find_media(paths: list[Path], detection: Detection, model: Path | None) -> dict[Path, list[Path]]:
    """Returns the paths that are to be embedded, each with its photos and videos.

    A folder that also has templates' arrays is embedded only if the face models' options are given. If another input
    accounts for those options, and the arrays are more than a stray one, the folder is refused as ambiguous.
    """
    from conan_engine.data.folders import files_in

    media = {path: [one for one in files_in(path, _SUFFIXES) if one.suffix.lower() in _SUFFIXES] for path in paths}
    arrays = {path: list(islice(_template_files(path, model), 2)) for path in paths if media[path] and path.is_dir()}
    media = {path: found for path, found in media.items() if found and (detection.is_given() or not arrays.get(path))}
    in_doubt = [path for path in media if len(arrays.get(path, ())) > 1]
    if 0 < len(in_doubt) < len(media):
        path = in_doubt[0]
        raise InputError(
            f"{path}: it holds both arrays ({arrays[path][0]}, ...) and photos or videos ({media[path][0]}, ...), so "
            "either could be meant: give the file that `aggregate` makes of the arrays, or `embed` of the others"
        )
    if detection.is_given() and not media:
        raise InputError("the face models' options go with photos or video, and no input is either")
    return media


def _template_files(folder: Path, model: Path | None) -> Iterator[Path]:
    """Yields a folder's array files, except the model and the outputs of `embed` and `aggregate`."""
    from conan_engine.data.folders import files_in
    from conan_engine.data.table_files import open_arrays

    for file in files_in(folder):
        is_vectors = file.suffix == ".npz" and "fingerprint" in open_arrays(file)
        if not (is_vectors or _own_table(file) or (model and file.resolve() == model.resolve())):
            yield file


def face_models(detection: Detection, aggregator: AggregatorOptions, hashes: dict[str, str | None]) -> "FaceModels":
    """Loads the face models, and checks the recogniser against the model and against the data files' `hashes`."""
    from conan_engine.data.extractor import require_one_extractor

    if not aggregator.is_given():
        raise MissingModelError("photos and video need either --model or --url")
    models, expected = detection.load(), aggregator.expected_rows()
    if (dim := models.recogniser.dim) != expected.dim:
        raise InputError(f"the recogniser gives rows of D = {dim}, but the model takes D = {expected.dim}")
    if aggregator.check_extractor:
        own = {"the recogniser": models.recogniser.file.hash, "the model's training rows": expected.extractor_hash}
        require_one_extractor(own | hashes)
    return models


def is_from_embed(dataset: "Dataset") -> bool:
    """Returns whether rows or vectors come from `embed`, going by the form of their extractor's hash."""
    from conan_faces.columns import HASH_PATTERN

    return bool(HASH_PATTERN.fullmatch(dataset.extractor_hash or ""))


def origins_of(data: Path, reading: DataOptions) -> "Origins | None":
    """Returns where a data file's rows came from, if `embed` wrote its table."""
    if not (table := _own_table(data, reading.table)):
        return None
    from conan_faces.origins import Origins

    return Origins(table)


def _own_table(data: Path, table: Path | None = None) -> Path | None:
    from conan_faces.columns import is_own_table, table_of

    return table if data.suffix == ".npy" and is_own_table(table := table or table_of(data)) else None
