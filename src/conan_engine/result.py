"""What a backend gives, and what the user gets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import Cause, TemplateError
from conan_engine.templates import Array, Integers, Templates


class Weights(Sequence[Array]):
    """One array per template, each a view of `packed` [sum(lengths)], made when it is asked for."""

    def __init__(self, packed: Array, offsets: Integers) -> None:
        self.packed, self.offsets = packed, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: int | slice) -> Array:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[i] for i in place]
        return self.packed[self.offsets[place] : self.offsets[place + 1]]

    def __repr__(self) -> str:
        return f"<weights of {len(self)} templates>"


@dataclass(eq=False, slots=True)
class Result:
    """NumPy arrays, or CUDA tensors where the `cuda` backend was given CUDA tensors."""

    vectors: Array  # [B, D] float32, unit length
    weights: Weights
    fingerprint: int


@dataclass(eq=False, slots=True)
class Outputs:
    """A refused template has a `status` other than 0, and nothing of use in `vectors` and `weights`."""

    vectors: Array  # [B, D]
    weights: Array  # [sum(lengths)], at `Templates.offsets`
    status: NDArray[np.int32]  # [B]

    @classmethod
    def empty(cls, templates: Templates) -> Outputs:
        count, rows = len(templates), int(templates.offsets[-1])
        return cls(np.empty((count, templates.dim), np.float32), np.empty(rows, np.float32), np.empty(count, np.int32))

    def result(self, templates: Templates, fingerprint: int) -> Result:
        refuse_first(self.status)
        return Result(self.vectors, Weights(self.weights, templates.offsets), fingerprint)


def refuse_first(status: NDArray[np.int32]) -> None:
    """Raises for the first template whose status isn't 0."""
    if np.count_nonzero(status):
        index = int(np.flatnonzero(status)[0])
        raise TemplateError(index, Cause(int(status[index])))
