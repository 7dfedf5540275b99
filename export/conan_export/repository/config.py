"""Reads and writes a Triton model's `config.pbtxt`. New configs start from the one in `model_repository/conan`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from conan_engine.backends import BACKENDS
from conan_engine.config import Config
from conan_engine.errors import InputError
from conan_engine.protocol import (
    CROPS,
    MAX_SERVED_ROWS,
    MODEL_NAME,
    PADDED,
    RECOGNISER,
    SEALED,
    SIGNATURES,
    Signature,
    fixed_widths,
    self_test_rows,
)

SOURCE = Path(__file__).with_name("model_repository") / MODEL_NAME
CONFIG_FILE = "config.pbtxt"
NATIVE_FILES = {name: f"model{spec.suffixes[0]}" for name, spec in BACKENDS.items() if spec.suffixes}
"""The model file of each backend that Triton runs natively, as opposed to in its python backend."""

ModelConfig = Any

_MAX_WARMUP_ROWS = 64
_MAX_JOINED_ROWS = 65_536
_MAX_HANDED_OVER = 32
_RANGES = {
    "version": (1, 2**63 - 1),
    "max_batch": (1, 65_536),
    "queue_delay_us": (0, 1_000_000),
    "instances": (1, 256),
    "max_queue": (1, 1_000_000),
}


@dataclass(frozen=True)
class Layout:
    """A model's name, version and scheduling in Triton. None keeps the default, or an existing model's setting."""

    name: str | None = None
    version: int | None = None
    max_batch: int | None = None  # templates
    queue_delay_us: int | None = None  # how long a request may wait to be batched with others
    instances: int | None = None  # on each GPU, or on the CPU
    max_queue: int | None = None  # requests

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", self.name, re.ASCII):
            raise InputError(f"a model's name is up to 100 letters, digits, '.', '_' and '-', unlike {self.name!r}")
        for field, (low, high) in _RANGES.items():
            value = getattr(self, field)
            if value is not None and not (isinstance(value, int) and low <= value <= high):
                raise InputError(f"{field} must be a whole number from {low} to {high:,}, not {value!r}")

    def apply(self, config: ModelConfig) -> None:
        """Writes the settings that were given into `config`."""
        config.name = self.name or config.name
        config.max_batch_size = self.max_batch or config.max_batch_size
        for group in config.instance_group:
            group.count = self.instances or group.count
        if self.queue_delay_us is not None:
            config.dynamic_batching.max_queue_delay_microseconds = self.queue_delay_us
        if self.max_queue and config.backend == "python":
            config.parameters["max_queue"].string_value = str(self.max_queue)
        elif self.max_queue:
            config.dynamic_batching.default_queue_policy.max_queue_size = self.max_queue


def read_config(model_folder: Path) -> ModelConfig:
    """Reads a model's config as a protobuf message."""
    path = model_folder / CONFIG_FILE
    try:
        return text_format.Parse(path.read_text(encoding="utf-8"), schema.ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a Triton model config ({error})") from None


def parameter(config: ModelConfig, key: str) -> str:
    """Returns one of a config's parameters, or "". Indexing them would add the key."""
    return str(config.parameters[key].string_value) if key in config.parameters else ""


def set_parameters(config: ModelConfig, parameters: Mapping[str, object]) -> None:
    """Sets some of a config's parameters as text, and removes those whose value is None or empty."""
    for key, value in parameters.items():
        config.parameters.pop(key, None)
        if value not in (None, ""):
            config.parameters[key].string_value = str(value)


def with_companions(model_folder: Path) -> list[Path]:
    """Returns the folders of a model's recogniser, the model and its ensemble, or only its own if it takes no crops.

    In that order, no model depends on a later one.
    """
    if all(tensor.name != SEALED.inputs[0].name for tensor in read_config(model_folder).input):
        return [model_folder]
    suffixes = RECOGNISER.model_suffix, "", CROPS.model_suffix
    return [model_folder.with_name(model_folder.name + suffix) for suffix in suffixes]


def version_folders(model_folder: Path) -> list[Path]:
    """Returns the folders of a model's versions, from the oldest to the newest."""
    found = [path for path in model_folder.iterdir() if path.name.isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name))


def write_config(config: ModelConfig, model_folder: Path) -> None:
    """Writes a model's config as text."""
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (model_folder / CONFIG_FILE).write_text(text, encoding="utf-8")


def new_config(model: Config, backend: str, precision: str, check_row_norm: bool, max_rows: int) -> ModelConfig:
    """Returns the Triton config that serves a model on one of `BACKENDS`, or on `auto`."""
    config = read_config(SOURCE)
    declare_tensors(config, [PADDED] if backend in NATIVE_FILES else SIGNATURES, model.dim)
    if backend != "auto":
        config.backend = BACKENDS[backend].triton_backend
        config.instance_group[0].kind = BACKENDS[backend].triton_kind
    parameters = {"max_rows": str(max_rows)}
    if backend in NATIVE_FILES:
        config.default_model_filename = NATIVE_FILES[backend]
    else:
        parameters |= {"backend": backend, "precision": precision, "check_row_norm": str(check_row_norm).lower()}
    if backend == "cuda":
        parameters["FORCE_CPU_ONLY_INPUT_TENSORS"] = "no"  # rows in CUDA shared memory stay on the GPU
    if backend == "onnx":
        config.max_batch_size = 256
        # On a GPU, ONNX Runtime would otherwise multiply in TF32, with 10 bits of mantissa. CPU instances ignore this.
        accelerators = config.optimization.execution_accelerators
        accelerators.gpu_execution_accelerator.add(name="cuda", parameters={"use_tf32": "0"})
        parameters["enable_mem_pattern"] = "0"  # it would keep a memory plan for every input shape that it has met
    config.parameters.clear()
    set_parameters(config, parameters)
    return config


def declare_tensors(config: ModelConfig, signatures: Sequence[Signature], dim: int) -> None:
    """Sets the model's inputs and outputs to those of the signatures. With several, a request uses any one of them."""
    del config.input[:], config.output[:]
    for signature in signatures:
        for tensors, specs in ((config.input, signature.inputs), (config.output, signature.outputs)):
            for spec in specs:
                if all(tensor.name != spec.name for tensor in tensors):
                    tensors.add(
                        name=spec.name, data_type=f"TYPE_{spec.datatype}", dims=spec.full_shape(-1, -1, dim)[1:]
                    )
    if len(signatures) > 1:  # only on the python backend: a native one would flatten a ragged input to one axis
        for tensor in config.input:
            tensor.optional, tensor.allow_ragged_batch = True, -1 in tensor.dims


def bound_batches(config: ModelConfig) -> None:
    """Limits how many requests Triton joins, which it does up to the preferred batch size whatever their rows.

    The ONNX graph's memory grows with the rows of a batch. For the python backend, Triton copies a whole batch, and it
    drops cancelled requests only before they join one. That model joins Triton's batches again in its own queue.
    """
    if config.backend == "python":
        limit = _MAX_HANDED_OVER
    elif config.backend == BACKENDS["onnx"].triton_backend:
        stated = parameter(config, "max_rows")
        max_rows = int(stated) if stated.isdecimal() else MAX_SERVED_ROWS
        limit = max(_MAX_JOINED_ROWS // max(max_rows, 1), 1)
    else:
        return
    batching = config.dynamic_batching
    if config.HasField("dynamic_batching") and config.max_batch_size:
        preferred = batching.preferred_batch_size or [limit]
        batching.preferred_batch_size[:] = sorted({min(size, config.max_batch_size) for size in preferred})


def write_warmup(config: ModelConfig, model_folder: Path, model: Config, max_rows: int) -> None:
    """Sets a native model's warm-up, and writes its data: one template at each short padded size, then a full batch.

    The graph would refuse Triton's own zeros or random bytes, and part of it would then stay cold.
    """
    del config.model_warmup[:]
    (model_folder / "warmup").mkdir()
    widths = [width for width in fixed_widths(max_rows) if width <= _MAX_WARMUP_ROWS]
    for batch, width in dict.fromkeys([*((1, width) for width in widths), (config.max_batch_size, widths[-1])]):
        sample = config.model_warmup.add(name=f"{batch} x {width} rows", batch_size=batch)
        template = {"embeddings": self_test_rows(width, model.dim, model.row_norm), "lengths": [width], "role": [0]}
        for spec in PADDED.inputs:
            values, file = np.asarray(template[spec.name], spec.dtype), f"{spec.name}-{width}"
            (model_folder / "warmup" / file).write_bytes(values.tobytes())
            entry = schema.ModelWarmup.Input(data_type=f"TYPE_{spec.datatype}", dims=values.shape, input_data_file=file)
            sample.inputs[spec.name].CopyFrom(entry)
