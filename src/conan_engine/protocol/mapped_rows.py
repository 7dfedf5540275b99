"""How a packed request names rows that the model is to read in the client's own shared memory.

Triton would copy them twice on their way from a registered region to the model. So the request leaves out its first
input, and has the parameter `MAPPED_ROWS` instead. If the rows are on a GPU, the model overwrites them with the vectors
and then the weights, as float32, and leaves those out of its response.
"""

import re
from typing import NamedTuple, Self

MAPPED_ROWS = "mapped_rows"
REGION_PREFIX = "conan-client-"
CUDA_HOLDER = "cuda:"
NAME_BYTES = 256
"""A region on a GPU starts with its name, padded with zeros to this size."""
IDLE_SECONDS = 5
"""The model unmaps a region on a GPU once it has been unused for this long, as nothing tells when its client ends."""
_HOLDER = rf"\d+/fd/\d+|{CUDA_HOLDER}[0-9a-f]{{128}}"
_TEXT = re.compile(rf"({REGION_PREFIX}[0-9a-f-]+) ({_HOLDER}) (\d+) (\d+) (\d+) (float16|float32)", re.ASCII)


class MappedRows(NamedTuple):
    """Where the [R, D] rows of a request are."""

    region: str  # a name that can't be guessed; on the host, the one that its file had in /dev/shm
    holder: str  # "PID/fd/N", a descriptor of that file under /proc; or "cuda:" and an IPC handle in hexadecimal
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


def output_bytes(templates: int, rows: int, dim: int) -> int:
    """Returns the size of the vectors and the weights that replace a request's rows on a GPU."""
    return 4 * (templates * dim + rows)
