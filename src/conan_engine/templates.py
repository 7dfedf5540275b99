"""The templates of one call: checked once for shape, then read in chunks in the layout that a backend wants.

Values are checked by the backends, which read them anyway. Rows become float32 here, and are never rounded again.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ArgumentChecker, Array, Integers, Role, is_one_array, row_mask
from conan_engine.errors import Cause, InputError, TemplateError
from conan_kernels.status import MIN_NORM

MAX_ROWS = 1 << 20
_HALF = np.dtype(np.float16)


@dataclass(frozen=True, eq=False)
class Malformed:
    """The templates of a call with `strict=False` that were refused for their form, and so reach no backend."""

    errors: dict[int, TemplateError]  # by index in the call
    lengths: Integers  # of all the call's templates; 0 where the rows can't be counted
    kept: Integers  # the indices of the other templates


@dataclass(eq=False)
class Templates:
    """A batch of templates whose form has been checked.

    `source` is a list of [N, D] arrays, one padded [B, N, D] array, or one packed [sum(lengths), D] array.
    Its arrays are NumPy arrays, or else all tensors on the GPU `device`.
    """

    source: list[Array] | Array
    lengths: Integers
    roles: NDArray[np.int32]
    dim: int
    device: Any = None
    malformed: Malformed | None = None
    longest: int = field(init=False)
    offsets: Integers = field(init=False)
    """[B + 1]: where each template starts when the rows are packed. The weights have this layout."""

    def __post_init__(self) -> None:
        lengths = self.lengths
        if len(lengths) == 1:  # the code below would be a tenth of a short call
            self.longest = lengths.item()
            self.offsets = np.array((0, self.longest))
            return
        self.longest = lengths.item(lengths.argmax()) if len(lengths) else 0
        self.offsets = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(lengths, out=self.offsets[1:])

    @classmethod
    def read(
        cls,
        templates: Any,
        lengths: Any,
        role: Role,
        dim: int | None,
        max_rows: int = MAX_ROWS,
        *,
        strict: bool = True,
        refuse_gradients: bool = False,
    ) -> Templates:
        """Checks what a user passed. With `dim` None, the first template sets the dimension.

        Unless `strict`, a malformed template doesn't raise. It is left out, and noted in `malformed`.
        """
        checker = ArgumentChecker(strict, refuse_gradients)
        if is_one_array(templates):
            source, counts, dim, device = checker.read_array(templates, lengths, dim)
        elif lengths is None:
            source, counts, dim, device = checker.read_list(templates, dim)
        else:
            raise InputError("lengths goes with one padded or packed array, not with a list of templates")
        checked = cls(source, counts, checker.read_roles(role, len(counts)), dim, device)
        if checked.longest > max_rows:
            for index in np.flatnonzero(counts > max_rows).tolist():
                checker.refuse(index, Cause.TOO_LONG, f"{counts[index]:,} rows, and the limit is {max_rows:,}")
        return checked.without(checker.errors) if checker.errors else checked

    def without(self, errors: dict[int, TemplateError]) -> Templates:
        """Returns the templates that have no error, with the others noted in `malformed`."""
        kept = np.delete(np.arange(len(self)), list(errors))
        others, malformed = [self[index] for index in kept.tolist()], Malformed(errors, self.lengths, kept)
        return Templates(others, self.lengths[kept], self.roles[kept], self.dim, self.device, malformed)

    @staticmethod
    def join(parts: Sequence[Templates]) -> Templates:
        """Returns one or more host batches of one dimension as a single batch, without copying any rows.

        Their layouts and float types may differ. Each part's `malformed` is still needed to make its own result.
        """
        return parts[0] if len(parts) == 1 else _Joined(parts)

    def __len__(self) -> int:
        return len(self.lengths)

    def arrays(self) -> list[Array]:
        """Returns the arrays that hold the rows, in order. Each is packed or padded, and holds whole templates."""
        return self.source if isinstance(self.source, list) else [self.source]

    def is_half(self) -> bool:
        """Returns whether all the rows are float16, in which case they can travel as that without loss."""
        arrays, half = self.arrays(), _HALF if self.device is None else sys.modules["torch"].float16
        return bool(arrays[0].dtype == half) and all(rows.dtype == half for rows in arrays)

    def on_host(self) -> Templates:
        """Returns the templates as NumPy arrays, copying them from the GPU if they are there."""
        if self.device is None:
            return self
        listed = isinstance(self.source, list)
        source = [rows.cpu().numpy() for rows in self.source] if listed else self.source.cpu().numpy()  # type: ignore[union-attr]
        return replace(self, source=source, device=None)

    def with_zero_rows(self) -> Integers:
        """Returns the indices of the host templates that have an all-zero row."""
        source = self._simplest_source()
        if isinstance(source, list):
            first_values = np.concatenate([rows[:, 0] for rows in source])
        else:
            first_values = source[:, 0] if source.ndim == 2 else source[..., 0][row_mask(self.lengths, source.shape[1])]
        rows: Integers = (np.abs(first_values) <= MIN_NORM).nonzero()[0]  # the first value rules out most rows
        if not len(rows):
            return rows
        candidates = np.unique(np.searchsorted(self.offsets, rows, "right") - 1)
        return np.array([index for index in candidates if zero_rows(self[index]).any()], np.int64)

    def chunks(self, max_rows: int, max_templates: int) -> Iterator[tuple[int, Templates]]:
        """Yields the runs of `chunk_bounds` as batches, each with the index of its first template."""
        if 0 < len(self) <= max_templates and len(self) * self.longest <= max_rows:
            yield 0, self
            return
        for first, stop in chunk_bounds(self.offsets, max_rows, max_templates):
            yield first, self if stop - first == len(self) else self._slice(first, stop)

    def select(self, indices: Integers) -> Templates:
        """Returns the templates at one or more ascending `indices` as a batch, without copying their rows."""
        first, stop = indices.item(0), indices.item(-1) + 1
        if len(indices) == stop - first:
            return self if len(indices) == len(self) else self._slice(first, stop)
        source = [self[index] for index in indices.tolist()]
        return Templates(source, self.lengths[indices], self.roles[indices], self.dim, self.device)

    def pack(self, out: NDArray[np.float32]) -> NDArray[np.float32]:
        """Copies the host rows, without padding, into `out` [sum(lengths), D]."""
        source = self._simplest_source()
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows float32 is refused by its magnitude
            if isinstance(source, list):
                np.concatenate(source, out=out)
            elif source.ndim == 2:
                out[:] = source
            elif len(out) == source.shape[0] * source.shape[1]:
                out.reshape(source.shape)[:] = source
            else:
                out[:] = source[:, : self.longest][row_mask(self.lengths, self.longest)]
        return out

    def padded(self, indices: Integers, width: int, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """Returns the host templates at `indices` as float32 [len(indices), width, D], padded with zeros."""
        out = np.empty((len(indices), width, self.dim), np.float32) if out is None else out
        source = self.source
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows float32 is refused by its magnitude
            if isinstance(source, list) or len(indices) == 1:
                for slot, index in zip(out, indices.tolist(), strict=True):
                    rows = self[index]
                    slot[: len(rows)], slot[len(rows) :] = rows, 0
                return out
            lengths = self.lengths[indices, None]
            row_indices = np.minimum(np.arange(width), lengths - 1)
            if source.dtype == np.float32 and _is_contiguous(source):
                starts = self.offsets[indices] if source.ndim == 2 else indices * source.shape[1]
                # The default mode would go through a buffer.
                source.reshape(-1, self.dim).take(starts[:, None] + row_indices, 0, out, mode="clip")
            elif source.ndim == 2:
                out[:] = source[self.offsets[indices, None] + row_indices]
            else:
                out[:] = source[indices[:, None], row_indices]
        out[~row_mask(lengths, width)] = 0
        return out

    def __getitem__(self, index: int) -> Array:
        """Returns one template's [N, D] rows, in their own type."""
        if isinstance(self.source, list) or self.source.ndim == 3:
            return self.source[index][: self.lengths[index]]
        return self.source[self.offsets[index] : self.offsets[index + 1]]

    def _simplest_source(self) -> list[Array] | Array:
        """Returns `source`, but a list of one template as a packed array, which is quicker to work on."""
        return self.source[0] if isinstance(self.source, list) and len(self.source) == 1 else self.source

    def _slice(self, first: int, stop: int) -> Templates:
        packed = not isinstance(self.source, list) and self.source.ndim == 2
        source = self.source[self.offsets[first] : self.offsets[stop]] if packed else self.source[first:stop]
        return Templates(source, self.lengths[first:stop], self.roles[first:stop], self.dim, self.device)


class _Joined(Templates):
    """Several batches as one. Its `source` is a list of views, made only for a backend that can't read `arrays`."""

    def __init__(self, parts: Sequence[Templates]) -> None:
        self._parts, self.dim = tuple(parts), parts[0].dim
        self.lengths = np.concatenate([part.lengths for part in parts])
        self.roles = np.concatenate([part.roles for part in parts])
        self.__post_init__()

    def arrays(self) -> list[Array]:
        return [array for part in self._parts for array in part.arrays()]

    @cached_property
    def source(self) -> list[Array]:  # type: ignore[override]
        return [rows for part in self._parts for rows in _views(part)]


def _views(templates: Templates) -> list[Array]:
    source = templates.source
    if isinstance(source, list):
        return source
    if source.ndim == 2:
        return [source[start:stop] for start, stop in pairwise(templates.offsets.tolist())]
    return [source[index, :length] for index, length in enumerate(templates.lengths.tolist())]


def chunk_bounds(offsets: Integers, max_rows: int, max_templates: int = sys.maxsize) -> Iterator[tuple[int, int]]:
    """Splits templates into consecutive runs within both budgets, and yields each run's first index and its end.

    `offsets` [B + 1] says where each template starts. A template with more than `max_rows` rows is a run by itself.
    """
    first = 0
    while first < len(offsets) - 1:
        fitting = int(offsets.searchsorted(offsets.item(first) + max_rows, "right")) - 1
        stop = min(max(fitting, first + 1), first + max_templates)
        yield first, stop
        first = stop


def zero_rows(rows: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns the [N] mask of the rows [N, D] that are all zero, or so near it that they have no direction."""
    is_zero: NDArray[np.bool_] = np.abs(rows[:, 0]) <= MIN_NORM  # the first value rules out most rows
    candidates = rows[is_zero]
    with np.errstate(over="ignore", invalid="ignore"):
        is_zero[is_zero.copy()] = np.square(candidates.astype(np.float64)).sum(1) <= MIN_NORM**2
    return is_zero


def _is_contiguous(rows: NDArray[Any]) -> bool:
    flags = rows.flags
    return flags.c_contiguous and flags.aligned
