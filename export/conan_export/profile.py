"""The input sizes that a TensorRT plan is built for."""

from __future__ import annotations

from dataclasses import dataclass

from conan_engine import protocol
from conan_engine.errors import InputError

MAX_PLAN_ROWS = 3840
"""The most that TensorRT's TopK sorts."""

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Profile:
    """A plan takes every batch of 1..`max_batch` templates of 1..`max_rows` rows, and is tuned for the typical one."""

    max_batch: int = 64
    max_rows: int = 256
    typical_batch: int | None = None  # None: max_batch
    typical_rows: int | None = None  # None: 32, or max_rows if that is less

    def __post_init__(self) -> None:
        if self.max_batch < 1:
            raise InputError(f"a plan's largest batch must be at least 1, not {self.max_batch}")
        if not 1 <= self.max_rows <= MAX_PLAN_ROWS:
            raise InputError(f"a plan's largest template has 1 to {MAX_PLAN_ROWS:,} rows, not {self.max_rows:,}")
        for name, typical, most in zip(("batch", "rows"), self.typical, (self.max_batch, self.max_rows), strict=True):
            if not 1 <= typical <= most:
                raise InputError(f"the typical {name} must be within the profile's 1..{most:,}, not {typical:,}")

    @property
    def typical(self) -> tuple[int, int]:
        """(B, N)."""
        return (
            self.max_batch if self.typical_batch is None else self.typical_batch,
            min(32, self.max_rows) if self.typical_rows is None else self.typical_rows,
        )

    def shapes(self, dim: int) -> dict[str, list[Shape]]:
        """Each input's smallest, typical and largest shape."""
        corners = ((1, 1), self.typical, (self.max_batch, self.max_rows))
        return {
            port.name: [port.full_shape(batch, rows, dim) for batch, rows in corners] for port in protocol.PADDED.inputs
        }
