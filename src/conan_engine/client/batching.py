"""Lets small calls that are in flight together share requests, as a request costs far more than a template does.

A call that finds the servers idle is sent at once, by its own caller. Any other joins the open batch, which is sent
when it has half of all the calls under way, when it is full, or after `MAX_WAIT_SECONDS`. Callers in a loop so settle
into two batches, one of which is prepared while the server computes the other. Each further server adds a batch.
"""

import threading
from collections.abc import Awaitable, Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from conan_engine.client.call import Wanted
from conan_engine.client.pacing import REQUEST_BYTES
from conan_engine.client.replica import Replica
from conan_engine.client.runtime import Runtime, Task
from conan_engine.errors import AccessError, DeadlineError, InputError, ModelChangedError, UnreachableError
from conan_engine.protocol import Limits
from conan_engine.result import Outputs
from conan_engine.templates import Templates

SMALL_BYTES = 512 << 10
"""A call with more rows than this, as float32, gains little from sharing a request."""
MAX_WAIT_SECONDS = 0.01

Answer = tuple[Outputs, int]
"""A call's outputs, and the fingerprint of the model that computed them."""
Send = Callable[[Templates, Replica, Limits, Wanted], Awaitable[Answer]]

_COMMON_FAILURES = (AccessError, DeadlineError, ModelChangedError, UnreachableError)
"""Each call would have met these alone. After any other failure, which one call may have caused, each is sent alone."""


class _Member(NamedTuple):
    templates: Templates
    weights: bool


class _Batch:
    """Calls that share a request."""

    def __init__(self, runtime: Runtime, pinned: Replica, limits: Limits) -> None:
        self.pinned, self.limits = pinned, limits
        self.task: Task | None = None  # until it ends
        self.members: list[_Member] = []
        self.cancelled: set[int] = set()  # indices into `members`
        self.templates = self.size = 0
        self.is_due, self.has_ended = runtime.event(), runtime.latch()
        self.answers: dict[int, Outputs] = {}
        self.fingerprint = 0
        self.failure: BaseException | None = None


class Batcher:
    """Carries out the small calls of one client."""

    def __init__(self, runtime: Runtime, servers: int) -> None:
        self._runtime, self._servers = runtime, servers
        self._lock = threading.Lock()
        self._open: _Batch | None = None
        self._calls = 0  # that haven't returned, wherever they are

    async def submit(self, send: Send, templates: Templates, pinned: Replica, limits: Limits, wanted: Wanted) -> Answer:
        """Returns what `send` would for this call. Cancelling it affects no other."""
        batch, index, is_counted = None, 0, False
        try:
            with self._lock:
                self._calls, is_counted = self._calls + 1, True
                if self._open or self._calls > self._servers + 1:
                    batch = self._join(send, _Member(templates, wanted.weights), pinned, limits)
                    index = len(batch.members) - 1 if batch else 0
            answer = batch and await self._await_share(batch, index)
            return answer or await send(templates, pinned, limits, wanted)
        finally:
            with self._lock:
                self._calls -= is_counted
                self._close_if_due()

    async def _await_share(self, batch: _Batch, index: int) -> Answer | None:
        """Returns one call's share of a batch's answer, or None if that call must be sent alone."""
        try:
            await self._runtime.wait(batch.has_ended)
        except BaseException:
            batch.cancelled.add(index)
            if batch is not self._open and len(batch.cancelled) == len(batch.members) and (task := batch.task):
                task.cancel()
            raise
        if share := batch.answers.get(index):  # copies, so that a result which is kept holds nobody else's
            return Outputs(share.vectors.copy(), share.weights.copy(), share.status.copy()), batch.fingerprint
        if isinstance(batch.failure, _COMMON_FAILURES):
            raise copy(batch.failure)
        return None

    def _join(self, send: Send, member: _Member, pinned: Replica, limits: Limits) -> _Batch | None:
        """Adds a call to the open batch, or to a new one if it doesn't fit there. The caller holds the lock.

        Returns None if no task can be started for a new batch, as while the interpreter exits.
        """
        count, size = len(member.templates.lengths), member.templates.offsets.item(-1) * limits.dim * 4
        batch = self._open
        if batch and (
            batch.templates + count > limits.max_batch
            or batch.size + size > REQUEST_BYTES
            or (batch.limits is not limits and batch.limits != limits)
        ):
            self._close(batch)
        if not (batch := self._open):
            batch = _Batch(self._runtime, pinned, limits)
            try:
                batch.task = self._runtime.start(partial(self._carry, send, batch))
            except InputError:
                return None
            batch.task.add_done_callback(partial(self._end, batch))
            self._open = batch
        batch.members.append(member)
        batch.templates += count
        batch.size += size
        self._close_if_due()
        return batch

    def _close_if_due(self) -> None:
        if (batch := self._open) and len(batch.members) * (self._servers + 1) >= self._calls:
            self._close(batch)

    def _close(self, batch: _Batch) -> None:
        """Has a batch sent, if it is still open. The caller holds the lock."""
        if self._open is batch:
            self._open = None
            batch.is_due.set()

    async def _carry(self, send: Send, batch: _Batch) -> None:
        """Waits until a batch is due, and sends the calls that are still wanted."""
        await self._runtime.wait_at_most(batch.is_due, MAX_WAIT_SECONDS)
        with self._lock:
            self._close(batch)
        if members := {index: one for index, one in enumerate(batch.members) if index not in batch.cancelled}:
            parts = [one.templates for one in members.values()]
            wanted = Wanted(strict=False, weights=any(one.weights for one in members.values()))
            outputs, batch.fingerprint = await send(Templates.join(parts), batch.pinned, batch.limits, wanted)
            batch.answers = dict(zip(members, outputs.split(parts), strict=True))

    def _end(self, batch: _Batch, task: Any) -> None:
        """Wakes a batch's callers, however its task ended."""
        batch.failure = None if task.cancelled() else task.exception()
        with self._lock:
            batch.task = None
            self._close(batch)
        batch.has_ended.set()
