"""One instance of the python-backend model, as Triton calls it."""

import json
import os
import signal
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from conan_engine.errors import ConanError
from conan_engine.serving.messages import is_strict, read_request, write_response
from conan_engine.serving.metrics import Metrics
from conan_engine.serving.model import HANG_SECONDS, HANG_VARIABLE, Answer, Request, ServedModel, select_device
from conan_engine.serving.request_queue import RequestQueue

_MAX_QUEUE = 256
"""The requests that may wait for an instance, unless the config's parameter `max_queue` says otherwise."""


class Instance:
    """Has the methods that Triton's python backend calls: `initialize`, `execute` for each batch, and `finalize`."""

    def initialize(self, args: dict[str, str]) -> None:
        try:
            self.model = ServedModel.load(args)
        except ConanError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        config = json.loads(args["model_config"])
        max_queue = int(config["parameters"].get("max_queue", {}).get("string_value", _MAX_QUEUE))
        self._hang_seconds = float(os.environ.get(HANG_VARIABLE, HANG_SECONDS))
        self._queue = RequestQueue(self._answer, max_queue, config["max_batch_size"], partial(select_device, args))
        self._metrics = Metrics(args, self._queue)

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [Request(**read_request(request), strict=is_strict(request)) for request in requests]
        answers = self._queue.submit(
            inputs, lambda index: partial(self._reply, requests[index].get_response_sender(), inputs[index])
        )
        return [None if one is None else self._response(read, one) for read, one in zip(inputs, answers, strict=True)]

    def finalize(self) -> None:
        self._queue.close()
        self._metrics.close()

    def _answer(self, requests: list[Request]) -> list[Answer]:
        # SIGALRM ends the process, whatever it is stuck in. A probe could miss the hang, as other instances answer.
        signal.setitimer(signal.ITIMER_REAL, self._hang_seconds)
        try:
            return self.model.answer(requests)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _response(self, request: Request, answer: Answer) -> Any:
        self._metrics.record(request, answer)
        return write_response(answer)

    def _reply(self, sender: Any, request: Request, answer: Answer) -> None:
        sender.send(self._response(request, answer), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
