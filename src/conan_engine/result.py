"""A backend's raw outputs, and the result that the user gets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import overload

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Array, Integers
from conan_engine.errors import Cause, InputError, Setting, TemplateError
from conan_engine.templates import Malformed, Templates

RowNorm = tuple[float, float] | None


class Weights(Sequence[Array]):
    """The weights of each template, as views of `packed` [sum(lengths)] that are made on demand.

    `packed` is None if the caller asked for no weights.
    """

    def __init__(self, packed: Array, offsets: Integers) -> None:
        self.packed, self.offsets = packed, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...
    def __getitem__(self, index: int | slice) -> Array:
        if self.packed is None:
            raise InputError("the call asked for no weights: pass weights=True")
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[i] for i in selected]
        return self.packed[self.offsets[selected] : self.offsets[selected + 1]]

    def __repr__(self) -> str:
        return "<no weights>" if self.packed is None else f"<weights of {len(self)} templates>"


@dataclass(eq=False, slots=True)
class Result:
    """The vectors and weights of a call: NumPy arrays, or CUDA tensors if the `cuda` backend was given those."""

    vectors: Array  # [B, D] float32, unit length; zeros for a refused template
    weights: Weights
    fingerprint: int
    status: NDArray[np.int32]  # [B], always NumPy: 0, or the code of the `Cause` for which a template was refused
    errors: dict[int, TemplateError] = field(default_factory=dict)  # each refusal, by the template's index


@dataclass(eq=False, slots=True)
class Outputs:
    """What a backend computes. A refused template has a nonzero `status`, and arbitrary values elsewhere."""

    vectors: Array  # [B, D]
    weights: Array  # [sum(lengths)], at `Templates.offsets`
    status: NDArray[np.int32]  # [B]

    @classmethod
    def empty(cls, templates: Templates) -> Outputs:
        count, rows = len(templates.lengths), templates.offsets.item(-1)
        return cls(np.empty((count, templates.dim), np.float32), np.empty(rows, np.float32), np.zeros(count, np.int32))

    def on_host(self) -> Outputs:
        """Returns the outputs as NumPy arrays, copying them from the GPU if they are there."""
        if isinstance(self.vectors, np.ndarray):
            return self
        return Outputs(self.vectors.numpy(force=True), self.weights.numpy(force=True), self.status)

    def split(self, parts: Sequence[Templates]) -> Iterator[Outputs]:
        """Yields a view of the outputs of each part, given those of `Templates.join(parts)`."""
        first = first_row = 0
        for part in parts:
            stop, stop_row = first + len(part.lengths), first_row + part.offsets.item(-1)
            yield Outputs(self.vectors[first:stop], self.weights[first_row:stop_row], self.status[first:stop])
            first, first_row = stop, stop_row

    def refuse_zero_rows(self, templates: Templates) -> None:
        """Gives ZERO_ROW to the host templates that have one, which graphs and servers of version 0.1 accept."""
        if len(found := templates.with_zero_rows()):
            self.status[found[~np.isin(self.status[found], (Cause.MAGNITUDE, Cause.VANISHING))]] = Cause.ZERO_ROW

    def result(self, templates: Templates, fingerprint: int, row_norm: RowNorm = None, strict: bool = True) -> Result:
        """Returns the user's result, or raises the first refusal if `strict`. `row_norm` is for the message."""
        result = Result(self.vectors, Weights(self.weights, templates.offsets), fingerprint, self.status)
        if has_refusals(self.status):
            for index in np.flatnonzero(self.status).tolist():
                cause = Cause(int(self.status[index]))
                error = TemplateError(index, cause)
                if cause == Cause.ROW_NORM:
                    detail = _row_norm_detail(templates[index], row_norm)
                    error = TemplateError(index, cause, detail, Setting("check_row_norm", False))
                if strict:
                    raise error
                result.errors[index] = error
            is_refused = self.status != 0
            self.vectors[is_refused] = 0
            self.weights[np.repeat(is_refused, templates.lengths)] = 0
        return _with_malformed(result, templates.malformed) if templates.malformed else result


def has_refusals(status: NDArray[np.int32]) -> bool:
    """Returns whether any status isn't 0. `any` and `count_nonzero` take several times as long on a short array."""
    return len(status.nonzero()[0]) > 0


def refuse_first(status: NDArray[np.int32]) -> None:
    """Raises for the first template whose status isn't 0."""
    if has_refusals(status):
        index = int(np.flatnonzero(status)[0])
        raise TemplateError(index, Cause(int(status[index])))


def _row_norm_detail(rows: Array, row_norm: RowNorm) -> str:
    rows = rows if isinstance(rows, np.ndarray) else rows.numpy(force=True)
    if rows.dtype == np.uint8:  # crops, whose rows only the server has
        return "check that its crops are aligned faces, and that the server's recogniser made the training rows"
    norm = np.sqrt(np.einsum("nd,nd->n", rows, rows, dtype=np.float64, casting="same_kind")).mean()
    allowed = f", and the range is {row_norm[0]:g} to {row_norm[1]:g}" if row_norm else ""
    return (
        f"the norm is {norm:{'.3g' if norm >= 0.1 else '.2e'}}{allowed}. Use the training rows' extractor, and "
        "L2-normalise only if they were normalised, or turn this check off where the model is loaded, served or "
        "exported"
    )


def _with_malformed(result: Result, malformed: Malformed) -> Result:
    """Returns the result of the whole call, given that of its well-formed templates."""
    kept, lengths = malformed.kept, malformed.lengths

    def zeros(*shape: int) -> Array:
        like = result.vectors
        return np.zeros(shape, np.float32) if isinstance(like, np.ndarray) else like.new_zeros(shape)

    vectors, weights = zeros(len(lengths), result.vectors.shape[1]), zeros(int(lengths.sum()))
    is_kept, status = np.zeros(len(lengths), np.bool_), np.zeros(len(lengths), np.int32)
    is_kept[kept] = True
    vectors[is_kept], weights[np.repeat(is_kept, lengths)] = result.vectors, result.weights.packed
    errors = malformed.errors | {int(kept[i]): error.named(int(kept[i])) for i, error in result.errors.items()}
    status[list(errors)] = [error.cause for error in errors.values()]
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return Result(vectors, Weights(weights, offsets), result.fingerprint, status, dict(sorted(errors.items())))
