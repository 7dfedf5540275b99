"""Streams templates to the server. Those that arrive while it is busy make up the next batch."""

import threading
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import role_code
from conan_engine.client.call import Wanted
from conan_engine.client.core import Core
from conan_engine.client.pacing import REQUEST_BYTES
from conan_engine.client.runtime import Task
from conan_engine.errors import InputError, TemplateError
from conan_engine.result import Result
from conan_engine.templates import Templates

OnRefusal = Callable[[TemplateError], object]

BATCH_TEMPLATES = 384
"""A batch is full at this many templates, or with the rows of one request."""
_BATCHES_IN_FLIGHT = 3


@dataclass(frozen=True, eq=False, slots=True)
class StreamResult:
    """The result for one template of a stream."""

    index: int  # the template's position in the stream
    vector: NDArray[np.float32]  # [D], unit length
    weights: NDArray[np.float32]  # [N]
    fingerprint: int  # it can change from one result to the next

    def __repr__(self) -> str:
        return f"<result {self.index} of a stream, fingerprint {self.fingerprint}>"


_Item = tuple[NDArray[Any], int]
"""The rows of a template, and the code of its role."""


class BlockingSource:
    """Wraps an iterable as an asynchronous one that never suspends.

    It isn't an async generator, as an event loop that runs on the same thread would try to finalise that.
    """

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return next(self._items)
        except StopIteration:
            raise StopAsyncIteration from None


class Stream:
    """A reader task fills the open batch from the source, and `next_batch` hands out the results.

    The reader sends a batch once it is full, and `next_batch` sends one of any size if none is in flight.
    """

    def __init__(self, core: Core, source: AsyncIterable[Any], role: Any, on_refusal: OnRefusal | None) -> None:
        core.check_usable()
        if isinstance(role, list | tuple) or getattr(role, "ndim", 0) > 0:
            raise InputError("a stream takes one role: for several, make each of its items a pair (template, role)")
        if on_refusal is not None and not callable(on_refusal):
            raise InputError("on_refusal must be a function, which gets each TemplateError")
        self._core, self._runtime, self._role, self._on_refusal = core, core.runtime, role, on_refusal
        self._lock = threading.Lock()  # for the open batch
        self._open: list[_Item] = []
        self._open_bytes = self._results_taken = 0
        self._batches: deque[Task] = deque()  # those in flight
        self._unreadable: dict[int, TemplateError] = {}  # by index; an empty template stands in for each
        self._arrived, self._taken = self._runtime.event(), self._runtime.event()
        self._source_ended = self._is_closed = False
        self._failure: BaseException | None = None
        self._reader = self._runtime.start(partial(self._read, source), daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        self._taken.set()
        for task in (self._reader, *self._batches):
            task.cancel()

    async def next_batch(self) -> Iterator[StreamResult] | None:
        """Returns the next results, or None at the end. An error of the source is raised after its last result."""
        while True:
            self._arrived.clear()
            source_ended = self._source_ended
            self._send(unless_in_flight=1)
            if self._batches:
                result = await self._runtime.result(self._batches[0])
                self._batches.popleft()
                self._taken.set()
                self._send(unless_in_flight=1)
                return self._results(result)
            if not source_ended:
                await self._runtime.wait(self._arrived)
            elif self._failure:
                raise self._failure
            else:
                return None

    def _results(self, batch: Result) -> Iterator[StreamResult]:
        """Yields a batch's results. Each is a copy, so that one which is kept doesn't keep the whole batch."""
        first, self._results_taken = self._results_taken, self._results_taken + len(batch.vectors)
        weights, spans = batch.weights.packed, pairwise(batch.weights.offsets.tolist())
        for index, (vector, (start, stop)) in enumerate(zip(batch.vectors, spans, strict=True)):
            if index not in batch.errors:
                yield StreamResult(first + index, vector.copy(), weights[start:stop].copy(), batch.fingerprint)
                continue
            refusal = self._unreadable.pop(first + index, batch.errors[index]).named(first + index)
            if self._on_refusal is None:
                raise refusal
            self._on_refusal(refusal)

    def _send(self, unless_in_flight: int) -> bool:
        """Sends the open batch, unless that many are in flight. Returns whether the reader may go on."""
        with self._lock:
            if self._open and len(self._batches) < unless_in_flight and not self._is_closed:
                templates, roles = zip(*self._open, strict=True)
                call = partial(self._core.aggregate, templates, np.array(roles), None, Wanted(strict=False))
                self._batches.append(self._runtime.start(call))
                self._open, self._open_bytes = [], 0
            return self._is_closed or not self._open

    async def _read(self, source: AsyncIterable[Any]) -> None:
        try:
            index = 0
            async for given in source:
                item, index = self._item(index, given), index + 1
                if len(self._open) >= BATCH_TEMPLATES or self._open_bytes + item[0].nbytes > REQUEST_BYTES:
                    self._taken.clear()
                    while not self._send(_BATCHES_IN_FLIGHT):
                        await self._runtime.wait(self._taken)
                        self._taken.clear()
                with self._lock:
                    self._open.append(item)
                    self._open_bytes += item[0].nbytes
                if not self._arrived.is_set():
                    self._arrived.set()
                if self._is_closed:
                    return
        except BaseException as error:  # even a cancellation or an exit must not pass for the stream's end
            self._failure = error
        finally:
            self._source_ended = True
            self._arrived.set()

    def _item(self, index: int, given: Any) -> _Item:
        """Copies one item of the source, which may fill the same buffer again. Its batch's call checks the rest."""
        if self._role is None and not (isinstance(given, tuple) and len(given) == 2):
            raise InputError("give the stream a role, or make each of its items a pair (template, role)")
        rows, role = given if self._role is None else (given, self._role)
        if type(rows) is not np.ndarray or rows.dtype.kind != "f":
            try:
                rows = Templates.read([rows], None, 0, None).on_host()[0]
            except TemplateError as refusal:
                self._unreadable[index], rows = refusal, np.empty((0, 0), np.float32)
        return rows.copy(), role_code(role)
