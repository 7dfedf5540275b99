"""One `aggregate` call, apart from any I/O: which requests it makes, and how their answers become its result."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.errors import ServerError
from conan_engine.client.limits import Limits
from conan_engine.client.transport import Place, Request, misfit
from conan_engine.errors import TemplateError
from conan_engine.result import Outputs, Result, Weights, refuse_first
from conan_engine.templates import Templates
from conan_engine.wire import Group, Tensors, groups

REQUEST_BYTES = 4 << 20
"""Large enough to hide a request's fixed cost, and small enough that sending overlaps with computing."""
_FREE_PADDING_BYTES = 256 << 10
"""This much padding costs less than a second request."""


class ModelChangedError(Exception):
    """The call met another model than the one it began with, and must start again."""


class Call:
    def __init__(self, templates: Templates, limits: Limits) -> None:
        self.limits, self.groups = limits, _plan(templates, limits)
        self.is_over = False  # which tells requests that are still being tried to stop
        self._templates = templates
        self._outputs = Outputs.empty(templates)
        self._fingerprint: int | None = None
        self._refusal: TemplateError | None = None
        self._first_refused = len(templates)

    def pending(self) -> Iterator[Group]:
        """The groups to send. After a refusal, only those that could hold an earlier one, which `Engine` would name."""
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
            return Request(shape, columns, shared[0])
        if len(indices) == 1 and (rows := templates[indices.item()]).dtype == np.float32 and len(rows) == group.width:
            return Request(shape, (np.ascontiguousarray(rows), *columns))
        return Request(shape, (templates.padded(indices, group.width), *columns))

    def accept(self, group: Group, answer: Tensors | TemplateError) -> None:
        """Takes the answer to `request(group)`, or the server's refusal of it."""
        if isinstance(answer, TemplateError):
            return self._refuse(group, answer)
        fingerprint = answer["fingerprint"].item(0)
        if self._fingerprint not in (None, fingerprint):
            raise ModelChangedError
        self._fingerprint = fingerprint
        try:
            refuse_first(answer["status"][:, 0])
        except TemplateError as refusal:
            return self._refuse(group, refusal)
        except ValueError:
            raise ServerError("the server refused a template for a cause that only a newer client knows") from None
        group.collect(answer, self._templates, self._outputs)

    def result(self) -> Result:
        if self._refusal is not None:
            raise self._refusal
        assert self._fingerprint is not None
        return Result(self._outputs.vectors, Weights(self._outputs.weights, self._templates.offsets), self._fingerprint)

    def _refuse(self, group: Group, refusal: TemplateError) -> None:
        if int(refusal.template) >= len(group.indices):
            raise misfit()
        index = int(group.indices[int(refusal.template)])
        if index < self._first_refused:
            self._first_refused, self._refusal = index, refusal.named(index)


def _plan(templates: Templates, limits: Limits) -> list[Group]:
    count, row_bytes = len(templates), templates.dim * 4
    width = next((width for width in limits.widths if width >= templates.longest), templates.longest)
    padded = count * width * row_bytes
    padding = padded - int(templates.offsets[-1]) * row_bytes
    if count == 1 or (count <= limits.max_batch and padded <= REQUEST_BYTES and padding <= _FREE_PADDING_BYTES):
        return [Group(np.arange(count), width)]
    return list(groups(templates.lengths, limits.max_batch, REQUEST_BYTES // row_bytes, limits.widths))
