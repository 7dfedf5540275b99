"""Adds the two models with which a repository takes crops: the recogniser, and the ensemble of it and CoNAN."""

import logging
import secrets
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tritonclient.grpc import model_config_pb2 as schema

from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import InputError, Setting, needs_extra
from conan_engine.protocol import (
    CROPS,
    MAX_CROPS,
    RECOGNISER,
    RECOGNISER_FILE,
    RECOGNISER_HASH,
    SEALED,
    SIGNATURES,
    Signature,
)
from conan_engine.serving.model import check_recogniser
from conan_engine.serving.sealing import KEY_BYTES, KEY_FILE
from conan_engine.untrained import is_untrained
from conan_export.repository import config as triton
from conan_export.repository.config import ModelConfig, parameter

if TYPE_CHECKING:
    from conan_faces.recogniser import ModelFile

_RECOGNISER_CODE = '''\
"""The face recogniser on Triton's python backend. The server's Python needs conan-engine with its `export` extra."""

import triton_python_backend_utils  # noqa: F401  # first, as under `serve` it sets the path that finds conan_faces

from conan_faces.serving import RecogniserInstance


class TritonPythonModel(RecogniserInstance):
    """Triton looks for a class of this name."""
'''


def accept_crops(config: ModelConfig, checkpoint: Checkpoint, recogniser: "ModelFile") -> None:
    """Makes a new config take the sealed rows of a recogniser, after checking that it goes with the checkpoint."""
    model = checkpoint.config
    if config.backend != "python":
        fault = "a native backend can't read the recogniser's sealed rows, so serve crops with auto, cpu or cuda"
        raise InputError(fault, Setting("backend"))
    if (dim := _dimension(recogniser)) != model.dim:
        fault = f"{recogniser.path} makes rows of dimension {dim}, but the checkpoint takes {model.dim}"
        raise InputError(f"{fault}: use the recogniser that made its training rows", Setting("face_models"))
    check_recogniser(model, recogniser.hash)
    if not (model.extractor_hash or is_untrained(model, checkpoint.fingerprint)):
        logging.getLogger(__name__).warning(
            "the checkpoint doesn't say which recogniser made its training rows, so make sure that it was %s",
            recogniser.path,
        )
    triton.declare_tensors(config, [*SIGNATURES, SEALED], dim)
    config.parameters[RECOGNISER_HASH].string_value = recogniser.hash
    config.parameters["max_crops"].string_value = str(min(int(parameter(config, "max_rows")), MAX_CROPS))


def check_new_version(folder: Path, config: ModelConfig, model: Config) -> None:
    """Checks a new version for which no recogniser was named. If the model has one, the hashes must be the same."""
    if (served := parameter(config, RECOGNISER_HASH)) and not model.extractor_hash:
        fault = "the checkpoint doesn't say which recogniser it was trained for: name that one again"
        raise InputError(f"{folder} takes crops, and {fault}", Setting("face_models"))
    check_recogniser(model, served)


def write_ensemble(config: ModelConfig, folder: Path, recogniser: "ModelFile") -> None:
    """Writes the recogniser and the ensemble beside the folder of the model that has this config."""
    first, ensemble = (folder.with_name(folder.name + one.model_suffix) for one in (RECOGNISER, CROPS))
    (ensemble / "1").mkdir(parents=True)
    (ensemble / "1" / ".keep").touch()  # Triton needs the empty folder, which git and object stores would drop
    triton.write_config(_ensemble_config(config), ensemble)
    _copy_recogniser(recogniser, first / "1" / RECOGNISER_FILE)
    (first / "1" / "model.py").write_text(_RECOGNISER_CODE, encoding="utf-8")
    triton.write_config(_recogniser_config(config, recogniser), first)
    # The key is as readable as the other files, since the server may run as another user. Whoever can read it can
    # also run the recogniser beside it.
    key = secrets.token_bytes(KEY_BYTES)
    for one in (folder, first):
        (one / KEY_FILE).write_bytes(key)


def _dimension(recogniser: "ModelFile") -> int:
    """Returns the dimension of a recogniser's rows, for which it is loaded and run."""
    with needs_extra("export"):
        from conan_faces.recogniser import Recogniser

    return Recogniser(recogniser).dim


def _copy_recogniser(recogniser: "ModelFile", target: Path) -> None:
    """Copies the ONNX file and the files of its external weights, and checks that the copy is the same recogniser."""
    import onnx
    from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

    source, files = recogniser.path, {}
    for tensor in filter(uses_external_data, _get_all_tensors(onnx.load(source, "protobuf", load_external_data=False))):
        name = Path(ExternalDataInfo(tensor).location)
        if name.is_absolute() or any(part[0] == "." for part in name.parts) or str(name) == target.name:
            fault = f"its weights are in {str(name)!r}, which can't be served: save them beside it, under a plain name"
            raise InputError(f"{source}: {fault}")
        files[target.parent / name] = source.parent / name
    for copy, original in {target: source, **files}.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    copied = replace(recogniser, path=target)
    if copied.hash != recogniser.hash:
        raise InputError(f"{source} changed while it was copied")
    _dimension(copied)  # which shows that no file is missing


def _new_config(model: ModelConfig, signature: Signature, **fields: object) -> ModelConfig:
    config = schema.ModelConfig(name=model.name + signature.model_suffix, **fields)
    triton.declare_tensors(config, [signature], model.input[0].dims[-1])
    return config


def _recogniser_config(model: ModelConfig, recogniser: "ModelFile") -> ModelConfig:
    """Returns the recogniser's config. Its one instance is KIND_CPU, even where ONNX Runtime then uses a GPU."""
    config = _new_config(model, RECOGNISER, backend="python", max_batch_size=MAX_CROPS, dynamic_batching={})
    config.instance_group.add(kind="KIND_CPU", count=1)
    for tensor in config.input:
        tensor.allow_ragged_batch = True
    triton.bound_batches(config)
    settings = {"channels": recogniser.channels, "pixel_mean": recogniser.mean, "pixel_std": recogniser.std}
    settings |= {key: parameter(model, key) for key in (RECOGNISER_HASH, "max_crops", "max_queue")}
    triton.set_parameters(config, settings)
    return config


def _ensemble_config(model: ModelConfig) -> ModelConfig:
    """Returns the config that joins the recogniser to the newest version of the model."""
    config = _new_config(model, CROPS, platform="ensemble", max_batch_size=1)
    for signature in (RECOGNISER, SEALED):
        config.ensemble_scheduling.step.add(
            model_name=model.name + signature.model_suffix,
            model_version=-1,
            input_map={spec.name: spec.name for spec in signature.inputs},
            output_map={spec.name: spec.name for spec in signature.outputs},
        )
    return config
