"""Streams templates to the server. Those that arrive while it is busy make up the next batch."""

from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.core import Core
from conan_engine.client.runtime import Task
from conan_engine.errors import InputError, TemplateError
from conan_engine.templates import Templates

OnRefusal = Callable[[TemplateError], object]

BATCH_TEMPLATES = 512
BATCH_BYTES = 8 << 20
"""The source isn't read further while the next batch has reached either size."""
_BATCHES_IN_FLIGHT = 2


@dataclass(frozen=True, eq=False, slots=True)
class StreamResult:
    """The result for one template of a stream."""

    index: int  # the template's position in the stream
    vector: NDArray[np.float32]  # [D], unit length
    weights: NDArray[np.float32]  # [N]
    fingerprint: int  # it can change from one result to the next

    def __repr__(self) -> str:
        return f"<result {self.index} of a stream, fingerprint {self.fingerprint}>"


class _Item(NamedTuple):
    position: int
    rows: NDArray[Any]
    role: int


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
    """A reader task fills `_queue` from the source, and `next` sends it in batches and hands out the results.

    Each counter has one writer, so they need no lock.
    """

    def __init__(self, core: Core, source: AsyncIterable[Any], role: Any, on_refusal: OnRefusal | None) -> None:
        core.check_usable()
        self._core, self._runtime, self._role, self._on_refusal = core, core.runtime, role, on_refusal
        self._queue: deque[_Item | TemplateError] = deque()
        self._batches: deque[Task] = deque()
        self._ready: deque[StreamResult | TemplateError] = deque()
        self._arrived, self._taken = self._runtime.event(), self._runtime.event()
        self._bytes_read = self._bytes_taken = 0
        self._source_ended = self._is_closed = False
        self._failure: BaseException | None = None
        self._reader = self._runtime.start(partial(self._read, source), daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._taken.set()
        for task in (self._reader, *self._batches):
            task.cancel()

    async def next(self) -> StreamResult | None:
        """Returns the next result, or None at the end. An error of the source is raised after its last result."""
        while True:
            while self._ready:
                if isinstance(one := self._ready.popleft(), StreamResult):
                    return one
                if self._on_refusal is None:
                    raise one
                self._on_refusal(one)
            self._arrived.clear()
            source_ended = self._source_ended
            self._send_queue()
            if self._batches:
                self._ready.extend(await self._runtime.result(self._batches[0]))
                self._batches.popleft()
                self._send_queue()
            elif not source_ended:
                await self._runtime.wait(self._arrived)
            elif self._failure:
                raise self._failure
            else:
                return None

    def _send_queue(self) -> None:
        if self._queue and len(self._batches) < _BATCHES_IN_FLIGHT:
            batch = [self._queue.popleft() for _ in range(len(self._queue))]
            self._bytes_taken += sum(one.rows.nbytes for one in batch if isinstance(one, _Item))
            self._taken.set()
            self._batches.append(self._runtime.start(partial(self._aggregate, batch)))

    async def _read(self, source: AsyncIterable[Any]) -> None:
        try:
            index = 0
            async for given in source:
                item, index = self._item(index, given), index + 1
                self._bytes_read += item.rows.nbytes if isinstance(item, _Item) else 0
                self._queue.append(item)
                self._arrived.set()
                while self._is_full():
                    self._taken.clear()
                    if self._is_full():
                        await self._runtime.wait(self._taken)
                if self._is_closed:
                    return
        except BaseException as error:  # even a cancellation or an exit must not pass for the stream's end
            self._failure = error
        finally:
            self._source_ended = True
            self._arrived.set()

    def _is_full(self) -> bool:
        is_full = len(self._queue) >= BATCH_TEMPLATES or self._bytes_read - self._bytes_taken >= BATCH_BYTES
        return is_full and not self._is_closed

    def _item(self, index: int, given: Any) -> _Item | TemplateError:
        """Checks the form of one item of the source, and copies its rows."""
        if self._role is None and not (isinstance(given, tuple) and len(given) == 2):
            raise InputError("give the stream a role, or make each of its items a pair (template, role)")
        rows, role = given if self._role is None else (given, self._role)
        try:
            read = Templates.read([rows], None, role if isinstance(role, str | int) else [role], None).on_host()
        except TemplateError as refusal:
            return refusal.named(index)
        return _Item(index, read[0].copy(), read.roles.item())  # a source may fill the same buffer again

    async def _aggregate(self, batch: list[_Item | TemplateError]) -> list[StreamResult | TemplateError]:
        answers: list[StreamResult | TemplateError] = [one for one in batch if isinstance(one, TemplateError)]
        if (items := [one for one in batch if isinstance(one, _Item)]) and not self._is_closed:
            rows, roles = [one.rows for one in items], [one.role for one in items]
            result = await self._core.aggregate(rows, roles, None, strict=False)
            for index, (one, vector, weights) in enumerate(zip(items, result.vectors, result.weights, strict=True)):
                if refusal := result.errors.get(index):
                    answers.append(refusal.named(one.position))
                else:  # copies, so that a result which is kept doesn't keep its whole batch
                    answers.append(StreamResult(one.position, vector.copy(), weights.copy(), result.fingerprint))
        return sorted(answers, key=lambda one: one.index if isinstance(one, StreamResult) else int(one.template))
