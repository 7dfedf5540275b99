"""The real model, with the fault that the first value of a request's first template asks for."""

import itertools
import time
from pathlib import Path

from conan_engine.serving.messages import read_request, write_response
from conan_engine.serving.model import ServedModel

SLOW, CRASH, MISSHAPEN, RESTLESS, REPLACED, NEWER = range(101, 107)


class TritonPythonModel:
    def initialize(self, args):
        self.model, self.requests, self.replaced = ServedModel.load(args), itertools.count(), itertools.count()
        self.folder = Path(args["model_repository"])
        run = self.model.engine.run

        def run_or_crash(templates):
            if any(templates[i][0, 0] == CRASH for i in range(len(templates))):
                raise OSError("/a/private/path")
            return run(templates)

        self.model.engine.run = run_or_crash

    def execute(self, requests):
        inputs = [read_request(request) for request in requests]
        answers = self.model.answer(inputs)
        for request, answer in zip(inputs, answers, strict=True):
            fault = request["embeddings"][0, :1, 0].sum()
            if fault == SLOW:
                (self.folder / "busy").touch()
                time.sleep(1)
            elif fault == MISSHAPEN:
                answer["weights"] = answer["weights"][:, 1:].copy()
            elif fault == NEWER:
                answer["status"][:] = 99
            elif fault == RESTLESS:
                answer["fingerprint"][:] = next(self.requests)
            elif fault == REPLACED and not next(self.replaced):
                answer["fingerprint"][:], answer["vectors"][:] = 1, 0
        return [write_response(answer) for answer in answers]
