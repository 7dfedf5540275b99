"""The checkpoint that needs no data: it computes mean pooling, at the cost of a trained network of its size."""

import hashlib
import math

import numpy as np

from conan_engine.arguments import Floats
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_engine.errors import InputError, Setting

_MAX_PARAMETERS = 500_000_000  # 2 GB, which is also the limit of an ONNX file


def mean_pooling_checkpoint(config: Config) -> Checkpoint:
    """Returns a checkpoint whose vector is the L2-normalised mean of the rows, for either role.

    The MLP's last layer is zero, so the context is zero and all rows get the same weight, in any precision. The probe
    layer is the identity. All other weights are pseudo-random, so they cost what trained ones do, and can learn.
    """
    if (count := _parameters(config)) > _MAX_PARAMETERS:
        problem = f"this network would have {count:,} parameters, and the limit is {_MAX_PARAMETERS:,}"
        raise InputError(problem, Setting("dim"), Setting("hidden"))
    last_layer = f"mlp.{len(config.hidden)}.weight"
    tensors = {
        name: np.zeros(shape, np.float32) if name == last_layer or name.endswith("bias") else _uniform(name, shape)
        for name, shape in config.shapes.items()
    }
    return Checkpoint(config, tensors | {"probe.weight": np.eye(config.dim, dtype=np.float32)})


def is_untrained(config: Config, fingerprint: int) -> bool:
    """Returns whether the checkpoint or export with this config and fingerprint is `mean_pooling_checkpoint`'s."""
    return _parameters(config) <= _MAX_PARAMETERS and mean_pooling_checkpoint(config).fingerprint == fingerprint


def _parameters(config: Config) -> int:
    return sum(map(math.prod, config.shapes.values()))


def _uniform(name: str, shape: tuple[int, ...]) -> Floats:
    """Returns weights that are uniform within 1 / sqrt(inputs) of 0, as torch initialises a linear layer.

    They come from a hash of the tensor's name, so that the fingerprint is the same under every version of NumPy.
    """
    integers = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2")
    return integers.reshape(shape).astype(np.float32) * np.float32(2**-15 / math.sqrt(shape[-1]))
