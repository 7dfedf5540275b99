"""The data file that `embed` writes: a matrix, and a table that says where each row came from."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

import numpy as np

from conan_engine.data.ids import spreadsheet_safe
from conan_engine.errors import InputError
from conan_engine.files import atomic
from conan_faces.columns import COLUMNS, is_own_table, table_of
from conan_faces.faces import Embedded, unmeasured
from conan_faces.sources import Source
from conan_faces.summary import Status


class Label(NamedTuple):
    """What the lines of one photo or one track have in common."""

    template_id: str
    subject_id: str
    role: str
    media_id: str
    source: Source | None
    status: Status = Status.OK


class DataWriter:
    """Appends rows to an open matrix, and their lines to its table. Paths are written relative to `folder`."""

    def __init__(self, matrix: BinaryIO, table: TextIO, folder: Path, dim: int, hash: str, exact_ids: bool) -> None:
        self._matrix, self._lines, self._folder, self._dim = matrix, csv.writer(table), folder, dim
        self._constants = hash, "no" if exact_ids else "yes"
        self._cell = str if exact_ids else spreadsheet_safe
        self.rows = self.faces = 0
        self.has_marked_ids = False  # whether an id got an apostrophe
        self._lines.writerow(COLUMNS)
        self.write_header()

    def add(self, label: Label, found: Embedded | None = None) -> None:
        """Appends a line for each face, or if there is none, one line with a row of NaN."""
        if found and len(found.faces):
            faces, rows, _ = found
            self.faces += len(faces)
        else:
            faces, rows = unmeasured(1), np.full((1, self._dim), np.nan)
        file: Sequence[object] = "", ""
        if label.source:
            file = self._cell(f"./{os.path.relpath(label.source.path, self._folder)}"), label.source.size
        names = list(map(self._cell, label[:4]))
        self.has_marked_ids |= names[0] != label.template_id
        numbers = np.column_stack([faces["time"], faces["score"], faces["box"], faces["landmarks"].reshape(-1, 10)])
        for frame, measures in zip(faces["image"].tolist(), numbers.round(3).tolist(), strict=True):
            cells = ["" if number != number else number for number in measures]
            line = [*names, *file, label.status, "" if cells[0] == "" else frame, *cells, *self._constants]
            self._lines.writerow(line)
        self._matrix.write(rows.astype("<f4").tobytes())
        self.rows += len(rows)

    def write_header(self) -> None:
        """Writes the number of rows so far. NumPy pads a header so that this number can grow in place."""
        self._matrix.seek(0)
        header = {"descr": "<f4", "fortran_order": False, "shape": (self.rows, self._dim)}
        np.lib.format.write_array_header_1_0(self._matrix, header)


@contextmanager
def write_data(output: Path, dim: int, extractor_hash: str, exact_ids: bool) -> Iterator[DataWriter]:
    """Yields a writer of the matrix `output` and the table beside it. They appear only if the block succeeds."""
    with (
        atomic(table_of(output)) as table_draft,
        atomic(output) as matrix_draft,
        table_draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as table,
        matrix_draft.open("wb") as matrix,
    ):
        yield (writer := DataWriter(matrix, table, output.parent.resolve(), dim, extractor_hash, exact_ids))
        writer.write_header()


def check_data_name(output: Path) -> None:
    """Refuses a name that the other commands couldn't read, or whose table would replace some other file."""
    if output.suffix != ".npy":
        raise InputError(f"can't write {output}: its name must end in .npy, and its table goes beside it as .csv")
    if (table := table_of(output)).exists() and not is_own_table(table):
        raise InputError(f"can't write {output}: its table would replace {table}, which holds something else")
