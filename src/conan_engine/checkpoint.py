"""The checkpoint: one safetensors file of float32 tensors, with its config in the metadata."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from conan_engine.config import Config
from conan_engine.errors import CheckpointError, MissingModelError
from conan_engine.files import PathLike, atomic

FORMAT = "conan-engine/1"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A config with its tensors, whose names, shapes and values have been checked."""

    config: Config
    tensors: dict[str, NDArray[np.float32]]

    def __post_init__(self) -> None:
        shapes = self.config.shapes
        if missing := sorted(shapes.keys() - self.tensors.keys()):
            raise CheckpointError(f"missing tensors: {', '.join(missing)}")
        if unexpected := sorted(self.tensors.keys() - shapes.keys()):
            raise CheckpointError(f"unexpected tensors: {', '.join(unexpected)}")
        for name, tensor in self.tensors.items():
            if tensor.shape != shapes[name]:
                raise CheckpointError(f"{name} has shape {tensor.shape}, but the config needs {shapes[name]}")
            if tensor.dtype != np.float32:
                raise CheckpointError(f"{name} is {tensor.dtype}, not float32")
            if not np.isfinite(tensor).all():
                raise CheckpointError(f"{name} holds NaN or infinity")

    @cached_property
    def fingerprint(self) -> int:
        """The first 63 bits of the SHA-256 of the canonical config, then the tensors' bytes in name order."""
        digest = hashlib.sha256(self.config.to_json().encode())
        for name in sorted(self.tensors):
            digest.update(np.ascontiguousarray(self.tensors[name], "<f4").data)
        return int.from_bytes(digest.digest()[:8], "big") >> 1

    def save(self, path: PathLike) -> None:
        """Writes the file atomically."""
        metadata = {"format": FORMAT, "config": self.config.to_json(), "fingerprint": str(self.fingerprint)}
        with atomic(path) as draft:
            draft.write_bytes(save({name: np.ascontiguousarray(t) for name, t in self.tensors.items()}, metadata))

    @classmethod
    def load(cls, path: PathLike) -> Checkpoint:
        """Reads a file, and refuses one that is damaged, foreign or too new."""
        if not Path(path).is_file():
            raise MissingModelError(f"{path}: no such file")
        try:
            return cls._read(Path(path))
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{path}: not a readable safetensors file ({error})") from None
        except CheckpointError as error:
            raise CheckpointError(f"{path}: {error}") from None

    @classmethod
    def _read(cls, path: Path) -> Checkpoint:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            found = metadata.get("format", "")
            if not found.startswith("conan-engine/"):
                raise CheckpointError("not a conan-engine checkpoint; `conan-engine import` converts other weights")
            if found != FORMAT:
                raise CheckpointError(f"its format {found} is newer than {FORMAT}: upgrade conan-engine")
            config = Config.from_json(metadata.get("config", ""))
            names = file.keys()
            if others := [name for name in names if file.get_slice(name).get_dtype() != "F32"]:
                raise CheckpointError(f"tensors that aren't float32: {', '.join(others)}")
            checkpoint = cls(config, {name: file.get_tensor(name) for name in names})
        # Files from other writers need not store a fingerprint.
        if metadata.get("fingerprint") not in (None, str(checkpoint.fingerprint)):
            raise CheckpointError("damaged or edited: its contents don't match the fingerprint stored with them")
        return checkpoint
