"""Generated requests that a model accepts."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.errors import InputError
from conan_engine.protocol import self_test_rows

MAX_REQUEST_BYTES = 2 << 30

_TEMPLATES = 1024
_POOL_BYTES = 32 << 20
"""Requests are windows on this much data, so that a call doesn't find its rows in the cache."""
_LONGEST_MIXED = 160


class Accepted(NamedTuple):
    """What a model takes."""

    dim: int
    max_rows: int
    row_norm: tuple[float, float] | None


class Request(NamedTuple):
    rows: NDArray[np.float32]  # [sum(lengths), D]
    lengths: Integers
    roles: NDArray[np.int32]

    def templates(self) -> list[NDArray[np.float32]]:
        return np.split(self.rows, np.cumsum(self.lengths)[:-1])


@dataclass(frozen=True)
class Workload:
    """Requests of `batch` templates. `rows` is "32", a range such as "4-64", or "mixed"."""

    rows: str = "32"
    batch: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        self._bounds()

    def requests(self, accepted: Accepted) -> list[Request]:
        """The requests to send, over and over."""
        (least, most), row_bytes = self._bounds(), 4 * accepted.dim
        if most > accepted.max_rows:
            raise InputError(f"--rows goes up to {most:,}, but the model's limit is {accepted.max_rows:,}")
        if self.batch * most * row_bytes > MAX_REQUEST_BYTES:
            raise InputError(f"a request could pass {MAX_REQUEST_BYTES >> 30} GiB: lower --rows or --batch")
        rng, shape = np.random.default_rng(self.seed), (max(_TEMPLATES // self.batch, 1), self.batch)
        if self.rows == "mixed":
            lengths, roles = mixed_lengths(rng, shape)
        else:
            lengths, roles = rng.integers(least, most + 1, shape), rng.integers(0, 2, shape, np.int32)
        sizes = lengths.sum(1)
        pool = self_test_rows(min(int(sizes.sum()), _POOL_BYTES // row_bytes + 1), accepted.dim, accepted.row_norm)
        if sizes.max() > len(pool):
            pool = np.resize(pool, (sizes.max(), accepted.dim))
        starts = (sizes.cumsum() - sizes) % (len(pool) - sizes + 1)
        windows = [pool[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return list(map(Request, windows, lengths, roles))

    def _bounds(self) -> tuple[int, int]:
        if self.rows == "mixed":
            return 1, _LONGEST_MIXED
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", self.rows)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise InputError(f"--rows must be a count such as 32, a range such as 4-64, or mixed, not {self.rows!r}")
        return int(found[1]), int(found[2] or found[1])


def mixed_lengths(rng: np.random.Generator, shape: int | tuple[int, ...]) -> tuple[Integers, NDArray[np.int32]]:
    """Lengths and roles: a few photos in a gallery template, and a clip in a probe."""
    roles = (rng.random(shape) < 0.54).astype(np.int32)
    lengths = np.where(roles, 1 + rng.geometric(0.31, shape), rng.lognormal(2.9, 0.7, shape))
    return lengths.clip(1, _LONGEST_MIXED).astype(np.int64), roles
