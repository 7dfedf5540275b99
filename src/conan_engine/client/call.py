"""One `aggregate` call, apart from any I/O: which requests it makes, and how their responses become its outputs.

`PackedCall` is for a server that has the packed signature, and `PaddedCall` for any other. `CropsCall` sends crops,
and `cuda_region.CudaCall` rows that are on a GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Array
from conan_engine.client.pacing import REQUEST_BYTES
from conan_engine.client.transport import Header, Request, SharedLocation, malformed_response
from conan_engine.errors import Cause, ModelChangedError, ServerError, TemplateError
from conan_engine.protocol import (
    CROP_SHAPE,
    CROPS,
    PACKED,
    PACKED_FP16,
    PADDED,
    Group,
    Limits,
    Tensors,
    groups,
    self_test_rows,
)
from conan_engine.result import Outputs, has_refusals
from conan_engine.templates import Templates

_FREE_PADDING_BYTES = 256 << 10
"""This much padding costs less than a second request."""
_KNOWN_CAUSES = frozenset(map(int, Cause))
_HALF: np.dtype[Any] = np.dtype(np.float16)
_SINGLE: np.dtype[Any] = np.dtype(np.float32)

Part = TypeVar("Part")


class Wanted(NamedTuple):
    """The options of a call."""

    strict: bool = True  # whether its first refused template makes the later ones needless
    weights: bool = True
    crops: bool = False  # whether its templates are crops, and not rows


class Call(ABC, Generic[Part]):
    """Splits checked templates into `parts`, one for each request, and collects the responses in `outputs`."""

    def __init__(self, templates: Templates, limits: Limits, wanted: Wanted, request_bytes: int) -> None:
        self.templates, self.limits, self._wanted = templates, limits, wanted
        self.outputs = Outputs.empty(templates)
        self.fingerprint: int | None = None  # of the responses so far
        self.is_finished = False  # tells requests that are still being retried to stop
        self._first_refused = len(templates.lengths)
        self.parts = self._plan(request_bytes)

    def pending(self) -> Iterator[Part]:
        """Yields the parts to send. After a strict call's refusal, only those that could hold an earlier one."""
        return (part for part in self.parts if self.indices(part)[0] < self._first_refused)

    def accept(self, part: Part, answer: Tensors | TemplateError) -> Part | None:
        """Records the response to a part's request, or the server's refusal. Returns what is left to send, if any."""
        if isinstance(answer, TemplateError):
            return self._refuse(part, answer)
        fingerprint = answer["fingerprint"].item(0)
        if self.fingerprint not in (None, fingerprint):
            raise ModelChangedError
        self.fingerprint = fingerprint
        if has_refusals(status := self._collect(part, answer)):
            if not _KNOWN_CAUSES.issuperset(status.tolist()):
                raise ServerError("the server refused a template for a cause that only a newer client knows")
            self._record_refusal(self.indices(part)[np.flatnonzero(status)[0]])
        return None

    def finish(self) -> Outputs:
        """Returns the outputs, once every response has been accepted."""
        return self.outputs

    def in_place(self, part: Part) -> NDArray[Any] | None:
        """Returns the caller's own array, if it holds a part's rows just as they are sent."""
        return None

    @abstractmethod
    def indices(self, part: Part) -> Any:
        """Returns the ascending indices of a part's templates."""

    @abstractmethod
    def size(self, part: Part) -> int:
        """Returns the bytes of a part's rows, as they are sent."""

    @abstractmethod
    def request(self, part: Part, shared: SharedLocation | None = None) -> Request:
        """Builds a part's request, from any thread. With `shared`, the rows are there already."""

    @abstractmethod
    def write(self, part: Part, memory: Array) -> None:
        """Writes a part's rows into the bytes `memory`, which are on the host or on the templates' GPU."""

    @abstractmethod
    def _plan(self, request_bytes: int) -> list[Part]: ...

    @abstractmethod
    def _collect(self, part: Part, answer: Tensors) -> NDArray[np.int32]:
        """Copies a response into the outputs, and returns its statuses."""

    def _refuse(self, part: Part, refusal: TemplateError) -> Part | None:
        raise malformed_response()

    def _record_refusal(self, index: int) -> None:
        if self._wanted.strict:
            self._first_refused = min(self._first_refused, index)


class Run(NamedTuple):
    """Consecutive templates of a call, from the index `first` on."""

    first: int
    templates: Templates


class PackedCall(Call[Run]):
    """Sends the templates in their own order. Rows travel as float16 if all of them are that, and else as float32."""

    def _plan(self, request_bytes: int) -> list[Run]:
        templates = self.templates
        self._dtype = _HALF if templates.is_half() else _SINGLE
        return self._runs(request_bytes, templates.dim * self._dtype.itemsize)

    def _runs(self, request_bytes: int, row_bytes: int) -> list[Run]:
        templates, self._row_bytes = self.templates, row_bytes
        max_rows = request_bytes // row_bytes or 1
        if len(templates.lengths) == 1:
            return [Run(0, templates)]
        return [Run(*run) for run in templates.chunks(max_rows, self.limits.max_batch)]

    def indices(self, part: Run) -> range:
        return range(part.first, part.first + len(part.templates))

    def size(self, part: Run) -> int:
        return part.templates.offsets.item(-1) * self._row_bytes

    def in_place(self, part: Run) -> NDArray[Any] | None:
        arrays = self._as_sent(part.templates)
        return arrays[0] if len(arrays) == 1 else None

    def request(self, part: Run, shared: SharedLocation | None = None) -> Request:
        templates = part.templates
        count, dim = templates.offsets.item(-1), templates.dim
        if shared:
            rows = []
        elif not (rows := self._as_sent(templates)):
            rows = [templates.pack(np.empty((count, dim), self._dtype))]
        signature = PACKED_FP16 if self._dtype is _HALF else PACKED
        header = Header(signature, (len(templates.lengths), count, dim), True, self._wanted.weights, shared)
        return Request(header, rows, templates.lengths.astype(np.int32).tobytes(), templates.roles.tobytes())

    def write(self, part: Run, memory: Array) -> None:
        part.templates.pack(memory.view(self._dtype).reshape(-1, part.templates.dim))

    def _as_sent(self, templates: Templates) -> list[Array]:
        """Returns the templates' own arrays if they have the right type, no gaps and no padding, and otherwise none."""
        arrays, size, dtype = templates.arrays(), 0, self._dtype
        for rows in arrays:
            if rows.dtype != dtype or not rows.flags.c_contiguous:
                return []
            size += rows.nbytes
        return arrays if size == templates.offsets.item(-1) * self._row_bytes else []

    def _collect(self, part: Run, answer: Tensors) -> NDArray[np.int32]:
        vectors, weights, status = self._share(part)
        vectors[:], status[:] = answer["packed_vectors"], answer["packed_status"]
        if self._wanted.weights:
            weights[:] = answer["packed_weights"]
        return status

    def _share(self, part: Run) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int32]]:
        """Returns views of a part's vectors, weights and statuses in the outputs."""
        first, stop, outputs = part.first, part.first + len(part.templates.lengths), self.outputs
        rows = slice(self.templates.offsets.item(first), self.templates.offsets.item(stop))
        return outputs.vectors[first:stop], outputs.weights[rows], outputs.status[first:stop]


class CropsCall(PackedCall):
    """Sends templates that `read_crops` has checked to the ensemble, in their own order."""

    def _plan(self, request_bytes: int) -> list[Run]:
        return self._runs(request_bytes, prod(CROP_SHAPE))

    def request(self, part: Run, shared: SharedLocation | None = None) -> Request:
        templates = part.templates
        header = Header(CROPS, (len(templates), templates.offsets.item(-1), templates.dim), True, self._wanted.weights)
        lengths = templates.lengths.astype(np.int32)
        return Request(header, templates.arrays(), lengths.tobytes(), templates.roles.tobytes())


class PaddedCall(Call[Group]):
    """Sends host templates in groups of similar length, each padded to one length."""

    def _plan(self, request_bytes: int) -> list[Group]:
        templates, limits = self.templates, self.limits
        count, row_bytes = len(templates), templates.dim * 4
        width = next((width for width in limits.widths if width >= templates.longest), templates.longest)
        padded = count * width * row_bytes
        padding = padded - int(templates.offsets[-1]) * row_bytes
        if count == 1 or (count <= limits.max_batch and padded <= request_bytes and padding <= _FREE_PADDING_BYTES):
            return [Group(np.arange(count), width)]
        return list(groups(templates.lengths, limits.max_batch, request_bytes // row_bytes, limits.widths))

    def indices(self, part: Group) -> Any:
        return part.indices

    def size(self, part: Group) -> int:
        return len(part.indices) * part.width * self.templates.dim * 4

    def request(self, part: Group, shared: SharedLocation | None = None) -> Request:
        templates, indices = self.templates, part.indices
        if shared:
            rows = []
        elif len(indices) == 1 and (one := templates[indices.item()]).dtype == _SINGLE and len(one) == part.width:
            rows = [np.ascontiguousarray(one)]
        else:
            rows = [templates.padded(indices, part.width)]
        header = Header(PADDED, (len(indices), part.width, templates.dim), self._wanted.strict, True, shared)
        lengths, roles = templates.lengths[indices].astype(np.int32), templates.roles[indices]
        return Request(header, rows, lengths.tobytes(), roles.tobytes())

    def write(self, part: Group, memory: Array) -> None:
        out = memory.view(np.float32).reshape(len(part.indices), part.width, -1)
        self.templates.padded(part.indices, part.width, out)

    def finish(self) -> Outputs:
        self.outputs.refuse_zero_rows(self.templates)
        return self.outputs

    def _collect(self, part: Group, answer: Tensors) -> NDArray[np.int32]:
        part.collect(answer, self.templates, self.outputs)
        return answer["status"][:, 0]

    def _refuse(self, part: Group, refusal: TemplateError) -> Group | None:
        if (position := int(refusal.template)) >= len(part.indices):
            raise malformed_response()
        self.outputs.status[part.indices[position]] = refusal.cause
        self._record_refusal(part.indices.item(position))
        if self._wanted.strict or len(part.indices) == 1:
            return None
        return Group(np.delete(part.indices, position), part.width)  # servers of version 0.1 are always strict


def plan_call(templates: Templates, limits: Limits, wanted: Wanted, request_bytes: int = REQUEST_BYTES) -> Call[Any]:
    """Returns a call for host templates, in the best signature that the server has."""
    if wanted.crops:
        return CropsCall(templates, limits, wanted, request_bytes)
    if limits.packed:
        return PackedCall(templates, limits, wanted, request_bytes)
    return PaddedCall(templates, limits, wanted, request_bytes)


def fingerprint_call(limits: Limits) -> Call[Any]:
    """Returns the smallest call whose response tells the fingerprint, even if the model refuses its template."""
    rows = self_test_rows(1, limits.dim, limits.row_norm)
    return plan_call(Templates.read([rows], None, "gallery", limits.dim), limits, Wanted(strict=False))
