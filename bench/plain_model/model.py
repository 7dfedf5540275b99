"""Plain PyTorch on the python backend, with CoNAN's signature: what one would serve without this project."""

from pathlib import Path

import numpy as np
import triton_python_backend_utils  # noqa: F401  # first, as under `serve` it sets the path that finds the rest

import peers
from conan_engine.arguments import row_mask
from conan_engine.checkpoint import Checkpoint
from conan_engine.serving.messages import read_inputs, write_response
from conan_engine.serving.model import CHECKPOINT_FILE


class TritonPythonModel:
    def initialize(self, args):
        checkpoint = Checkpoint.load(Path(args["model_repository"], args["model_version"], CHECKPOINT_FILE))
        self.plain, self.fingerprint = peers.Plain(checkpoint), checkpoint.fingerprint

    def execute(self, requests):
        return [write_response(self.answer(**read_inputs(request))) for request in requests]

    def answer(self, embeddings, lengths, role):
        mask = row_mask(lengths, embeddings.shape[1])
        vectors, packed = self.plain(embeddings[mask], lengths.ravel(), role.ravel())
        weights = np.zeros(mask.shape, np.float32)
        weights[mask] = packed.numpy()
        status, fingerprint = np.zeros(role.shape, np.int32), np.full(role.shape, self.fingerprint, np.int64)
        return {"vectors": vectors.numpy(), "weights": weights, "status": status, "fingerprint": fingerprint}
