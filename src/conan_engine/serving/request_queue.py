"""The bounded queue of one model instance, and the thread that drains it in batches of bounded size.

Triton's own bound, `max_queue_size`, has a fault: with it, nothing wakes the batcher when an instance comes free, and a
request that arrived meanwhile waits up to 500 ms. So Triton's queue is left unbounded, and is kept empty instead. When
more than a short batch is waiting there, all of it moves here at once, where each request is queued or refused.

Once requests wait about as long as their clients do, first come first served would compute each just as its client
gives up, and answer none. So the queue passes over those that are late, and serves the oldest that can still be in
time. It doesn't refuse the late ones, as their clients would only send them again sooner, which costs the server more.
A large request that arrives behind more work than its timeout is shed: it waits to be refused, without rows. Faulting
in memory for all the rows of a burst would take so long that yet more requests gathered in Triton.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from conan_engine.errors import OverloadedError
from conan_engine.protocol import PACKED, PADDED
from conan_engine.serving.model import DROPPED, Answer, Request

Compute = Callable[[list[Request]], list[Answer]]

QUEUE_BYTES, QUEUE_TEMPLATES = 512 << 20, 16_384
"""They bound the memory and the work that wait, however large the requests are."""
MIN_BATCH_BYTES, MAX_BATCH_BYTES = 4 << 20, 32 << 20
_BATCH_SECONDS = 0.03
"""A batch has the rows that take about this long, within the bounds above. A larger request runs alone."""
_DRAIN_SECONDS = 0.25
"""How long Triton's thread waits for the worker to finish, so that batches can bypass the queue again."""
_LATE = 2 / 3
"""A request is late once it has waited for this share of its client's timeout."""
_LARGE_BYTES = 1 << 20
"""From this size on, a request may be shed, and a batch is timed for that purpose."""
_CANCELLATION_SECONDS = 0.05
"""Asking whether a request was cancelled is a round trip to Triton's process, so most requests aren't asked about.

An old one is, and so is a large one, which may have waited in Triton for longer than it has here.
"""


class AbandonedError(OverloadedError):
    """A request's client stopped waiting for it before its turn came, or would have done so."""


class Caller(NamedTuple):
    """The client of a queued request."""

    reply: Callable[[Answer], None]
    is_cancelled: Callable[[], bool]  # Triton knows this only over gRPC
    timeout: float  # seconds; infinite unless the request states it
    drop_rows: Callable[[], None]  # frees the request's rows, after which `reply` takes only an error


class Sizes(NamedTuple):
    """What a model's config says about its queue and its batches."""

    max_requests: int  # in the queue
    max_batch: int  # templates
    triton_batch: int  # up to which Triton joins requests, along their first axis


class _Waiting(NamedTuple):
    request: Request
    caller: Caller
    since: float


class _Timing(NamedTuple):
    """How long a batch took."""

    seconds: float
    size: int  # bytes
    templates: int


class RequestQueue:
    """Computes batches with `answer`, never on two threads at once. The worker thread first calls `prepare`.

    While a batch has run for more than `stall_seconds`, `submit` blocks. Triton counts each of its calls as a finished
    batch, from which a health check would otherwise conclude that a stuck model is only busy.
    """

    def __init__(self, answer: Compute, sizes: Sizes, stall_seconds: float, prepare: Callable[[], None]) -> None:
        self.waited = 0.0  # seconds, summed over all requests
        self._answer, self._sizes = answer, sizes
        self._stall_seconds, self._batch_began = stall_seconds, math.inf
        self._queue: deque[_Waiting] = deque()
        self._shed: list[_Waiting] = []
        self._bytes = self._templates = 0
        self._batch_bytes = MIN_BATCH_BYTES
        self._cancellation_ages: deque[float] = deque(maxlen=15)
        self._timings: deque[_Timing] = deque(maxlen=8)  # of large batches
        self._last_inputs = PACKED, False
        self._bypassed = 0  # requests, in full batches in a row
        self._working = self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, args=[prepare], name="request queue", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, requests: list[Request], caller_of: Callable[[int], Caller]) -> Sequence[Answer | None]:
        """Returns each request's answer, or None if it will go to `caller_of(index)` later. One thread calls this."""
        if self._may_bypass(requests):
            return self._answer(requests)
        requests = [request.kept() for request in requests]
        answers: list[Answer | None] = []
        with self._changed:
            self._changed.wait_for(lambda: time.monotonic() - self._batch_began < self._stall_seconds)
            for index, request in enumerate(requests):
                size, templates = self._bytes + request.queue_bytes, self._templates + request.queue_templates
                if self._queue and (
                    size > QUEUE_BYTES or templates > QUEUE_TEMPLATES or len(self) >= self._sizes.max_requests
                ):
                    answers.append(OverloadedError("Exceeds maximum queue size"))  # in Triton's own words
                else:
                    self._admit(request, caller_of(index))
                    answers.append(None)
            self._working = True
            self._changed.notify_all()
        return answers

    def close(self) -> None:
        """Answers the queued requests, and ends the worker thread."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join()

    def _admit(self, request: Request, caller: Caller) -> None:
        """Queues a request, or sheds it if it is large and the work ahead of it will outlast its timeout."""
        now = time.monotonic()
        may_shed = request.queue_bytes >= _LARGE_BYTES and len(self._shed) < self._sizes.max_requests
        if may_shed and self._least_wait(caller.timeout, now) > caller.timeout:
            caller.drop_rows()
            self._shed.append(_Waiting(DROPPED, caller, now))
        else:
            self._queue.append(_Waiting(request, caller, now))
            self._bytes += request.queue_bytes
            self._templates += request.queue_templates

    def _least_wait(self, timeout: float, now: float) -> float:
        """Returns a low estimate of the seconds that the queued requests with at least this timeout will take.

        It holds whether rows or templates cost the most. The other requests may be given up before their turn.
        """
        ahead = [
            request
            for request, caller, since in self._queue
            if timeout <= caller.timeout < math.inf and now - since < caller.timeout
        ]
        size, templates = _totals(ahead)
        return min((one.seconds * min(size / one.size, templates / one.templates) for one in self._timings), default=0)

    def _may_bypass(self, requests: list[Request]) -> bool:
        """Returns whether a batch may be computed at once, on Triton's thread, which saves a round trip for each reply.

        It must be short, and should have left nothing in Triton's queue. Triton fills a batch until it is full or the
        next request has other inputs. Full batches bypass the queue only for a while. Then they are handed over, so
        that the queue's bounds apply to whatever has gathered behind them.
        """
        previous, self._last_inputs = self._last_inputs, (requests[0].signature, requests[0].is_mapped)
        max_requests, max_batch, triton_batch = self._sizes
        batch_axis = templates = size = 0
        for request in requests:
            batch_axis += len(request.lengths) if request.signature is PADDED else 1
            templates, size = templates + request.queue_templates, size + request.queue_bytes
        if (
            len(requests) > max_requests
            or templates > max_batch
            or size > MIN_BATCH_BYTES
            or previous != self._last_inputs
        ):
            return False
        is_full, allowance = batch_axis > triton_batch // 2, max_batch - triton_batch
        if self._working and not is_full and size + self._bytes < MIN_BATCH_BYTES and len(self) <= max_requests // 2:
            with self._changed:  # or a steady load of small requests would never leave the queue
                self._changed.wait_for(lambda: not self._working, _DRAIN_SECONDS)
        if self._working:
            return False
        self._bypassed += len(requests)
        may_bypass = not is_full or self._bypassed <= allowance
        if not (is_full and may_bypass):
            self._bypassed = 0
        return may_bypass

    def _work(self, prepare: Callable[[], None]) -> None:
        prepare()
        while self._await_requests():
            self._run(*self._take())

    def _await_requests(self) -> bool:
        """Waits until a request is queued or shed. Returns False if none is, and the queue is closed."""
        with self._changed:
            self._batch_began = math.inf
            self._working = bool(self._queue)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue or self._shed or self._closed)
            self._batch_began = time.monotonic()
            return bool(self._queue or self._shed)

    def _take(self) -> tuple[list[_Waiting], list[_Waiting]]:
        """Removes the next batch from the queue, and the requests before it that nobody awaits any more."""
        batch: list[_Waiting] = []
        abandoned: list[_Waiting] = []
        passed_over: list[_Waiting] = []
        templates = size = 0
        with self._changed:
            now = time.monotonic()
            while self._queue:
                request = self._queue[0].request
                more_templates, more_size = templates + request.queue_templates, size + request.queue_bytes
                if batch and (more_templates > self._sizes.max_batch or more_size > self._batch_bytes):
                    break
                one = self._queue.popleft()
                age = now - one.since
                if age > one.caller.timeout or self._is_cancelled(one, age):
                    abandoned.append(one)
                elif (batch or self._queue) and self._is_late(one.caller, age):
                    passed_over.append(one)
                else:
                    batch.append(one)
                    templates, size = more_templates, more_size
            self._queue.extendleft(reversed(passed_over))
            for one in (*batch, *abandoned):
                self._bytes -= one.request.queue_bytes
                self._templates -= one.request.queue_templates
                self.waited += now - one.since
            shed, self._shed = self._shed, []
            for one in shed:  # refused once it times out, or as soon as there is no work left
                (self._shed if batch and now - one.since <= one.caller.timeout else abandoned).append(one)
        return batch, abandoned

    def _is_cancelled(self, one: _Waiting, age: float) -> bool:
        is_old = age > _CANCELLATION_SECONDS
        is_cancelled = (is_old or one.request.queue_bytes >= _LARGE_BYTES) and one.caller.is_cancelled()
        if is_cancelled and is_old:
            self._cancellation_ages.append(age)
        return is_cancelled

    def _is_late(self, caller: Caller, age: float) -> bool:
        """Returns whether a request nears its timeout, or the age at which others were cancelled.

        Not every client states its timeout. If this one proves more patient than those others, it is served first.
        """
        if age > _LATE * caller.timeout:
            return True
        return bool(self._cancellation_ages) and _LATE < age / median(self._cancellation_ages) < 1 / _LATE

    def _run(self, batch: list[_Waiting], abandoned: list[_Waiting]) -> None:
        # This thread must outlive any failure, or all that is queued would wait forever.
        _reply(abandoned, [AbandonedError("Request timeout expired")] * len(abandoned))  # Triton's words too
        if not batch:
            return
        requests, began = [one.request for one in batch], time.monotonic()
        try:
            answers = self._answer(requests)
        except Exception as error:
            logging.getLogger(__name__).exception("a batch failed")
            answers = [error.with_traceback(None)] * len(batch)
        self._record(requests, max(time.monotonic() - began, 1e-6))
        _reply(batch, answers)

    def _record(self, requests: list[Request], seconds: float) -> None:
        """Notes how long a batch took, and sets the size of the next."""
        size, templates = _totals(requests)
        self._batch_bytes = min(max(int(size / seconds * _BATCH_SECONDS), MIN_BATCH_BYTES), MAX_BATCH_BYTES)
        if size >= _LARGE_BYTES and templates:
            with self._changed:
                self._timings.append(_Timing(seconds, size, templates))


def _totals(requests: list[Request]) -> tuple[int, int]:
    """Returns the bytes of these requests' rows, and the number of their templates."""
    return sum(one.queue_bytes for one in requests), sum(one.queue_templates for one in requests)


def _reply(waiting: list[_Waiting], answers: Sequence[Answer]) -> None:
    for one, answer in zip(waiting, answers, strict=True):
        try:
            one.caller.reply(answer)
        except Exception:
            logging.getLogger(__name__).exception("an answer couldn't be sent")
