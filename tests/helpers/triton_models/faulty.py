"""The real model, with the fault that the first value of a request's first template asks for."""

import itertools
import json
import time
from pathlib import Path

import triton_python_backend_utils  # noqa: F401

from conan_engine.serving.instance import Instance

SLOW, CRASH, MISSHAPEN, RESTLESS, REPLACED, NEWER, HANG, HELD, POISON, COSTLY, OLDER = range(101, 112)


class TritonPythonModel(Instance):
    def initialize(self, args):
        super().initialize(args)
        self.requests, self.replaced, self.poisoned = itertools.count(), itertools.count(), False
        self.notes = Path(json.loads(args["model_config"])["parameters"]["notes"]["string_value"])
        self.run, self.model.engine.run = self.model.engine.run, self.run_or_crash
        self.answer, self.model.answer = self.model.answer, self.answer_with_faults

    def run_or_crash(self, templates):
        if templates.device is None and any(templates[i][0, 0] == CRASH for i in range(len(templates))):
            raise OSError("/a/private/path")
        return self.run(templates)

    def answer_with_faults(self, inputs):
        faults = [float(request.rows.reshape(-1)[:1].sum()) for request in inputs]
        for index, request in enumerate(inputs):
            if faults[index] == OLDER:  # version 0.1 knows neither strict nor zero rows
                inputs[index] = request._replace(rows=request.rows + ~request.rows.any(2, keepdims=True), strict=True)
        answers = self.answer(inputs)
        for request, fault, answer in zip(inputs, faults, answers, strict=True):
            vectors, weights, status, _ = (spec.name for spec in request.signature.outputs)
            if not isinstance(answer, Exception):
                answer["fingerprint"] = answer["fingerprint"].copy()  # the model's own, which it sends again
            if fault in (SLOW, HANG, HELD):
                (self.notes / ".busy").touch()
                time.sleep({SLOW: 1, HANG: 3600, HELD: 0}[fault])
                while fault == HELD and not (self.notes / ".go").exists():
                    time.sleep(0.01)
            elif fault == COSTLY:
                time.sleep(0.05)
            elif fault == POISON:
                self.poisoned = True
            elif fault == MISSHAPEN:
                answer[weights] = answer[weights][:, 1:].copy()
            elif fault == NEWER:
                answer[status][:] = 99
            elif fault == RESTLESS:
                answer["fingerprint"][:] = next(self.requests)
            elif fault == REPLACED and not next(self.replaced):
                answer["fingerprint"][:], answer[vectors][:] = 1, 0
            if self.poisoned:
                answer[vectors][:] = 0
        return answers
