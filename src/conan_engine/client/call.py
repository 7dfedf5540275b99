"""One `aggregate` call, apart from any I/O: which requests it makes, and how their answers become its result."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from conan_engine.client.errors import ServerError
from conan_engine.client.limits import Limits
from conan_engine.client.transport import Request
from conan_engine.errors import TemplateError
from conan_engine.result import Outputs, Result, Weights, refuse_first
from conan_engine.templates import Templates
from conan_engine.wire import Group, Tensors, groups

REQUEST_BYTES = 4 << 20
"""Large enough to hide a request's fixed cost, and small enough that sending overlaps with computing."""
_FREE_PADDING_BYTES = 256 << 10
"""This much padding costs less than a second request."""


class MixedModelsError(Exception):
    """The served model changed during the call, which must start again."""


class Call:
    def __init__(self, templates: Templates, limits: Limits) -> None:
        self._templates = templates
        self._outputs = Outputs.empty(templates)
        self._fingerprint: int | None = None
        self._refusal: TemplateError | None = None
        self._first_refused = len(templates)
        self.groups = _plan(templates, limits)

    def pending(self) -> Iterator[Group]:
        """The groups to send. After a refusal, only those that could hold an earlier one, which `Engine` would name."""
        return (group for group in self.groups if group.indices[0] < self._first_refused)

    def size(self, group: Group) -> int:
        return len(group.indices) * group.width * self._templates.dim * 4

    def request(self, group: Group) -> Request:
        """Refers to the caller's rows where they are float32 already. It may be called from any thread."""
        templates, embeddings = self._templates, []
        with np.errstate(over="ignore", invalid="ignore"):  # what overflows float32 is refused by its magnitude
            for index in group.indices.tolist():
                rows = np.ascontiguousarray(templates[index], np.float32)
                embeddings += [rows, bytes((group.width - len(rows)) * templates.dim * 4)]
        lengths, roles = templates.lengths[group.indices].astype(np.int32), templates.roles[group.indices]
        return Request((len(group.indices), group.width, templates.dim), (embeddings, [lengths], [roles]))

    def accept(self, group: Group, answer: Tensors | TemplateError) -> None:
        """Takes the answer to `request(group)`, or the server's refusal of it."""
        if isinstance(answer, TemplateError):
            return self._refuse(group, answer)
        fingerprint = int(answer["fingerprint"][0, 0])
        if self._fingerprint not in (None, fingerprint):
            raise MixedModelsError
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
