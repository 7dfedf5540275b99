"""Writes the .npz file of finished vectors that `aggregate` gives."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES
from conan_engine.data.dataset import Dataset
from conan_engine.data.scratch import row_spans


def write_vectors(path: Path, dataset: Dataset, vectors: NDArray[Any], weights: NDArray[Any], fingerprint: int) -> None:
    """Writes as `numpy.savez` does. Ids become fixed-width text a block at a time, as one long id widens them all."""
    numbers = {"vectors": vectors, "fingerprint": np.array(fingerprint, np.int64), "weights": weights}
    texts = {"template_id": dataset.template_ids, "role": np.array(ROLES)[dataset.roles]}
    if dataset.subject_ids is not None:
        texts["subject_id"] = dataset.subject_ids
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in numbers.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
        for name, ids in texts.items():
            width = max(1, *map(len, ids.tolist()))
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": f"<U{width}", "fortran_order": False, "shape": ids.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for span in row_spans(len(ids), width):
                    member.write(ids[span].astype(f"<U{width}").tobytes())
