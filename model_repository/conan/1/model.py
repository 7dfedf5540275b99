"""CoNAN on Triton's python backend. The server's Python needs conan-engine with its `serve` or `gpu` extra."""

from typing import Any

import triton_python_backend_utils as pb_utils

from conan_engine.errors import ConanError
from conan_engine.serving.messages import read_request, write_response
from conan_engine.serving.model import ServedModel


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        try:
            self.model = ServedModel.load(args)
        except ConanError as error:
            raise pb_utils.TritonModelException(str(error)) from None

    def execute(self, requests: list[Any]) -> list[Any]:
        return [write_response(answer) for answer in self.model.answer([read_request(one) for one in requests])]
