"""The input sizes that a TensorRT plan is built for."""

from dataclasses import dataclass

from conan_engine.errors import InputError
from conan_engine.protocol import PADDED

MAX_PLAN_ROWS = 3840
"""The largest K of TensorRT's TopK, with which the graph sorts."""


@dataclass(frozen=True)
class Profile:
    """A TensorRT optimisation profile: the largest batch and template that a plan takes, and those it is tuned for."""

    max_batch: int = 64
    max_rows: int = 256
    typical_batch: int | None = None  # None: max_batch
    typical_rows: int | None = None  # None: 32, or max_rows if that is less

    def __post_init__(self) -> None:
        if self.max_batch < 1:
            raise InputError(f"a plan's largest batch must be at least 1, not {self.max_batch}")
        if not 1 <= self.max_rows <= MAX_PLAN_ROWS:
            raise InputError(f"a plan's largest template has 1 to {MAX_PLAN_ROWS:,} rows, not {self.max_rows:,}")
        for name, typical, largest in zip(
            ("batch", "rows"), self.typical, (self.max_batch, self.max_rows), strict=True
        ):
            if not 1 <= typical <= largest:
                raise InputError(f"the typical {name} must be within the profile's 1..{largest:,}, not {typical:,}")

    @property
    def typical(self) -> tuple[int, int]:
        """The batch size and the template size that the plan is tuned for."""
        return (
            self.max_batch if self.typical_batch is None else self.typical_batch,
            min(32, self.max_rows) if self.typical_rows is None else self.typical_rows,
        )

    def shapes(self, dim: int) -> dict[str, list[tuple[int, ...]]]:
        """Returns each input's smallest, typical and largest shape."""
        corners = ((1, 1), self.typical, (self.max_batch, self.max_rows))
        return {spec.name: [spec.full_shape(batch, rows, dim) for batch, rows in corners] for spec in PADDED.inputs}
