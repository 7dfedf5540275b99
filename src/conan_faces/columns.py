"""The columns of the table that `embed` writes, by which such a table can be recognised. It imports no decoder."""

import re
from pathlib import Path

from conan_engine.data.ids import ESCAPED_COLUMN

HASH_PATTERN = re.compile("sha256-[0-9a-f]{16}")
"""The form of `extractor_hash` in such a table."""

LANDMARK_COLUMNS = [f"{axis}{number}" for number in range(1, 6) for axis in "xy"]
COLUMNS = [
    *["template_id", "subject_id", "role", "media_id", "path", "bytes", "status", "frame"],
    *["time", "score", "left", "top", "right", "bottom", *LANDMARK_COLUMNS],
    *["extractor_hash", ESCAPED_COLUMN],
]


def table_of(matrix: Path) -> Path:
    """Returns the path of a matrix's table."""
    return matrix.with_suffix(".csv")


def is_own_table(table: Path) -> bool:
    """Returns whether a file starts with these columns."""
    if not table.is_file():
        return False
    with table.open("rb") as file:
        return file.readline(4096).rstrip() == ",".join(COLUMNS).encode()
