"""How a packed request names rows that the model is to read in the client's own shared memory.

Triton would copy them twice on their way from a registered region to the model. So the request leaves out its first
input, and has the parameter `MAPPED_ROWS` instead.
"""

import re
from typing import NamedTuple, Self

MAPPED_ROWS = "mapped_rows"
REGION_PREFIX = "conan-client-"
_TEXT = re.compile(rf"({REGION_PREFIX}[0-9a-f-]+) (\d+/fd/\d+) (\d+) (\d+) (\d+) (float16|float32)", re.ASCII)


class MappedRows(NamedTuple):
    """Where the [R, D] rows of a request are."""

    region: str  # the name that the file had in /dev/shm, which can't be guessed
    holder: str  # "PID/fd/N", under /proc: a descriptor of that file
    offset: int  # bytes
    rows: int
    dim: int
    dtype: str

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def parse(cls, text: object) -> Self:
        """Reads what `str` wrote, or raises ValueError."""
        if not (found := _TEXT.fullmatch(str(text))):
            raise ValueError
        region, holder, offset, rows, dim, dtype = found.groups()
        return cls(region, holder, int(offset), int(rows), int(dim), dtype)
