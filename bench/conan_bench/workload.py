"""Generates requests that a model accepts, for this load generator or for NVIDIA's perf_analyzer."""

import base64
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers
from conan_engine.errors import InputError, Setting
from conan_engine.protocol import self_test_rows

_TEMPLATES = 1024
_MAX_MIXED_ROWS = 160
_MAX_REQUEST_BYTES = 2 << 30
_POOL_BYTES = 32 << 20  # requests are slices of this much data, so that a call doesn't find its rows in the cache
_PERF_TEMPLATES = 256
_PERF_BYTES = 16 << 20


class Request(NamedTuple):
    """The arguments of one `aggregate` call."""

    rows: NDArray[np.floating[Any]]  # [sum(lengths), D]
    lengths: Integers
    roles: NDArray[np.int32]
    ids: NDArray[Any] | None = None  # of the templates, if they are from a data file

    def templates(self) -> list[NDArray[np.floating[Any]]]:
        return np.split(self.rows, np.cumsum(self.lengths)[:-1])


@dataclass(frozen=True)
class Workload:
    """Requests of `batch` templates each. `rows` is a count such as "32", a range such as "4-64", or "mixed"."""

    rows: str = "32"
    batch: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        self._length_range()

    def requests(self, dim: int, max_rows: int, row_norm: tuple[float, float] | None) -> list[Request]:
        """Returns the requests that senders cycle through, for a model with this dimension and these limits."""
        shortest, longest = self._length_range()
        if longest > max_rows:
            raise InputError(f"a template could have {longest:,} rows, but the limit is {max_rows:,}", Setting("rows"))
        check_request_bytes(self.batch * longest * 4 * dim, Setting("rows"))
        rng = np.random.default_rng(self.seed)
        shape = max(_TEMPLATES // self.batch, 1), self.batch
        if self.rows == "mixed":
            lengths, roles = mixed_lengths(rng, shape)
        else:
            lengths = rng.integers(shortest, longest + 1, shape)
            roles = rng.integers(0, 2, shape, np.int32)
        sizes = lengths.sum(1)
        pool = self_test_rows(min(int(sizes.sum()), _POOL_BYTES // (4 * dim) + 1), dim, row_norm)
        if sizes.max() > len(pool):
            pool = np.resize(pool, (sizes.max(), dim))
        starts = (sizes.cumsum() - sizes) % (len(pool) - sizes + 1)
        slices = [pool[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return list(map(Request, slices, lengths, roles))

    def describe(self) -> dict[str, Any]:
        """Returns what a report says about the workload."""
        return {"rows": self.rows, "batch": self.batch, "seed": self.seed, "data": None, "dtype": "float32"}

    def _length_range(self) -> tuple[int, int]:
        if self.rows == "mixed":
            return 1, _MAX_MIXED_ROWS
        found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", self.rows)
        if not found or not 1 <= int(found[1]) <= int(found[2] or found[1]):
            raise InputError(f"{self.rows!r} isn't a count such as 32, a range such as 4-64, or mixed", Setting("rows"))
        return int(found[1]), int(found[2] or found[1])


def check_request_bytes(size: float, *settings: Setting) -> None:
    """Refuses a request of `size` bytes if that is too many. `settings` reduce it, as does the batch size."""
    if size > _MAX_REQUEST_BYTES:
        raise InputError(f"a request could pass {_MAX_REQUEST_BYTES >> 30} GiB", *settings, Setting("batch"))


def mixed_lengths(rng: np.random.Generator, shape: int | tuple[int, ...]) -> tuple[Integers, NDArray[np.int32]]:
    """Returns random lengths and roles: a gallery template has a few photos, and a probe has the frames of a clip."""
    roles = (rng.random(shape) < 0.54).astype(np.int32)
    lengths = np.where(roles, 1 + rng.geometric(0.31, shape), rng.lognormal(2.9, 0.7, shape))
    return lengths.clip(1, _MAX_MIXED_ROWS).astype(np.int64), roles


def write_perf_input(requests: Sequence[Request], widths: Sequence[int], path: Path) -> int:
    """Writes the first templates for perf_analyzer, padded to one of `widths` if any fits, and returns their count."""
    templates = [(rows, int(role)) for one in requests for rows, role in zip(one.templates(), one.roles, strict=True)]
    longest = max((rows for rows, _ in templates), key=len)
    entries = []
    for rows, role in templates[: min(_PERF_TEMPLATES, max(_PERF_BYTES // (4 * longest.size), 1))]:
        # perf_analyzer makes a batch of consecutive entries, which must have one shape.
        needed = len(longest if len(requests[0].lengths) > 1 else rows)
        width = next((width for width in widths if width >= needed), needed)
        padded = np.pad(rows.astype(np.float32), [(0, width - len(rows)), (0, 0)])
        embeddings = {"content": {"b64": base64.b64encode(padded.tobytes()).decode()}, "shape": padded.shape}
        entries.append({"embeddings": embeddings, "lengths": [len(rows)], "role": [role]})
    path.write_text(json.dumps({"data": entries}), encoding="ascii")
    return len(entries)
