"""The templates of one call: checked once for shape, then read in chunks in the layout that a backend wants.

Values are judged by the backends, which see them anyway. Rows become float32 here, and are never rounded again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import Cause, InputError, TemplateError

Array = Any
"""A NumPy array or a torch tensor."""
Integers = NDArray[np.int64]
Role = str | int | Sequence[str | int] | Array

ROLES = ("probe", "gallery")
MAX_ROWS = 1 << 20

_ROLE_CODES: dict[object, int] = {"probe": 0, "gallery": 1, 0: 0, 1: 1}


@dataclass(eq=False)
class Templates:
    """`source` is a list of [N, D] arrays, one padded [B, N, D] array, or one packed [sum(lengths), D] array.

    Its arrays are NumPy arrays, or else all tensors on the GPU `device`.
    """

    source: list[Array] | Array
    lengths: Integers
    roles: NDArray[np.int32]
    dim: int
    device: Any = None
    longest: int = field(init=False)

    def __post_init__(self) -> None:
        self.longest = self.lengths.item(self.lengths.argmax()) if len(self.lengths) else 0

    @classmethod
    def read(cls, templates: Any, lengths: Any, role: Role, dim: int | None, max_rows: int = MAX_ROWS) -> Templates:
        """Checks what a user passed. With `dim` None, the first template sets the dimension."""
        if hasattr(templates, "shape") and templates.dtype != object:
            source = _as_rows(templates)
            shape, device = source.shape, _device(source)
            counts = _lengths_of_array(shape, lengths)
            dims = [shape[-1]] if len(counts) else []
        elif lengths is None:
            source, counts, dims, device = _read_list(templates)
        else:
            raise InputError("lengths goes with one padded or packed array, not with a list of templates")
        dim = dim or (dims[0] if dims else 0)
        if dims and (dims.count(dim) != len(dims) or not dim):
            index = next(i for i, found in enumerate(dims) if found != dim or not found)
            raise TemplateError(index, Cause.DIMENSION, f"{dims[index]}, not {dim or 'at least 1'}")
        read = cls(source, counts, _read_roles(role, len(counts)), dim, device)
        if read.longest > max_rows:
            index = int(np.argmax(counts > max_rows))
            raise TemplateError(index, Cause.TOO_LONG, f"{counts[index]:,} rows, and the limit is {max_rows:,}")
        return read

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Integers:
        """[B + 1]: where each template starts, were they packed. Weights are laid out so."""
        if len(self.lengths) == 1:
            return np.array((0, self.longest))
        offsets = np.zeros(len(self) + 1, np.int64)
        np.add.accumulate(self.lengths, out=offsets[1:])
        return offsets

    def on_host(self) -> Templates:
        if self.device is None:
            return self
        listed = isinstance(self.source, list)
        source = [rows.cpu().numpy() for rows in self.source] if listed else self.source.cpu().numpy()  # type: ignore[union-attr]
        return Templates(source, self.lengths, self.roles, self.dim)

    def chunks(self, max_rows: int, max_templates: int) -> Iterator[tuple[int, Templates]]:
        """Consecutive runs within both budgets, each with its first index. A longer template comes alone."""
        if 0 < len(self) <= max_templates and len(self) * self.longest <= max_rows:
            yield 0, self
            return
        first = 0
        while first < len(self):
            fitting = int(np.searchsorted(self.offsets, self.offsets[first] + max_rows, "right")) - 1
            stop = min(max(fitting, first + 1), first + max_templates)
            yield first, self if stop - first == len(self) else self._slice(first, stop)
            first = stop

    def ragged(self, empty: Callable[..., NDArray[np.float32]] = np.empty) -> tuple[NDArray[np.float32], Integers]:
        """Host rows as one contiguous float32 [R, D], and each template's start in it.

        The caller's memory is used where it fits that form. Otherwise the rows are packed into `empty(shape, dtype)`.
        """
        source = self.source[0] if isinstance(self.source, list) and len(self) == 1 else self.source
        if not isinstance(source, list) and source.dtype == np.float32 and _is_plain(source):
            if source.ndim == 2:
                return source, self.offsets[:-1]
            count, width, dim = source.shape
            return source.reshape(-1, dim), np.arange(0, count * width, width)
        return self.pack(empty((int(self.offsets[-1]), self.dim), np.float32)), self.offsets[:-1]

    def pack(self, out: NDArray[np.float32]) -> NDArray[np.float32]:
        """Copies the host rows, without padding, into `out` [sum(lengths), D]."""
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows float32 is refused by its magnitude
            if isinstance(self.source, list):
                np.concatenate(self.source, out=out)
            elif self.source.ndim == 2:
                out[:] = self.source
            elif len(out) == self.source.shape[0] * self.source.shape[1]:
                out.reshape(self.source.shape)[:] = self.source
            else:
                out[:] = self.source[:, : self.longest][present(self.lengths, self.longest)]
        return out

    def padded(self, indices: Integers, width: int, out: NDArray[np.float32] | None = None) -> NDArray[np.float32]:
        """The host templates at `indices` as float32 [len(indices), width, D], with zeros past their lengths."""
        out = np.empty((len(indices), width, self.dim), np.float32) if out is None else out
        source = self.source
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows float32 is refused by its magnitude
            if isinstance(source, list) or len(indices) == 1:
                for slot, index in zip(out, indices.tolist(), strict=True):
                    rows = self[index]
                    slot[: len(rows)], slot[len(rows) :] = rows, 0
                return out
            lengths = self.lengths[indices, None]
            places = np.minimum(np.arange(width), lengths - 1)
            if source.dtype == np.float32 and _is_plain(source):
                starts = self.offsets[indices] if source.ndim == 2 else indices * source.shape[1]
                # The default mode would go through a buffer.
                source.reshape(-1, self.dim).take(starts[:, None] + places, 0, out, mode="clip")
            elif source.ndim == 2:
                out[:] = source[self.offsets[indices, None] + places]
            else:
                out[:] = source[indices[:, None], places]
        out[~present(lengths, width)] = 0
        return out

    def __getitem__(self, index: int) -> Array:
        """One template's [N, D] rows, in their own type."""
        if isinstance(self.source, list) or self.source.ndim == 3:
            return self.source[index][: self.lengths[index]]
        return self.source[self.offsets[index] : self.offsets[index + 1]]

    def _slice(self, first: int, stop: int) -> Templates:
        packed = not isinstance(self.source, list) and self.source.ndim == 2
        source = self.source[self.offsets[first] : self.offsets[stop]] if packed else self.source[first:stop]
        return Templates(source, self.lengths[first:stop], self.roles[first:stop], self.dim, self.device)


def present(lengths: NDArray[np.integer], width: int) -> NDArray[np.bool_]:
    """[B, width]: which places of a padded batch hold a row."""
    return np.arange(width) < lengths.reshape(-1, 1)


def _is_plain(rows: NDArray[Any]) -> bool:
    return rows.flags.c_contiguous and rows.flags.aligned


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _device(rows: Array) -> Any:
    return None if isinstance(rows, np.ndarray) else rows.device


def _as_rows(rows: Any, name: str = "the array") -> Array:
    if type(rows) is np.ndarray and rows.dtype.kind == "f":
        return rows
    if _is_tensor(rows):
        if not rows.is_floating_point() or rows.dtype is sys.modules["torch"].bfloat16:
            raise InputError(f"{name} is {rows.dtype}, but rows must be float16, float32 or float64")
        return rows if rows.is_cuda else rows.numpy(force=True)
    try:
        rows = np.asarray(rows)
    except ValueError:
        raise InputError(f"{name} has rows of unequal width") from None
    if rows.dtype.kind != "f":
        raise InputError(f"{name} is {rows.dtype}, but rows must be float16, float32 or float64")
    return rows


def _read_list(templates: Any) -> tuple[list[Array], Integers, list[int], Any]:
    if isinstance(templates, str | bytes | dict) or not hasattr(templates, "__iter__"):
        raise InputError(f"templates must be a list of [N, D] arrays or one array, not {type(templates).__name__}")
    source, counts, dims, devices = list(templates), [], [], set()
    for index, rows in enumerate(source):
        if type(rows) is not np.ndarray or rows.dtype.kind != "f":
            rows = source[index] = _as_rows(rows, f"template {index}")
        shape = rows.shape
        if shape[:1] == (0,):
            raise TemplateError(index, Cause.NO_ROWS)
        if len(shape) != 2:
            raise TemplateError(index, Cause.DIMENSION, f"its shape is {list(shape)}, not [N, D]")
        counts.append(shape[0])
        dims.append(shape[1])
        devices.add(_device(rows))
    if len(devices) > 1:
        raise InputError("the templates are on different devices")
    return source, np.array(counts, np.int64), dims, devices.pop() if devices else None


def _lengths_of_array(shape: tuple[int, ...], lengths: Any) -> Integers:
    if len(shape) != 3 and (len(shape) != 2 or lengths is None):
        raise InputError(
            f"an array of shape {list(shape)} isn't a batch: pass a list of [N, D] templates (even for one), "
            "a padded [B, N, D] array, or a packed [rows, D] array with lengths"
        )
    is_padded = len(shape) == 3
    if is_padded and shape[0] and not shape[1]:
        raise TemplateError(0, Cause.NO_ROWS)
    if lengths is None:
        return np.array(shape[1], np.int64).repeat(shape[0])
    counts = _flat(lengths, "lengths")
    if counts.dtype.kind not in "iu" and counts.size:
        raise InputError(f"lengths must be integers, not {counts.dtype}")
    if is_padded and len(counts) != shape[0]:
        raise InputError(f"{len(counts)} lengths for {shape[0]} templates")
    if (outside := (counts < 1) | (counts > shape[-2])).any():
        index = int(outside.argmax())
        raise TemplateError(index, Cause.LENGTH, f"{counts[index]}, where N is {shape[-2]}")
    if not is_padded and counts.sum() != shape[0]:
        raise InputError(f"the lengths add up to {counts.sum()}, but the packed array has {shape[0]} rows")
    return counts.astype(np.int64)


def _read_roles(role: Role, count: int) -> NDArray[np.int32]:
    if type(role) in (str, int) and role in _ROLE_CODES:
        return np.array(_ROLE_CODES[role], np.int32).repeat(count)
    if isinstance(role, list | tuple):
        codes = np.array([_role_code(one) for one in role], np.int32)
    elif getattr(role, "ndim", 0) or isinstance(role, range):
        given = _flat(role, "role")
        if given.dtype.kind in "iu":
            # Only 0 and 1 have no other bit set, so one pass clears the usual case.
            known = np.bitwise_or.reduce(given) in (0, 1)
            codes = (given if known else np.where((given == 0) | (given == 1), given, 2)).astype(np.int32)
            if known and len(codes) == count:
                return codes
        else:
            codes = np.array([_role_code(one) for one in given.tolist()], np.int32)
    elif (code := _role_code(role)) < len(ROLES):
        return np.array(code, np.int32).repeat(count)
    else:
        raise TemplateError(0, Cause.ROLE)
    if len(codes) != count:
        raise InputError(f"{len(codes)} roles for {count} templates")
    if (unknown := codes >= len(ROLES)).any():
        raise TemplateError(int(unknown.argmax()), Cause.ROLE)
    return codes


def _role_code(role: Any) -> int:
    """0, 1, or 2 for anything else. True is no role: it could as well mean 'is a probe'."""
    if type(role) is str:
        return _ROLE_CODES.get(role, 2)
    role = role.item() if getattr(role, "ndim", None) == 0 else role
    return _ROLE_CODES.get(role, 2) if isinstance(role, str | int) and not isinstance(role, bool) else 2


def _flat(values: Any, name: str) -> NDArray[Any]:
    """[B] from [B] or the wire's [B, 1]."""
    array = np.asarray(values.numpy(force=True) if _is_tensor(values) else values)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise InputError(f"{name} must hold one value per template, but its shape is {list(array.shape)}")
    return array.reshape(-1)
