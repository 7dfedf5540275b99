"""The file from which an interrupted run goes on."""

from __future__ import annotations

import math
import pickle
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from conan_engine.errors import InputError
from conan_engine.files import PathLike, atomic, check_torch_file
from conan_engine.training.learner import Learner
from conan_engine.training.settings import Progress

_FORMAT = "conan-engine-training/1"


class StateFile:
    """`run` holds, by name, what must be the same for the run to go on as if it had never stopped."""

    def __init__(self, path: PathLike, run: dict[str, str], seconds: float) -> None:
        self._path, self._run, self._seconds, self._saved = Path(path), run, seconds, -math.inf

    def save(self, learner: Learner, progress: Progress) -> None:
        """Does nothing within `seconds` of the last time, as a large model's state takes long to write."""
        if time.monotonic() - self._saved >= self._seconds:
            state = {"format": _FORMAT, "run": self._run, "progress": asdict(progress), "learner": learner.state()}
            with atomic(self._path, private=True) as draft, draft.open("wb") as file:
                torch.save(state, file)
            self._saved = time.monotonic()

    def restore(self, learner: Learner) -> Progress | None:
        """None where there is no file yet."""
        if not self._path.exists():
            return None
        state = self._read()
        if changed := [name for name, value in self._run.items() if state["run"].get(name) != value]:
            raise InputError(f"{self._path} is of a run with other {', '.join(changed)}: delete it to start afresh")
        learner.restore(state["learner"])
        return Progress(**state["progress"])

    def _read(self) -> dict[str, Any]:
        try:
            check_torch_file(self._path)
            state = torch.load(self._path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
            state = None
        if not isinstance(state, dict) or state.get("format") != _FORMAT:
            raise InputError(
                f"{self._path} is damaged, or no training state of this version: delete it to start afresh"
            )
        return state
