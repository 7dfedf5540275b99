"""Checks an ONNX file that another tool has rewritten, so that its checksum no longer matches.

Export stores two entries in the file's metadata, and a rewritten file must agree with both:

- `known_answer` holds the graph's outputs for fixed requests. It shows that the nodes still compute the model.
- `values_sha256` is a digest of the label and of the floating-point constants, wherever an optimiser has moved them.
  A few requests can't verify every weight, as one wrong weight may matter only for other inputs.

The requests and the digest are part of the file format. If either changes, the entries need new names.
"""

import base64
import hashlib
import io
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import numpy_helper

from conan_engine.backends.labels import DAMAGED, KNOWN_ANSWER, Label
from conan_engine.backends.onnx import onnxruntime, open_session
from conan_engine.config import Config
from conan_engine.errors import CheckpointError
from conan_engine.protocol import PADDED, Tensors
from conan_kernels.status import MAX_MAGNITUDE, MIN_MAGNITUDE, MIN_NORM, MIN_SURVIVAL, Cause

TOLERANCES = {"fp32": 2e-5, "fp16": 2e-3}
"""How far apart two correct answers may be. In fp32, each may be 1e-5 from the exact one."""

_VALUES_DIGEST = "values_sha256"
_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
_TIMEOUT_SECONDS = 300


def known_answer_entries(model: onnx.ModelProto, label: Label) -> dict[str, str]:
    """Runs a newly built model, and returns the metadata entries against which it can be checked later."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **_answer(model.SerializeToString(), label.config))  # type: ignore[arg-type]
    answer = base64.b64encode(buffer.getvalue()).decode()
    return {KNOWN_ANSWER: answer, _VALUES_DIGEST: _values_digest(model, label, answer)}


def check_known_answer(path: Path, contents: bytes) -> None:
    """Raises a `CheckpointError` unless the file has its exported values and gives its stored answer."""
    try:
        model = onnx.load_from_string(contents)
        if any(tensor.external_data or tensor.data_location for tensor in _find(model, onnx.TensorProto)):
            raise CheckpointError(f"{path}: it keeps weights in another file: save it without external data")
        entries = {entry.key: entry.value for entry in model.metadata_props}
        if entries[_VALUES_DIGEST] != _values_digest(model, Label.read(path, entries), entries[KNOWN_ANSWER]):
            raise CheckpointError(f"{path}: {DAMAGED}: its weights, constants or metadata have changed")
        # A damaged graph can crash ONNX Runtime or exhaust memory, so a child process runs it.
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        child = subprocess.run(command, input=contents, env=environment, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except CheckpointError:
        raise
    except (DecodeError, KeyError, TypeError, ValueError, subprocess.TimeoutExpired):
        raise CheckpointError(f"{path}: {DAMAGED}") from None
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise CheckpointError(f"{path}: {DAMAGED}: it fails its known-answer test ({reason!r})")


def example_request(config: Config, batch: int, width: int) -> Tensors:
    """Returns `batch` valid templates of up to `width` rows, with both roles, ties for the mode and NaN as padding.

    The rows come from a hash and correctly rounded arithmetic, so they are the same under every version of NumPy.
    """
    stream = hashlib.shake_128(f"{batch} x {width}".encode()).digest(2 * batch * (width + 1) * config.dim)
    noise = np.frombuffer(stream, "<i2").reshape(batch, width + 1, config.dim).astype(np.int32)
    integers = 4 * noise[:, :1] + 2 * noise[:, 1:] + 1  # rows that share a direction don't cancel
    norms = np.sqrt(np.einsum("bnd,bnd->bn", integers, integers, dtype=np.int64))
    rows = integers.astype(np.float32) * (_typical_norm(config) / norms[..., None]).astype(np.float32)
    rows[:, 2::3] = rows[:, 1:-1:3]  # pairs of equal rows, without which the mode is the minimum
    rows[:, 6::9] = rows[:, 5:-1:9]  # and some triples
    indices = np.arange(batch, dtype=np.int32)[:, None]
    step = max(width // batch, 1)
    lengths = width - (indices * step) % max(width, 1)
    rows[np.arange(width) >= lengths] = np.nan
    return {"embeddings": rows, "lengths": lengths, "role": indices % 2}


def invalid_requests(config: Config, width: int) -> Iterator[tuple[Cause, Tensors]]:
    """Yields requests of one template that every model refuses, each after the cause of its refusal."""
    valid = example_request(config, 1, width)
    for cause, name, value in (
        (Cause.LENGTH, "lengths", width + 1),
        (Cause.LENGTH, "lengths", 0),
        (Cause.ROLE, "role", 2),
        (Cause.ROLE, "role", -1),
        (Cause.MAGNITUDE, "embeddings", np.nan),
        (Cause.MAGNITUDE, "embeddings", -np.inf),
    ):
        invalid = valid[name].copy()
        invalid.flat[-1] = value
        yield cause, {**valid, name: invalid}
    if width > 1:
        yield Cause.ZERO_ROW, {**valid, "embeddings": valid["embeddings"] * (np.arange(width) > 0)[:, None]}


def largest_error(found: Tensors, expected: Tensors) -> float:
    """Returns the largest distance between two vectors, or difference between two values of another output."""
    errors = [np.abs(found[name] - expected[name]).max() for name in expected]
    return float(np.max([*errors, np.linalg.norm(found["vectors"] - expected["vectors"], axis=1).max()]))


def _typical_norm(config: Config) -> float:
    low, high = config.row_norm or (1.0, 1.0)
    return math.sqrt(low * high) if low else min(1.0, high / 2)


def _requests(config: Config) -> Iterator[Tensors]:
    """Yields templates of the sizes at which the graph's blocks change, and on both sides of each refusal's limit."""
    for batch, width in ((2, 0), (2, 1), (9, 9), (2, 70), (1, 2048), (1, 2049)):
        yield example_request(config, batch, width)
    cases = [request for _, request in invalid_requests(config, 3)]
    valid, norm = example_request(config, 2, 3), _typical_norm(config)
    peak = float(np.abs(valid["embeddings"][0]).max())
    # Each entry scales the three rows onto a limit. The third does so only for the first row.
    limits = [[MAX_MAGNITUDE / peak] * 3, [MIN_MAGNITUDE / peak] * 3, [MIN_NORM / norm, 1.5, 1.5]]
    limits += [[min(bound / norm, 1e20)] * 3 for bound in config.row_norm or ()]
    for row_scales in limits:
        for margin in (0.137, 0.99, 1.01):  # odd factors, so that no case lands on another limit
            scales = np.array(row_scales)[:, None] * margin
            cases.append({**valid, "embeddings": valid["embeddings"] * scales.astype(np.float32)})
    # They share a batch, with two kinds of padding, as neither may affect a template.
    mixed = {name: np.concatenate([case[name] for case in (*cases, valid)]) for name in valid}
    yield mixed
    yield {**mixed, "embeddings": np.nan_to_num(mixed["embeddings"], nan=3e38)}


def _answer(contents: bytes, config: Config) -> Tensors:
    """Returns each output of the model, joined over all the fixed requests."""
    infer, _ = open_session(contents, shared_arena=True)
    answers = [infer(request) for request in _requests(config)]
    # No fixed rows cancel or overflow in every model, so these refusals are tried with all weights zero, then huge.
    rows = np.zeros((3, 2, config.dim), np.float32)
    rows[:, 0, 0] = _typical_norm(config)
    rows[:, 1, 0] = rows[:, 0, 0] * (MIN_SURVIVAL * np.array([4, 4, 1]) - 1)  # the last template cancels
    roles = np.array([[0], [1], [1]], np.int32)
    request = {"embeddings": rows, "lengths": np.full_like(roles, 2), "role": roles}
    model = onnx.load_from_string(contents)
    for fraction in (0, 1):
        for tensor in _find(model, onnx.TensorProto):
            if tensor.data_type in _FLOAT_TYPES and (values := numpy_helper.to_array(tensor)).size > 1:
                filled = np.full_like(values, fraction * np.finfo(values.dtype).max)
                tensor.CopyFrom(numpy_helper.from_array(filled, tensor.name))
        infer, _ = open_session(model.SerializeToString(), shared_arena=True)
        answers.append(infer(request))
    joined = {spec.name: np.concatenate([one[spec.name] for one in answers], axis=None) for spec in PADDED.outputs}
    return joined | {"vectors": joined["vectors"].reshape(-1, config.dim)}


def _values_digest(model: onnx.ModelProto, label: Label, answer: str) -> str:
    """Returns a SHA-256 that stays the same if constants are renamed, shared, transposed or widened to float32."""
    arrays = [numpy_helper.to_array(one) for one in _find(model, onnx.TensorProto) if one.data_type in _FLOAT_TYPES]
    arrays += [np.array(attribute.f) for attribute in _find(model, onnx.AttributeProto)]  # 0 unless it is a float
    # Optimisers add and remove terms of 0 and factors of 1.
    arrays = [array for array in arrays if not ((array == 0).all() or (array == 1).all())]
    sorted_bits = (np.sort(array.astype("<f4").view("<u4"), axis=None) for array in arrays)
    digests = {hashlib.sha256(bits.data).hexdigest() for bits in sorted_bits}
    return hashlib.sha256("\n".join([*label.entries().values(), answer, *sorted(digests)]).encode()).hexdigest()


def _find(message: Message, kind: type[Message]) -> Iterator[Any]:
    """Yields every message of this kind within `message`, at any depth."""
    if isinstance(message, kind):
        yield message
    if not isinstance(message, onnx.TensorProto):  # listing a tensor's fields would copy its data
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _find(child, kind)


def _run_in_child(contents: bytes) -> None:
    """Exits with a message unless the model gives its stored answer, within a bound on ONNX Runtime's memory."""
    entries = {entry.key: entry.value for entry in onnx.load_from_string(contents).metadata_props}
    label = Label.read(Path(), entries)
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    limit = (256 + label.config.dim) * 2**20 + 16 * len(contents)
    onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({"max_mem": limit}))
    stored = np.load(io.BytesIO(base64.b64decode(entries[KNOWN_ANSWER])))
    error = largest_error(_answer(contents, label.config), stored)
    if not error <= TOLERANCES[label.precision]:
        sys.exit(f"an output is off by {error:.1e}")


if __name__ == "__main__":
    _run_in_child(sys.stdin.buffer.read())
