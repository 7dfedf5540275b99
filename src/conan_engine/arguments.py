"""Checks the form of what a caller passes as templates, lengths and roles. The backends check the values."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import Cause, InputError, TemplateError

Array = Any
"""A NumPy array or a torch tensor."""
Integers = NDArray[np.int64]
Floats = NDArray[np.float32]
Role = str | int | Sequence[str | int] | Array

ROLES = ("probe", "gallery")

_ROLE_CODES: dict[object, int] = {"probe": 0, "gallery": 1, 0: 0, 1: 1}
_ROLE_ARRAYS = np.array([0], np.int32), np.array([1], np.int32)
_OBJECT = np.dtype(object)
_FLOATS = frozenset(map(np.dtype, (np.float16, np.float32, np.float64)))
_NO_ROWS = np.empty((0, 0), np.float32)
_MASKED = "has masked values: leave out those rows, or mark padding with lengths"


class ArgumentChecker:
    """Checks the arguments of one call, and converts them to arrays.

    A fault of the whole call always raises. A fault of one template raises if `strict`, and otherwise goes into
    `errors`, by the template's index. `refuse_gradients` is for callers whose result would cut the autograd graph.
    """

    __slots__ = ("_refuse_gradients", "_strict", "errors")

    def __init__(self, strict: bool, refuse_gradients: bool) -> None:
        self._strict, self._refuse_gradients = strict, refuse_gradients
        self.errors: dict[int, TemplateError] = {}

    def refuse(self, index: int, cause: Cause, detail: str = "") -> None:
        """Raises the error of one template, or records it if the call isn't strict."""
        error = TemplateError(index, cause, detail)
        if self._strict:
            raise error from None
        self.errors.setdefault(index, error)

    def read_list(self, templates: Any, dim: int | None) -> tuple[list[Array], Integers, int, Any]:
        """Returns a list's templates as arrays, with their lengths, their dimension and their GPU, if any."""
        try:
            if isinstance(templates, str | bytes | dict):
                raise TypeError
            items = iter(templates)
        except TypeError:
            kind = type(templates).__name__
            raise InputError(f"templates must be a list of [N, D] arrays or one array, not {kind}") from None
        source = list(items)
        if source and type(first := source[0]) is np.ndarray and first.ndim == 2:
            width = dim or first.shape[1]
            if width and len(counts := _lengths_of_plain(source, width)) == len(source):  # the usual case
                return source, np.fromiter(counts, np.int64, len(counts)), width, None
        counts, devices = [], set()
        for index, rows in enumerate(source):
            if type(rows) is not np.ndarray or rows.dtype.kind != "f":
                rows = source[index] = self._read_template(index, rows)
            shape = rows.shape
            if len(shape) == 2 and shape[0] and shape[1] == (dim := dim or shape[1]) and dim:
                devices.add(None if type(rows) is np.ndarray else rows.device)
            elif shape[:1] == (0,):
                self.refuse(index, Cause.NO_ROWS)
            elif len(shape) != 2:
                self.refuse(index, Cause.DIMENSION, f"its shape is {list(shape)}, not [N, D]")
            else:
                self.refuse(index, Cause.DIMENSION, f"{shape[1]}, not {dim or 'at least 1'}")
            counts.append(shape[0] if len(shape) == 2 else 0)
        if len(devices) > 1:
            raise InputError("the templates are on different devices")
        return source, np.array(counts, np.int64), dim or 0, devices.pop() if devices else None

    def read_array(self, templates: Any, lengths: Any, dim: int | None) -> tuple[Array, Integers, int, Any]:
        """Returns what `read_list` does, for one padded or packed array."""
        source, mask = templates, None
        if type(source) is not np.ndarray or source.dtype.kind != "f":
            try:
                source, mask = self._as_floats(templates)
            except _NotFloatsError as error:
                raise InputError(f"the array {error}") from None
        shape = source.shape
        counts = self.read_lengths(shape, lengths)
        if shape[-1] != (dim := dim or shape[-1]) or not dim:
            for index in range(len(counts)):
                self.refuse(index, Cause.DIMENSION, f"{shape[-1]}, not {dim or 'at least 1'}")
        if mask is not None:
            is_masked = mask.any(-1)
            if len(shape) == 3:
                masked = np.flatnonzero((is_masked & row_mask(counts, shape[1])).any(1))
            else:
                masked = np.unique(np.repeat(np.arange(len(counts)), counts)[is_masked])
            for index in masked.tolist():
                self.refuse(index, Cause.TYPE, _MASKED)
        return source, counts, dim, None if type(source) is np.ndarray else source.device

    def read_roles(self, role: Role, count: int) -> NDArray[np.int32]:
        """Returns [B] role codes, from one role for all templates or one for each."""
        if type(role) in (str, int) and role in _ROLE_CODES:
            return _ROLE_ARRAYS[_ROLE_CODES[role]].repeat(count)
        if isinstance(role, list | tuple):
            codes = _role_codes(role)
        elif getattr(role, "ndim", 0) or isinstance(role, range):
            given = _one_per_template(role, "role")
            if given.dtype.kind in "iu":
                # Only 0 and 1 have no other bit set, so one pass clears the usual case.
                known = np.bitwise_or.reduce(given) in (0, 1)
                codes = (given if known else np.where((given == 0) | (given == 1), given, 2)).astype(np.int32)
                if known and len(codes) == count:
                    return codes
            else:
                codes = _role_codes(given.tolist())
        elif (code := role_code(role)) < len(ROLES):
            return _ROLE_ARRAYS[code].repeat(count)
        else:
            raise TemplateError(0, Cause.ROLE)
        if len(codes) != count:
            raise InputError(f"{len(codes)} roles for {count} templates")
        for index in (codes >= len(ROLES)).nonzero()[0].tolist():
            self.refuse(index, Cause.ROLE)
        return codes

    def read_lengths(self, shape: tuple[int, ...], lengths: Any) -> Integers:
        """Returns the [B] lengths of a padded or packed array of this shape."""
        if len(shape) != 3 and (len(shape) != 2 or lengths is None):
            raise InputError(
                f"an array of shape {list(shape)} isn't a batch: pass a list of [N, D] templates (even for one), "
                "a padded [B, N, D] array, or a packed [rows, D] array with lengths"
            )
        is_padded = len(shape) == 3
        if is_padded and not shape[1]:
            for index in range(shape[0]):
                self.refuse(index, Cause.NO_ROWS)
        if lengths is None:
            return np.array(shape[1], np.int64).repeat(shape[0])
        given = _one_per_template(lengths, "lengths")
        if given.dtype.kind not in "iu" and given.size:
            raise InputError(f"lengths must be integers, not {given.dtype}")
        if is_padded and len(given) != shape[0]:
            raise InputError(f"{len(given)} lengths for {shape[0]} templates")
        counts = given.astype(np.int64)
        for index in ((counts < 1) | (counts > shape[-2])).nonzero()[0].tolist():
            detail = f"{given[index]}, where N is {shape[-2]}"
            if counts[index] and not is_padded:  # nobody can tell where the later templates start
                raise TemplateError(index, Cause.LENGTH, detail)
            self.refuse(index, Cause.LENGTH, detail)
            counts[index] = 0
        if not is_padded and counts.sum() != shape[0]:
            raise InputError(f"the lengths add up to {counts.sum()}, but the packed array has {shape[0]} rows")
        return counts

    def _read_template(self, index: int, given: Any) -> Array:
        try:
            rows, mask = self._as_floats(given)
        except _NotFloatsError as error:
            self.refuse(index, Cause.TYPE, str(error))
            return _NO_ROWS
        if mask is not None:
            self.refuse(index, Cause.TYPE, _MASKED)
        return rows

    def _as_floats(self, given: Any) -> tuple[Array, NDArray[np.bool_] | None]:
        """Returns a NumPy array or a CUDA tensor of floats, and its mask if any value is masked."""
        try:
            if getattr(given, "ndim", 0) == 1 and getattr(given, "dtype", None) == _OBJECT:
                given = list(given)  # a pandas column of rows
            if isinstance(given, list | tuple):
                given = sys.modules["torch"].stack(given) if given and _is_tensor(given[0]) else np.ma.asarray(given)
            if _is_tensor(given):
                return self._from_tensor(given), None
            rows = np.asarray(given)
            if rows.dtype == _OBJECT and {getattr(kind, "kind", "") for kind in getattr(given, "dtypes", ())} == {"f"}:
                rows = given.to_numpy(np.float64, na_value=np.nan)  # a DataFrame of nullable or Arrow floats
        except (InputError, _NotFloatsError):
            raise
        except (ValueError, TypeError, RuntimeError):  # their messages could quote a value
            raise _NotFloatsError("has rows of unequal width or type, or isn't a dense array") from None
        if rows.dtype.kind != "f":
            raise _NotFloatsError(type_problem(rows.dtype))
        return rows, np.ma.getmaskarray(given) if _has_masked_values(given) else None

    def _from_tensor(self, rows: Any) -> Array:
        torch = sys.modules["torch"]
        if rows.dtype not in (torch.float16, torch.float32, torch.float64):
            raise _NotFloatsError(type_problem(rows.dtype))
        if rows.requires_grad:
            if self._refuse_gradients and torch.is_grad_enabled():
                raise InputError(
                    "the rows require grad, but these statistics have no gradient: detach the rows, "
                    "or pass their tensor to conan_engine.model.statistics, which is differentiable"
                )
            rows = rows.detach()
        is_dense = rows.layout is torch.strided and not rows.is_nested
        return rows if rows.is_cuda and is_dense else rows.numpy(force=True)


class _NotFloatsError(Exception):
    """Says why something can't be read as rows, as a sentence without its subject."""


def type_problem(dtype: object) -> str:
    """Says why rows of this type are refused, and for integers what to do, as a sentence without its subject."""
    fault = f"is {dtype}, but rows must be float16, float32 or float64"
    if "int" not in str(dtype):
        return fault
    return (
        f"{fault}; rescale quantised rows with your quantiser's numbers: (rows.astype('float32') - zero_point) * scale"
    )


def role_code(role: Any) -> int:
    """Returns 0 for a probe, 1 for a gallery template, and 2 for anything else, including the ambiguous True."""
    if type(role) is str:
        return _ROLE_CODES.get(role, 2)
    role = role.item() if getattr(role, "ndim", None) == 0 and role is not np.ma.masked else role
    return _ROLE_CODES.get(role, 2) if isinstance(role, str | int) and not isinstance(role, bool) else 2


def row_mask(lengths: NDArray[np.integer], width: int) -> NDArray[np.bool_]:
    """Returns the [B, width] mask of the positions of a padded batch that hold a row."""
    return np.arange(width) < lengths.reshape(-1, 1)


def is_one_array(templates: Any) -> bool:
    """Returns whether the templates come as one padded or packed array. An array of objects is a list of templates."""
    if not hasattr(type(templates), "shape"):
        return False
    return getattr(templates, "dtype", None) != _OBJECT or not templates.shape


def _lengths_of_plain(templates: list[Any], dim: int) -> list[int]:
    """Returns the lengths of those templates that need no conversion or refusal: NumPy arrays of floats [N, dim]."""
    ndarray = np.ndarray
    return [
        shape[0]
        for rows in templates
        if type(rows) is ndarray and rows.dtype in _FLOATS
        if len(shape := rows.shape) == 2 and shape[1] == dim and shape[0]
    ]


def _role_codes(roles: Sequence[Any]) -> NDArray[np.int32]:
    """Returns `role_code` of each role. Plain strings and integers are looked up without a Python call for each."""
    codes = [_ROLE_CODES.get(one, 2) if type(one) is str or type(one) is int else role_code(one) for one in roles]
    return np.array(codes, np.int32)


def _has_masked_values(value: object) -> bool:
    return isinstance(value, np.ma.MaskedArray) and bool(value.mask.any())


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _one_per_template(values: Any, name: str) -> NDArray[Any]:
    """Returns a [B] array, from a sequence or from the signature's [B, 1]."""
    array: NDArray[Any] = values
    if type(array) is not np.ndarray:
        if _has_masked_values(values):
            raise InputError(f"{name} has masked values")
        try:
            array = np.asarray(values.numpy(force=True) if _is_tensor(values) else values)
        except (ValueError, TypeError, RuntimeError):
            raise InputError(f"{name} must hold one plain value per template") from None
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise InputError(f"{name} must hold one value per template, but its shape is {list(array.shape)}")
    return array.reshape(-1)
