"""One instance of the python-backend model, as Triton calls it. It can be imported only inside that backend."""

from __future__ import annotations

import json
import os
import signal
from functools import partial
from typing import Any

import triton_python_backend_utils as pb_utils

from conan_engine.errors import ConanError
from conan_engine.protocol import Tensors
from conan_engine.serving.backlog import Answer, Backlog
from conan_engine.serving.messages import read_request, write_response
from conan_engine.serving.metrics import Meter
from conan_engine.serving.model import HANG_SECONDS, HANG_VARIABLE, MAX_QUEUE, ServedModel, select_device


class Instance:
    def initialize(self, args: dict[str, str]) -> None:
        try:
            self.model = ServedModel.load(args)
        except ConanError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        config = json.loads(args["model_config"])
        max_queue = int(config["parameters"].get("max_queue", {}).get("string_value", MAX_QUEUE))
        self._hang_seconds = float(os.environ.get(HANG_VARIABLE, HANG_SECONDS))
        self._backlog = Backlog(self._answer, max_queue, config["max_batch_size"], partial(select_device, args))
        self._meter = Meter(args, self._backlog)

    def execute(self, requests: list[Any]) -> list[Any]:
        inputs = [read_request(request) for request in requests]
        answers = self._backlog.submit(
            inputs, lambda index: partial(self._reply, requests[index].get_response_sender(), inputs[index])
        )
        return [None if one is None else self._response(read, one) for read, one in zip(inputs, answers, strict=True)]

    def finalize(self) -> None:
        self._backlog.close()
        self._meter.close()

    def _answer(self, requests: list[Tensors]) -> list[Answer]:
        # SIGALRM ends the process, whatever it is stuck in. A probe could miss the hang, as other instances answer.
        signal.setitimer(signal.ITIMER_REAL, self._hang_seconds)
        try:
            return self.model.answer(requests)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _response(self, request: Tensors, answer: Answer) -> Any:
        self._meter.note(request, answer)
        return write_response(answer)

    def _reply(self, sender: Any, request: Tensors, answer: Answer) -> None:
        sender.send(self._response(request, answer), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
