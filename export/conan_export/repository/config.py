"""A model's `config.pbtxt`, for each backend, made from the one in `model_repository/conan`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from conan_engine import protocol
from conan_engine.config import Config
from conan_engine.errors import InputError

SOURCE = Path(__file__).with_name("model_repository") / protocol.MODEL_NAME
CONFIG_FILE = "config.pbtxt"
NATIVE_FILES = {"onnx": "model.onnx", "tensorrt": "model.plan"}

ModelConfig = Any

_KINDS = {"auto": "KIND_AUTO", "cpu": "KIND_CPU", "cuda": "KIND_GPU", "onnx": "KIND_AUTO", "tensorrt": "KIND_GPU"}
_RANGES = {
    "version": (1, 2**63 - 1),
    "max_batch": (1, 65_536),
    "queue_delay_us": (0, 1_000_000),
    "instances": (1, 256),
    "max_queue": (1, 1_000_000),
}


@dataclass(frozen=True)
class Layout:
    """How Triton runs the model. None keeps the default, or what a repository that is added to already has."""

    name: str | None = None
    version: int | None = None
    max_batch: int | None = None  # templates
    queue_delay_us: int | None = None  # how long a request may wait for batch-mates
    instances: int | None = None  # on each GPU, or on the CPU
    max_queue: int | None = None  # requests

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w.-]{0,99}", self.name, re.ASCII):
            raise InputError(f"a model's name is up to 100 letters, digits, '.', '_' and '-', unlike {self.name!r}")
        for field, (least, most) in _RANGES.items():
            value = getattr(self, field)
            if value is not None and not (isinstance(value, int) and least <= value <= most):
                raise InputError(f"{field} must be a whole number from {least} to {most:,}, not {value!r}")

    def apply(self, config: ModelConfig) -> None:
        config.name = self.name or config.name
        config.max_batch_size = self.max_batch or config.max_batch_size
        for group in config.instance_group:
            group.count = self.instances or group.count
        if self.queue_delay_us is not None:
            config.dynamic_batching.max_queue_delay_microseconds = self.queue_delay_us
        if self.max_queue and config.backend == "python":
            _set(config, {"max_queue": str(self.max_queue)})
        elif self.max_queue:
            config.dynamic_batching.default_queue_policy.max_queue_size = self.max_queue


def read_config(model_folder: Path) -> ModelConfig:
    path = model_folder / CONFIG_FILE
    try:
        return text_format.Parse(path.read_text(encoding="utf-8"), schema.ModelConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not a Triton model config ({error})") from None


def version_folders(model_folder: Path) -> list[Path]:
    """The model's versions, from the oldest to the newest."""
    found = [path for path in model_folder.iterdir() if path.name.isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name))


def write_config(config: ModelConfig, model_folder: Path) -> None:
    text = text_format.MessageToString(config, use_short_repeated_primitives=True)
    (model_folder / CONFIG_FILE).write_text(text, encoding="utf-8")


def python_config(model: Config, backend: str, precision: str, check_row_norm: bool, max_rows: int) -> ModelConfig:
    config = _base(model, backend, max_rows)
    _set(config, {"backend": backend, "precision": precision, "check_row_norm": str(check_row_norm).lower()})
    return config


def native_config(model: Config, backend: str, max_batch: int, max_rows: int) -> ModelConfig:
    """For Triton's `onnxruntime` or `tensorrt` backend. Its warm-up needs files: see `add_warmup`."""
    config = _base(model, backend, max_rows)
    config.backend = {"onnx": "onnxruntime", "tensorrt": "tensorrt"}[backend]
    config.default_model_filename = NATIVE_FILES[backend]
    config.max_batch_size = max_batch
    config.input[0].allow_ragged_batch = False  # these backends would flatten a ragged input to one axis
    for key in ("backend", "precision", "check_row_norm"):  # they are built into the graph
        del config.parameters[key]
    if backend == "onnx":
        # On a GPU, ONNX Runtime would otherwise multiply in TF32, with 10 bits of mantissa. CPU instances ignore this.
        accelerators = config.optimization.execution_accelerators
        accelerators.gpu_execution_accelerator.add(name="cuda", parameters={"use_tf32": "0"})
        _set(config, {"enable_mem_pattern": "0"})  # it keeps a plan for every input shape that it has met
    return config


def add_warmup(config: ModelConfig, model_folder: Path, batch: int, template: protocol.Tensors) -> None:
    """One warm-up batch of `batch` copies of `template`, whose tensors have no batch axis.

    Triton's own zeros or random bytes would be refused lengths and rows, which leave part of the graph cold.
    """
    width = len(template["embeddings"])
    sample = config.model_warmup.add(name=f"{batch} x {width} rows", batch_size=batch)
    (model_folder / "warmup").mkdir(exist_ok=True)
    for port, declared in zip(protocol.PADDED.inputs, config.input, strict=True):
        values, name = template[port.name], f"{port.name}-{width}"
        (model_folder / "warmup" / name).write_bytes(values.astype(port.dtype).tobytes())
        described = schema.ModelWarmup.Input(data_type=declared.data_type, dims=values.shape, input_data_file=name)
        sample.inputs[port.name].CopyFrom(described)


def describe_rows(config: ModelConfig, model: Config) -> None:
    """Tells clients what rows the model expects."""
    settings = {"row_norm": model.row_norm and ",".join(map(repr, model.row_norm)), "row_sketch": model.row_sketch}
    for key, value in settings.items():
        config.parameters.pop(key, None)
        if value:
            _set(config, {key: value})


def _base(model: Config, backend: str, max_rows: int) -> ModelConfig:
    config = read_config(SOURCE)
    for port, declared in zip(
        (*protocol.PADDED.inputs, *protocol.PADDED.outputs), (*config.input, *config.output), strict=True
    ):
        declared.dims[:] = port.full_shape(1, -1, model.dim)[1:]
    config.instance_group[0].kind = schema.ModelInstanceGroup.Kind.Value(_KINDS[backend])
    _set(config, {"max_rows": str(max_rows)})
    describe_rows(config, model)
    return config


def _set(config: ModelConfig, parameters: Mapping[str, str]) -> None:
    for key, value in parameters.items():
        config.parameters[key].string_value = value
