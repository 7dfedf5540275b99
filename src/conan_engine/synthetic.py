"""Generates embeddings for the demo and the tests, with the difficulties that CoNAN is made for.

Rows are of mixed quality, false detections resemble each other, and probes are shifted away from the gallery.
"""

import csv
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from conan_engine.files import PathLike, atomic

_TEMPLATES = ("gallery", "probe", "probe")
_MAX_ROWS = {"gallery": 8, "probe": 24}
_MAX_FALSE_SHARE = {"gallery": 0.3, "probe": 0.7}
_MIN_QUALITY = {"gallery": 0.6, "probe": 0.1}


def write_dataset(path: PathLike, *, people: int, dim: int, seed: int) -> None:
    """Writes the matrix `path` (X.npy) and its table X.csv: a gallery template and two probes for each person.

    Files of one `dim` stand for one extractor, and each `seed` gives other people: train on one, evaluate on another.
    """
    extractor = _directions(np.random.default_rng([0, dim]), 3, dim)
    rng = np.random.default_rng([1, seed])
    matrix, lines = [], [("template_id", "subject_id", "role", "is_face")]
    for person, identity in enumerate(_directions(rng, people, dim)):
        subject = f"s{seed}-{person}"
        for number, role in enumerate(_TEMPLATES):
            rows, is_face = _template(rng, identity, role, extractor)
            matrix.append(rows)
            lines += [(f"{subject}-{number}", subject, role, str(int(flag))) for flag in is_face]
    with atomic(path) as matrix_draft, atomic(Path(path).with_suffix(".csv")) as table_draft:
        with matrix_draft.open("wb") as binary:
            np.save(binary, np.concatenate(matrix, dtype=np.float32))
        with table_draft.open("w", newline="", encoding="utf-8") as text:
            csv.writer(text, lineterminator="\n").writerows(lines)


def _template(
    rng: np.random.Generator, identity: NDArray[np.float64], role: str, extractor: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Returns rows [N, D], and which of them [N] show the person. At least one does."""
    blur, clutter, shift = extractor
    length = int(rng.integers(1, _MAX_ROWS[role] + 1))
    is_face = rng.random(length) >= rng.uniform(0, _MAX_FALSE_SHARE[role])
    is_face[rng.integers(length)] = True
    quality = rng.uniform(_MIN_QUALITY[role], 1, (length, 1))
    noise = _directions(rng, length, len(identity))
    faces = quality * identity + (1 - quality) * blur + 0.7 * noise + (0.4 * shift if role == "probe" else 0)
    return np.where(is_face[:, None], faces, 1.5 * clutter + 0.7 * noise), is_face


def _directions(rng: np.random.Generator, count: int, dim: int) -> NDArray[np.float64]:
    """Returns [count, dim]: random vectors of about unit length."""
    return rng.normal(0, dim**-0.5, (count, dim))
