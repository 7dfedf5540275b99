"""How large a call's requests are, and how many it keeps in flight, on each route to a server."""

from math import prod
from typing import NamedTuple

from conan_engine.protocol import CROP_SHAPE

REQUEST_BYTES = 4 << 20
"""Large enough to hide a request's fixed cost, and small enough that sending overlaps with computing."""
SOCKET_BYTES = 8 << 20
"""Larger requests are slower on a socket, as their copies no longer fit in the cache."""
_MIN_REQUESTS = 8
"""A call makes its requests larger, to save their fixed cost, only while it has this many to overlap."""


class Pacing(NamedTuple):
    """The bounds on the bytes of a full request's rows, and how many full requests are in flight to each server."""

    min_bytes: int
    max_bytes: int
    window: int = 3

    def request_bytes(self, call_bytes: int) -> int:
        return min(max(call_bytes // _MIN_REQUESTS, self.min_bytes), self.max_bytes)


GRPC = Pacing(REQUEST_BYTES, SOCKET_BYTES)
HTTP = Pacing(REQUEST_BYTES, SOCKET_BYTES, window=6)
"""Triton reads HTTP slowly, and several requests side by side. With fewer, the model waits for all of them at once."""
HOST_MEMORY = Pacing(REQUEST_BYTES, 16 << 20)
CUDA_MEMORY = Pacing(64 << 20, 128 << 20)
"""Rows on a GPU are quick to copy, so only large requests hide the fixed cost."""
CROPS = Pacing(64 * prod(CROP_SHAPE), 64 * prod(CROP_SHAPE))
"""A crop takes milliseconds, so a few such requests in flight keep a server busy, and are well within a timeout."""
