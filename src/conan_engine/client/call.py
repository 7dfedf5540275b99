"""One `aggregate` call, apart from any I/O: which requests it makes, and how their answers become its result."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.transport import Place, Request, misfit
from conan_engine.errors import Cause, ServerError, TemplateError
from conan_engine.protocol import Group, Limits, Tensors, groups
from conan_engine.result import Outputs, Result
from conan_engine.templates import Templates

REQUEST_BYTES = 4 << 20
"""Large enough to hide a request's fixed cost, and small enough that sending overlaps with computing."""
_FREE_PADDING_BYTES = 256 << 10
"""This much padding costs less than a second request."""
_KNOWN_CAUSES = frozenset(map(int, Cause))


class ModelChangedError(Exception):
    """The call met another model than the one it began with, and must start again."""


class Call:
    def __init__(self, templates: Templates, limits: Limits, strict: bool = True) -> None:
        self.limits, self.groups = limits, _plan(templates, limits)
        self.is_over = False  # which tells requests that are still being tried to stop
        self._templates, self._strict = templates, strict
        self._outputs = Outputs.empty(templates)
        self.fingerprint: int | None = None  # of the answers so far
        self._first_refused = len(templates)

    def pending(self) -> Iterator[Group]:
        """The groups to send. After a strict call's refusal, only those that could hold an earlier one to raise."""
        return (group for group in self.groups if group.indices[0] < self._first_refused)

    def size(self, group: Group) -> int:
        return len(group.indices) * group.width * self._templates.dim * 4

    def request(self, group: Group, shared: tuple[Place, NDArray[np.float32]] | None = None) -> Request:
        """With `shared`, the embeddings are written to that flat array. It may be called from any thread."""
        templates, indices = self._templates, group.indices
        shape = len(indices), group.width, templates.dim
        columns = templates.lengths[indices].astype(np.int32), templates.roles[indices]
        if shared:
            templates.padded(indices, group.width, shared[1].reshape(shape))
            return Request(shape, columns, shared[0], self._strict)
        if len(indices) == 1 and (rows := templates[indices.item()]).dtype == np.float32 and len(rows) == group.width:
            return Request(shape, (np.ascontiguousarray(rows), *columns), None, self._strict)
        return Request(shape, (templates.padded(indices, group.width), *columns), None, self._strict)

    def accept(self, group: Group, answer: Tensors | TemplateError) -> Group | None:
        """Takes the answer to `request(group)`, or the server's refusal of it. Returns what is left to send, if any."""
        if isinstance(answer, TemplateError):
            return self._refuse(group, answer)
        fingerprint = answer["fingerprint"].item(0)
        if self.fingerprint not in (None, fingerprint):
            raise ModelChangedError
        self.fingerprint = fingerprint
        if np.count_nonzero(status := answer["status"][:, 0]):
            if not _KNOWN_CAUSES.issuperset(status.tolist()):
                raise ServerError("the server refused a template for a cause that only a newer client knows")
            self._note_refusal(group.indices[status != 0].item(0))
        group.collect(answer, self._templates, self._outputs)
        return None

    def result(self) -> Result:
        """Raises if the call is strict and a template was refused, which is the only way to have no fingerprint."""
        self._outputs.refuse_zero_rows(self._templates)
        return self._outputs.result(self._templates, self.fingerprint or 0, self.limits.row_norm, self._strict)

    def _refuse(self, group: Group, refusal: TemplateError) -> Group | None:
        if (position := int(refusal.template)) >= len(group.indices):
            raise misfit()
        self._outputs.status[group.indices[position]] = refusal.cause
        self._note_refusal(group.indices.item(position))
        # A server of version 0.1 refuses the whole request even if it isn't strict.
        return (
            None if self._strict or len(group.indices) == 1 else Group(np.delete(group.indices, position), group.width)
        )

    def _note_refusal(self, index: int) -> None:
        if self._strict:
            self._first_refused = min(self._first_refused, index)


def _plan(templates: Templates, limits: Limits) -> list[Group]:
    count, row_bytes = len(templates), templates.dim * 4
    width = next((width for width in limits.widths if width >= templates.longest), templates.longest)
    padded = count * width * row_bytes
    padding = padded - int(templates.offsets[-1]) * row_bytes
    if count == 1 or (count <= limits.max_batch and padded <= REQUEST_BYTES and padding <= _FREE_PADDING_BYTES):
        return [Group(np.arange(count), width)]
    return list(groups(templates.lengths, limits.max_batch, REQUEST_BYTES // row_bytes, limits.widths))
