"""Stands in for Triton's onnxruntime backend: joins a batch of equal shapes, runs model.onnx, and notes each batch."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils  # noqa: F401

from conan_engine.protocol import PADDED
from conan_engine.serving.messages import read_inputs, write_response


class TritonPythonModel:
    def initialize(self, args):
        self.folder = Path(json.loads(args["model_config"])["parameters"]["notes"]["string_value"])
        self.session = onnxruntime.InferenceSession(Path(args["model_repository"], "1", "model.onnx"))

    def execute(self, requests):
        inputs, names = [read_inputs(request) for request in requests], [port.name for port in PADDED.outputs]
        joined = {port.name: np.concatenate([one[port.name] for one in inputs]) for port in PADDED.inputs}
        outputs = dict(zip(names, self.session.run(names, joined), strict=True))
        with (self.folder / ".batches.jsonl").open("a") as notes:
            print(json.dumps([*joined["embeddings"].shape[:2], int(outputs["status"].max())]), file=notes)
        stops = np.cumsum([len(one["role"]) for one in inputs])[:-1]
        parts = zip(*(np.split(outputs[name], stops) for name in names), strict=True)
        return [write_response(dict(zip(names, part, strict=True))) for part in parts]
