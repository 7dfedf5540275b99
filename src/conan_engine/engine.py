"""Runs CoNAN in this process."""

from __future__ import annotations

from copy import copy
from pathlib import Path
from typing import Any

import numpy as np

from conan_engine.arguments import Array, Role
from conan_engine.backends import EXPORTS, Backend, backend_module, check_backend, cuda_is_usable
from conan_engine.config import Config
from conan_engine.eager import eager
from conan_engine.errors import CheckpointError, InputError, MissingModelError
from conan_engine.files import PathLike
from conan_engine.result import Outputs, Result, refuse_first
from conan_engine.templates import Templates
from conan_kernels import STATISTICS


class Engine:
    """Runs one model. It may be shared between threads, copied and pickled. A pickle holds the whole model."""

    def __init__(self, name: str, backend: Backend) -> None:
        self.backend = name
        self.config: Config = backend.config
        self.fingerprint: int = backend.fingerprint
        self.precision: str = backend.precision
        self.max_rows: int = backend.max_rows
        self._backend = backend

    @classmethod
    def load(
        cls, path: PathLike, backend: str = "auto", precision: str | None = None, *, check_row_norm: bool = True
    ) -> Engine:
        """Loads a checkpoint, an `.onnx` file or a `.plan`.

        For a checkpoint, `auto` is `cuda` if it can run and else `cpu`, and `precision` defaults to `fp32`. An export
        has its backend and precision built in. `check_row_norm=False` accepts rows scaled otherwise than in training.
        """
        path = Path(path)
        check_backend(backend)
        if path.is_dir():
            raise CheckpointError(f"{path}: it is a folder, not a model file")
        if not path.is_file():
            raise MissingModelError(f"{path}: no such file")
        export = EXPORTS.get(path.suffix.lower())
        if backend == "auto":
            backend = export or ("cuda" if cuda_is_usable() else "cpu")
        elif export and backend != export:
            raise InputError(f"{path} runs on the {export} backend, not on {backend}")
        elif not export and backend in EXPORTS.values():
            raise InputError(f"the {backend} backend runs an exported file: export the checkpoint as {backend} first")
        check_backend(backend, precision)
        return cls(backend, backend_module(backend).load(path, precision, check_row_norm))

    @eager
    def aggregate(self, templates: Any, *, role: Role, lengths: Any = None, strict: bool = True) -> Result:
        """Returns one unit vector for each template, and one weight for each row.

        `templates` is a list of [N, D] arrays, a padded [B, N, D] array (with `lengths` unless all are N long), or a
        packed [sum(lengths), D] array with `lengths`. `role` is "probe" or "gallery": one for all, or one each.
        With `strict=False`, a refused template raises nothing: it gets zeros, and its cause in the result's `status`.
        """
        read = Templates.read(templates, lengths, role, self.config.dim, self.max_rows, strict=strict)
        return self.run(read).result(read, self.fingerprint, self.config.row_norm, strict)

    def run(self, templates: Templates) -> Outputs:
        """Returns the backend's raw outputs. A template with bad values gets a status, and affects no other."""
        return self._backend.run(templates) if len(templates) else Outputs.empty(templates)

    def __deepcopy__(self, _: object) -> Engine:
        """Shares the backend, which never changes."""
        return copy(self)

    def __repr__(self) -> str:
        return f"<Engine {self.backend} {self.precision}, fingerprint {self.fingerprint}>"


@eager
def statistics(templates: Any, *, lengths: Any = None) -> Array:
    """Returns each template's max, min, mean, variance, mode and median, as float32 [B, 6, D].

    It takes templates as `Engine.aggregate` does, and refuses NaN, infinity and magnitudes above 1e6.
    The result has no gradient, so rows that require one are refused too. CUDA tensors stay on their GPU.
    """
    read = Templates.read(templates, lengths, 0, None, refuse_gradients=True)
    if not read.longest:
        return np.empty((0, len(STATISTICS), read.dim), np.float32)
    values, status = backend_module("cpu" if read.device is None else "cuda").statistics(read)
    refuse_first(status)
    return values
