"""One instance of the python-backend model, as Triton calls it."""

import json
import math
import os
import signal
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from conan_engine.errors import ConanError
from conan_engine.serving.messages import make_pool_private, read_request, release_pages, write_response
from conan_engine.serving.metrics import Metrics
from conan_engine.serving.model import (
    DROPPED,
    HANG_SECONDS,
    HANG_VARIABLE,
    Answer,
    Request,
    ServedModel,
    device_labels,
    select_device,
)
from conan_engine.serving.request_queue import Caller, RequestQueue, Sizes

_MAX_QUEUE = 256
"""The requests that may wait for an instance, unless the config's parameter `max_queue` says otherwise."""


class Instance:
    """Has the methods that Triton's python backend calls: `initialize`, `execute` for each batch, and `finalize`."""

    def initialize(self, args: dict[str, str]) -> None:
        make_pool_private()
        try:
            self.model, labels = self._load(args)
        except ConanError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        config = json.loads(args["model_config"])
        max_queue = int(config["parameters"].get("max_queue", {}).get("string_value", _MAX_QUEUE))
        self._hang_seconds = float(os.environ.get(HANG_VARIABLE, HANG_SECONDS))
        prepare, stall_seconds = partial(select_device, args), self._hang_seconds / 10
        preferred = config.get("dynamic_batching", {}).get("preferred_batch_size")
        sizes = Sizes(max_queue, self.model.max_batch, max(preferred or [self.model.max_batch]))
        self._queue = RequestQueue(self._answer, sizes, stall_seconds, prepare)
        self._metrics = Metrics(args, self._queue, labels)

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [self._read(request) for request in requests]
        answers = self._queue.submit(inputs, lambda index: self._caller(requests[index], inputs[index]))
        return [None if one is None else self._response(read, one) for read, one in zip(inputs, answers, strict=True)]

    def finalize(self) -> None:
        self._queue.close()
        self._metrics.close()

    def _load(self, args: dict[str, str]) -> tuple[ServedModel, dict[str, str]]:
        """Returns the warm model, and the labels that name its engine and device in the metrics."""
        model = ServedModel.load(args)
        return model, device_labels(model.engine)

    @staticmethod
    def _read(request: Any) -> Request:
        return read_request(request)

    def _restart_hang_timer(self) -> None:
        # SIGALRM ends the process, whatever it is stuck in. A probe could miss the hang, as other instances answer.
        signal.setitimer(signal.ITIMER_REAL, self._hang_seconds)

    def _answer(self, requests: list[Request]) -> list[Answer]:
        self._restart_hang_timer()
        try:
            return self.model.answer(requests)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _response(self, request: Request, answer: Answer) -> Any:
        self._metrics.record(request, answer)
        _release(request)
        return write_response(answer)

    def _caller(self, source: Any, request: Request) -> Caller:
        """Returns the means to answer one of Triton's requests after `execute` has returned."""
        sender = source.get_response_sender()
        if not isinstance(request.rows, np.ndarray):  # nothing may hold Triton's tensor on the GPU by then
            request = request._replace(rows=np.empty(0))

        def reply(answer: Answer) -> None:
            sender.send(self._response(request, answer), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

        def drop_rows() -> None:
            nonlocal request
            _release(request)
            request = DROPPED

        return Caller(reply, sender.is_cancelled, source.timeout() / 1e6 or math.inf, drop_rows)


def _release(request: Request) -> None:
    """Returns a request's memory to the system if it is large, and is Triton's own."""
    release_pages(request.lengths, request.roles, *([] if request.is_mapped else [request.rows]))
