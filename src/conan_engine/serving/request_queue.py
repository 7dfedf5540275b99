"""The bounded queue of one model instance, and the thread that drains it in batches of bounded size.

Triton's own bound, `max_queue_size`, has a fault: with it, nothing wakes the batcher when an instance comes free, and a
request that arrived meanwhile waits up to 500 ms. So Triton's queue is left unbounded, and is kept empty instead. When
more than a short batch is waiting there, all of it moves here at once, where each request is queued or refused.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from conan_engine.errors import OverloadedError
from conan_engine.serving.model import Answer, Request

Reply = Callable[[Answer], None]
Compute = Callable[[list[Request]], list[Answer]]

QUEUE_BYTES, QUEUE_TEMPLATES = 512 << 20, 16_384
"""They bound the memory and the work that wait, however large the requests are."""
BATCH_BYTES = 32 << 20
"""The row budget, padding included: 16,384 rows of 512. A larger request runs alone."""


class _Waiting(NamedTuple):
    request: Request
    reply: Reply
    since: float


class RequestQueue:
    """Computes batches with `answer`, never on two threads at once. The worker thread first calls `prepare`."""

    def __init__(self, answer: Compute, max_requests: int, max_batch: int, prepare: Callable[[], None]) -> None:
        self.waited = 0.0  # seconds, summed over all requests
        self._answer, self._max_requests, self._max_batch = answer, max_requests, max_batch
        self._queue: deque[_Waiting] = deque()
        self._bytes = self._templates = 0
        self._working = self._closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, args=[prepare], name="request queue", daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._queue)

    def submit(self, requests: list[Request], reply_to: Callable[[int], Reply]) -> Sequence[Answer | None]:
        """Returns each request's answer, or None if it will go to `reply_to(index)` later. One thread calls this."""
        # Triton fills a batch from its queue, so one that is at most half full has left little or nothing behind.
        if not self._working and len(requests) <= self._max_requests and _fits(requests, self._max_batch // 2):
            return self._answer(requests)
        answers: list[Answer | None] = []
        with self._changed:
            for index, request in enumerate(requests):
                rows = request.embeddings
                has_room = self._bytes + rows.nbytes <= QUEUE_BYTES and self._templates + len(rows) <= QUEUE_TEMPLATES
                if self._queue and not (has_room and len(self._queue) < self._max_requests):
                    answers.append(OverloadedError("Exceeds maximum queue size"))  # in Triton's own words
                else:
                    self._queue.append(_Waiting(request, reply_to(index), time.monotonic()))
                    self._bytes += rows.nbytes
                    self._templates += len(rows)
                    answers.append(None)
            self._working = True
            self._changed.notify()
        return answers

    def close(self) -> None:
        """Answers the queued requests, and ends the worker thread."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self, prepare: Callable[[], None]) -> None:
        prepare()
        while batch := self._take():
            self._run(batch)
            del batch  # it holds the server's memory, which must be free during the wait for the next

    def _take(self) -> list[_Waiting]:
        """Waits for requests, and returns the next batch. It is empty once the queue is closed."""
        with self._changed:
            while not self._queue and not self._closed:
                self._working = False
                self._changed.wait()
            batch: list[_Waiting] = []
            templates = size = 0
            while self._queue:
                rows = self._queue[0].request.embeddings
                templates, size = templates + len(rows), size + rows.nbytes
                if batch and (templates > self._max_batch or size > BATCH_BYTES):
                    break
                batch.append(self._queue.popleft())
                self._bytes -= rows.nbytes
                self._templates -= len(rows)
                self.waited += time.monotonic() - batch[-1].since
            return batch

    def _run(self, batch: list[_Waiting]) -> None:
        # This thread must outlive any failure, or all that is queued would wait forever.
        try:
            answers = self._answer([one.request for one in batch])
        except Exception as error:
            logging.getLogger(__name__).exception("a batch failed")
            answers = [error.with_traceback(None)] * len(batch)
        for one, answer in zip(batch, answers, strict=True):
            try:
                one.reply(answer)
            except Exception:
                logging.getLogger(__name__).exception("an answer couldn't be sent")


def _fits(requests: list[Request], max_templates: int) -> bool:
    """Returns whether the requests are small enough to be computed at once, on Triton's own thread."""
    templates = size = 0
    for request in requests:
        rows = request.embeddings
        templates, size = templates + len(rows), size + rows.nbytes
    return templates <= max_templates and size <= BATCH_BYTES
