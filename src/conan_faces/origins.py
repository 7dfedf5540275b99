"""Reads where the rows of one of `embed`'s data files came from. It imports no decoder."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas

from conan_engine.arguments import Integers
from conan_engine.data.ids import ESCAPED_COLUMN, unescaped
from conan_engine.errors import InputError
from conan_faces.columns import LANDMARK_COLUMNS


class Origins:
    """Each row's file with its size, frame, time, face width and landmarks. A photo's frame and time are NaN."""

    def __init__(self, table: Path) -> None:
        types = {"path": "category", ESCAPED_COLUMN: "category"}
        types |= dict.fromkeys(["bytes", "frame", "time"], "f8")
        types |= dict.fromkeys(["left", "right", *LANDMARK_COLUMNS], "f4")
        try:
            lines = pandas.read_csv(table, usecols=list(types), dtype=types, index_col=False)
        except ValueError as error:
            raise InputError(f"{table}: a size, a frame, a time, a box or a landmark isn't a number: {error}") from None
        self.folder, self.paths = table.parent.resolve(), lines["path"]
        if (lines[ESCAPED_COLUMN] == "yes").any():
            self.paths = self.paths.map(unescaped, na_action="ignore")
        self.sizes, self.frames, self.times = (lines[name].to_numpy() for name in ("bytes", "frame", "time"))
        self.widths = (lines["right"] - lines["left"]).to_numpy()
        self.landmarks = lines[LANDMARK_COLUMNS].to_numpy().reshape(-1, 5, 2)

    def span(self, rows: Integers) -> dict[str, Any]:
        """Returns the times of a track's first and last rows, in seconds, and their number. Photos have no times."""
        if not len(rows) or np.isnan(times := self.times[rows]).any():
            return {"start": None, "end": None, "frames": None}
        return {"start": float(times.min()), "end": float(times.max()), "frames": len(rows)}
