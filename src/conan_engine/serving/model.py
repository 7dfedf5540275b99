"""Computes a batch of requests. Each request is answered or refused by itself, whatever the others hold."""

import json
import logging
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Array, row_mask
from conan_engine.backends import why_cuda_is_unusable
from conan_engine.config import Config
from conan_engine.engine import Engine
from conan_engine.errors import CheckpointError, InputError, TemplateError, UnavailableError
from conan_engine.protocol import PADDED, RECOGNISER_HASH, SEALED, Signature, Tensors, output_bytes, self_test_request
from conan_engine.result import Outputs, has_refusals
from conan_engine.templates import Templates

if TYPE_CHECKING:
    from conan_engine.serving.sealing import Seal

CHECKPOINT_FILE = "model.safetensors"
HANG_SECONDS, HANG_VARIABLE = 30.0, "CONAN_HANG_SECONDS"
"""A model that finishes no batch for this long is hung."""
_GPU_DISCOUNT = 32
"""Divides the queue cost of rows that are mapped on a GPU, which the server needn't hold or copy. It is an estimate."""

Answer = Tensors | Exception
"""A request's outputs, or the error to send instead."""


class Request(NamedTuple):
    """The input tensors of one request, and its `strict` parameter. Packed ones have lost their batch axis of 1."""

    signature: Signature
    rows: Array  # [B, N, D] or [R, D]; a torch tensor if it is on the GPU
    lengths: NDArray[np.int32]
    roles: NDArray[np.int32]
    strict: bool = True
    is_mapped: bool = False  # whether the rows are in the client's memory, and not in Triton's
    fault: str = ""  # why its inputs couldn't be read
    room: Array | None = None  # float32 on a GPU, which the vectors and the weights are to be written to

    @property
    def queue_bytes(self) -> int:
        """Its cost against the queue's limit on bytes."""
        return int(self.rows.nbytes if self.room is None else self.rows.nbytes // _GPU_DISCOUNT)

    @property
    def queue_templates(self) -> int:
        """Its cost against the queue's limit on templates."""
        return len(self.lengths) if self.room is None else len(self.lengths) // _GPU_DISCOUNT

    @classmethod
    def malformed(cls, fault: str) -> Self:
        nothing = np.empty(0, np.int32)
        return cls(PADDED, nothing, nothing, nothing, fault=fault)

    def kept(self) -> Self:
        """Returns the request in a form that may outlive `execute`, for which Triton's rows on a GPU are copied."""
        if isinstance(self.rows, np.ndarray) or self.is_mapped:
            return self
        rows = self.rows.clone()
        import_module("torch").cuda.current_stream().synchronize()
        return self._replace(rows=rows)


DROPPED = Request.malformed("its rows were dropped")
"""Stands in for a request that is only waiting to be refused."""


class ServedModel:
    """An engine behind the padded and the packed signature. With a `seal`, it also takes a recogniser's rows."""

    def __init__(self, engine: Engine, max_rows: int, max_batch: int, seal: "Seal | None" = None) -> None:
        self._seal = seal
        self.engine, self.max_rows, self.max_batch = engine, min(max_rows, engine.max_rows), max_batch
        self._fingerprint = np.array([[engine.fingerprint]], np.int64)

    @classmethod
    def load(cls, args: Mapping[str, str]) -> Self:
        """Loads and warms one instance. `args` is what Triton passes to `initialize`."""
        config = json.loads(args["model_config"])
        settings = {key: value["string_value"] for key, value in config["parameters"].items()}
        select_device(args)
        path = Path(args["model_repository"], args["model_version"], CHECKPOINT_FILE)
        check_row_norm = settings["check_row_norm"] != "false"
        backend = instance_backend(settings["backend"], args["model_instance_kind"] == "GPU")
        engine = Engine.load(path, backend, settings["precision"], check_row_norm=check_row_norm)
        dim = engine.config.dim
        if (declared := int(config["input"][0]["dims"][-1])) != dim:
            raise CheckpointError(f"config.pbtxt declares dimension {declared}, but the checkpoint has {dim}")
        seal = None
        if recogniser := settings.get(RECOGNISER_HASH):
            from conan_engine.serving.sealing import Seal

            check_recogniser(engine.config, recogniser)  # the version may have been added by hand
            seal = Seal(Path(args["model_repository"]))
        # Not Triton's `model_warmup`: its files would have to follow every change of checkpoint.
        templates, roles = self_test_request(dim, engine.config.row_norm)
        engine.run(Templates.read(templates, None, roles, dim))
        engine.run(Templates.read(templates[:1], None, roles[:1], dim))
        return cls(engine, int(settings["max_rows"]), config["max_batch_size"], seal)

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        """Returns an answer for each request. The well-formed requests run as one batch."""
        if len(requests) == 1:
            only = self._check(requests[0])
            return self._run([(requests[0], only)]) if isinstance(only, Templates) else [only]
        checked = [self._check(request) for request in requests]
        good = [(request, one) for request, one in zip(requests, checked, strict=True) if isinstance(one, Templates)]
        answers = iter(self._run(good) if good else ())
        return [next(answers) if isinstance(one, Templates) else one for one in checked]

    def _check(self, request: Request) -> Templates | InputError:
        signature, rows, lengths, roles, strict, is_mapped, fault, room = request
        if fault or not len(lengths):
            return InputError(fault or "the request holds no templates")
        if max(len(lengths), len(roles)) > self.max_batch:  # Triton checks this only for the padded signature
            return InputError(f"a request may hold at most {self.max_batch} templates")
        if signature is SEALED and self._seal:
            try:
                rows = self._seal.unseal(rows, self.engine.config.dim)
            except InputError as error:
                return InputError(error.message)
        dim, count = self.engine.config.dim, len(rows)
        if is_mapped and rows.shape[1] != dim:  # Triton checks this for the rows that it passes on
            return InputError(f"the mapped rows have dimension {rows.shape[1]}, not {dim}")
        if room is not None:
            if room.nbytes < output_bytes(len(lengths), count, dim):
                return InputError("the mapped rows leave no room for the outputs")
            try:
                rows = rows.cuda() if rows.is_cuda else rows  # the region may be on another GPU
            except RuntimeError:
                return InputError("the model can't copy those rows of a shared memory region to its GPU")
        # The usual lone template, for which the full check would be a twentieth of the whole call.
        is_plain = type(rows) is np.ndarray and rows.shape == (count, dim) and 0 < count <= self.max_rows
        if is_plain and lengths.tolist() == [count] and roles.tolist() in ([0], [1]):
            return Templates(rows, lengths.astype(np.int64), roles.copy(), dim)
        try:
            return Templates.read(rows, lengths, roles, dim, self.max_rows, strict=strict)
        except InputError as error:
            return error.with_traceback(None)  # its frames would keep views of the server's memory alive

    def _run(self, requests: list[tuple[Request, Templates]]) -> list[Answer]:
        """Computes requests together, except those whose rows are on a GPU. If the batch fails, each runs alone."""
        parts = [templates for _, templates in requests]
        if len(parts) > 1 and not all(on_host := [isinstance(request.rows, np.ndarray) for request, _ in requests]):
            joined = iter(self._run(list(compress(requests, on_host))) if any(on_host) else ())
            pairs = zip(requests, on_host, strict=True)
            return [next(joined) if is_on_host else self._run([one])[0] for one, is_on_host in pairs]
        try:
            outputs = self.engine.run(Templates.join(parts))
            if len(requests) == 1:
                return [self._tensors(*requests[0], outputs)]
        except Exception as error:
            if len(requests) > 1:  # only the request at fault may fail
                return [self._run([one])[0] for one in requests]
            logging.getLogger(__name__).exception("a request failed")
            return [error.with_traceback(None)]
        return [self._tensors(*one, share) for one, share in zip(requests, outputs.split(parts), strict=True)]

    def _tensors(self, request: Request, templates: Templates, outputs: Outputs) -> Answer:
        """Lays out one request's share of the outputs as its signature has them."""
        lengths, engine = templates.lengths, self.engine
        if templates.malformed or has_refusals(outputs.status):
            try:
                result = outputs.result(templates, engine.fingerprint, engine.config.row_norm, request.strict)
            except TemplateError as error:
                return error.with_traceback(None)
            outputs = Outputs(result.vectors, result.weights.packed, result.status)
            lengths = np.diff(result.weights.offsets)
        if request.room is not None:
            _write_outputs(outputs, request.room)
            return {"packed_status": outputs.status[None], "fingerprint": self._fingerprint}
        outputs = outputs.on_host()
        if request.signature is not PADDED:
            # Triton sends only the outputs that the request asks for.
            return {
                "packed_vectors": outputs.vectors[None],
                "packed_weights": outputs.weights[None],
                "packed_status": outputs.status[None],
                "fingerprint": self._fingerprint,
            }
        batch, width, _ = request.rows.shape
        if len(outputs.weights) == batch * width:
            weights = outputs.weights.reshape(batch, width)
        else:
            weights = np.zeros((batch, width), np.float32)
            weights[row_mask(lengths, width)] = outputs.weights
        status, fingerprints = outputs.status.reshape(batch, 1), self._fingerprint.repeat(batch, 0)
        return {"vectors": outputs.vectors, "weights": weights, "status": status, "fingerprint": fingerprints}


def _write_outputs(outputs: Outputs, room: Array) -> None:
    """Writes the vectors and then the weights into a client's memory on a GPU, and waits until they are there."""
    torch = import_module("torch")
    values = torch.cat([torch.as_tensor(one).view(-1) for one in (outputs.vectors, outputs.weights)])
    room[: len(values)] = values
    if values.is_cuda:
        torch.cuda.current_stream().synchronize()


def check_recogniser(model: Config, recogniser_hash: str) -> None:
    """Refuses a checkpoint that was trained for another recogniser, if both hashes are known."""
    if recogniser_hash and model.extractor_hash not in (None, recogniser_hash):
        raise CheckpointError(
            f"the checkpoint was trained on rows of the recogniser {model.extractor_hash}, but crops would go through "
            f"{recogniser_hash}: use the recogniser, channel order and scaling that made its training rows"
        )


def instance_backend(backend: str, is_gpu: bool) -> str:
    """Returns the backend of an instance. `auto` follows the kind of instance that Triton made, with no fallback."""
    return backend if backend != "auto" else "cuda" if is_gpu else "cpu"


def select_device(args: Mapping[str, str]) -> None:
    """Makes a GPU instance's GPU the current device of the calling thread, or raises if the instance can't use it."""
    if args["model_instance_kind"] != "GPU":
        return
    index = int(args["model_instance_device_id"])
    if json.loads(args["model_config"])["parameters"]["backend"]["string_value"] == "cpu":
        raise UnavailableError("the cpu backend can't use a GPU instance: set kind to KIND_CPU in config.pbtxt")
    if reason := why_cuda_is_unusable(index):
        raise UnavailableError(f"the instance on GPU {index} can't use it, and won't run on the CPU: {reason}")
    import_module("torch").cuda.set_device(index)


def device_labels(engine: Engine) -> dict[str, str]:
    """Names an engine and its device, for the metrics. Call it on the thread that loaded the engine."""
    labels = {"engine": engine.backend, "precision": engine.precision, "device": "cpu", "gpu": "none"}
    if engine.backend == "cuda":
        cuda = import_module("torch").cuda
        labels |= {"device": f"cuda:{cuda.current_device()}", "gpu": cuda.get_device_name()}
    return labels
