"""One `aggregate` call, apart from any I/O: which requests it makes, and how their responses become its result."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from conan_engine.client.region import Lease
from conan_engine.client.transport import Header, malformed_response
from conan_engine.errors import Cause, ModelChangedError, ServerError, TemplateError
from conan_engine.protocol import PADDED, Group, Limits, Tensors, groups
from conan_engine.result import Outputs, Result
from conan_engine.templates import Templates

REQUEST_BYTES = 4 << 20
"""Large enough to hide a request's fixed cost, and small enough that sending overlaps with computing."""
_FREE_PADDING_BYTES = 256 << 10
"""This much padding costs less than a second request."""
_KNOWN_CAUSES = frozenset(map(int, Cause))


class Call:
    """Splits checked templates into `groups`, one for each request, and collects the responses."""

    def __init__(self, templates: Templates, limits: Limits, strict: bool = True) -> None:
        self.limits, self.groups = limits, _plan(templates, limits)
        self.fingerprint: int | None = None  # of the responses so far
        self.is_finished = False  # tells requests that are still being retried to stop
        self._templates, self._strict = templates, strict
        self._outputs = Outputs.empty(templates)
        self._first_refused = len(templates)

    def pending(self) -> Iterator[Group]:
        """Yields the groups to send. After a strict call's refusal, only those that could hold an earlier one."""
        return (group for group in self.groups if group.indices[0] < self._first_refused)

    def size(self, group: Group) -> int:
        """Returns the bytes of a group's padded embeddings."""
        return len(group.indices) * group.width * self._templates.dim * 4

    def request(self, group: Group, lease: Lease | None = None) -> tuple[Header, tuple[Any, ...]]:
        """Builds a group's request, from any thread. With a `lease`, the embeddings are written to shared memory."""
        templates, indices = self._templates, group.indices
        shape = len(indices), group.width, templates.dim
        columns = templates.lengths[indices].astype(np.int32), templates.roles[indices]
        if lease:
            templates.padded(indices, group.width, lease.floats.reshape(shape))
            return Header(PADDED, shape, self._strict, lease.location), columns
        if len(indices) == 1 and (rows := templates[indices.item()]).dtype == np.float32 and len(rows) == group.width:
            return Header(PADDED, shape, self._strict), (np.ascontiguousarray(rows), *columns)
        return Header(PADDED, shape, self._strict), (templates.padded(indices, group.width), *columns)

    def accept(self, group: Group, answer: Tensors | TemplateError) -> Group | None:
        """Records the response to `request(group)`, or the server's refusal. Returns what is left to send, if any."""
        if isinstance(answer, TemplateError):
            return self._refuse(group, answer)
        fingerprint = answer["fingerprint"].item(0)
        if self.fingerprint not in (None, fingerprint):
            raise ModelChangedError
        self.fingerprint = fingerprint
        if np.count_nonzero(status := answer["status"][:, 0]):
            if not _KNOWN_CAUSES.issuperset(status.tolist()):
                raise ServerError("the server refused a template for a cause that only a newer client knows")
            self._record_refusal(group.indices[status != 0].item(0))
        group.collect(answer, self._templates, self._outputs)
        return None

    def result(self) -> Result:
        """Returns the call's result, or raises its first refusal if the call is strict."""
        self._outputs.refuse_zero_rows(self._templates)
        return self._outputs.result(self._templates, self.fingerprint or 0, self.limits.row_norm, self._strict)

    def _refuse(self, group: Group, refusal: TemplateError) -> Group | None:
        if (position := int(refusal.template)) >= len(group.indices):
            raise malformed_response()
        self._outputs.status[group.indices[position]] = refusal.cause
        self._record_refusal(group.indices.item(position))
        if self._strict or len(group.indices) == 1:
            return None
        return Group(np.delete(group.indices, position), group.width)  # servers of version 0.1 are always strict

    def _record_refusal(self, index: int) -> None:
        if self._strict:
            self._first_refused = min(self._first_refused, index)


def _plan(templates: Templates, limits: Limits) -> list[Group]:
    """Returns one group for a small call, and otherwise groups of similar length."""
    count, row_bytes = len(templates), templates.dim * 4
    width = next((width for width in limits.widths if width >= templates.longest), templates.longest)
    padded = count * width * row_bytes
    padding = padded - int(templates.offsets[-1]) * row_bytes
    if count == 1 or (count <= limits.max_batch and padded <= REQUEST_BYTES and padding <= _FREE_PADDING_BYTES):
        return [Group(np.arange(count), width)]
    return list(groups(templates.lengths, limits.max_batch, REQUEST_BYTES // row_bytes, limits.widths))
