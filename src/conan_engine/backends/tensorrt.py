"""An exported TensorRT plan, on the first visible GPU."""

from __future__ import annotations

import json
import logging
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import polygraphy.config
from cuda.bindings import driver
from polygraphy.backend.trt import TrtRunner
from polygraphy.exception import PolygraphyException

from conan_engine import wire
from conan_engine.backends.exported import FAMILY, ExportedBackend, Label
from conan_engine.errors import CheckpointError, InputError, UnavailableError

IS_RTX: bool = polygraphy.config.USE_TENSORRT_RTX
trt: Any = import_module("tensorrt_rtx" if IS_RTX else "tensorrt")
LIBRARY = f"{'TensorRT-RTX' if IS_RTX else 'TensorRT'} {trt.__version__}"

_MAX_NAME = 4095


class Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT reports through one logger for the whole process, and what went wrong is told nowhere else."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._lock = threading.RLock()
        self._lines: list[str] | None = None

    def log(self, severity: Any, message: str) -> None:
        if int(severity) > int(trt.ILogger.WARNING):
            return
        if (lines := self._lines) is None:
            logging.getLogger(__name__).warning("%s: %s", LIBRARY, message)
        else:
            lines.append(" ".join(message.split()))

    @contextmanager
    def listening(self) -> Iterator[list[str]]:
        """The warnings and errors of the block."""
        with self._lock:
            self._lines = []
            try:
                yield self._lines
            finally:
                self._lines = None


LOG = Log()


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 90 for sm_90

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability})"


def first_gpu() -> Gpu | None:
    try:
        (failure,) = driver.cuInit(0)
    except RuntimeError:  # no driver is installed
        return None
    if failure != driver.CUresult.CUDA_SUCCESS:
        return None
    _, device = driver.cuDeviceGet(0)
    _, name = driver.cuDeviceGetName(256, device)
    major, minor = (
        driver.cuDeviceGetAttribute(attribute, device)[1]
        for attribute in (
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    return Gpu(name.partition(b"\0")[0].decode(), 10 * major + minor)


@dataclass(frozen=True)
class PlanLabel:
    """Kept as the network's name, so the plan stays plain, and found in its bytes, so any TensorRT can read it."""

    label: Label
    max_batch: int
    max_rows: int
    library: str
    gpu: str | None  # None for TensorRT-RTX, whose plans are compiled for the GPU as they load

    def to_name(self) -> str:
        build = {"max_batch": self.max_batch, "max_rows": self.max_rows, "library": self.library, "gpu": self.gpu}
        name = json.dumps({**self.label.entries(), **build})
        if len(name) > _MAX_NAME:
            raise InputError(f"a plan has room for {_MAX_NAME:,} characters of config: shorten its `extractor` text")
        return name

    @classmethod
    def find(cls, path: Path, plan: bytes) -> PlanLabel:
        start = plan.find(f'{{"format": "{FAMILY}'.encode())
        if start < 0:
            raise CheckpointError(f"{path}: not written by `conan-engine export`")
        try:
            entries, _ = json.JSONDecoder().raw_decode(plan[start : start + _MAX_NAME].decode("latin-1"))
            build = [entries[key] for key in ("max_batch", "max_rows", "library", "gpu")]
        except (KeyError, ValueError):
            raise CheckpointError(f"{path}: its description of the model is damaged") from None
        return cls(Label.read(path, entries), *build)

    def require_host(self, path: Path, gpu: Gpu | None) -> None:
        if self.library != LIBRARY:
            raise UnavailableError(f"{path} was built by {self.library}, but this is {LIBRARY}: export it again here")
        if gpu is None:
            raise UnavailableError(f"{path} needs an NVIDIA GPU, and none is visible")
        if self.gpu not in (None, str(gpu)):
            raise UnavailableError(f"{path} was built for the {self.gpu}, but this is the {gpu}: export it again here")


def load(path: Path, precision: str | None, check_row_norm: bool) -> ExportedBackend:
    plan = path.read_bytes()
    found = PlanLabel.find(path, plan)
    found.label.require(path, precision, check_row_norm)
    found.require_host(path, first_gpu())
    # An execution context serves one call at a time, and CUDA's current device belongs to a thread.
    thread = ThreadPoolExecutor(1, "conan-tensorrt")
    runner = thread.submit(_activate, path, plan).result()

    def infer(inputs: wire.Tensors) -> wire.Tensors:
        return thread.submit(_infer, runner, inputs).result()

    weakref.finalize(infer, runner.deactivate)
    return ExportedBackend(found.label, infer, found.max_batch, found.max_rows, found.max_batch * found.max_rows)


def _activate(path: Path, plan: bytes) -> Any:
    # Polygraphy's own loader would allow a plan to run host code.
    with LOG.listening() as problems:
        engine = trt.Runtime(LOG).deserialize_cuda_engine(plan)
        if engine is None:
            raise CheckpointError(f"{path}: {LIBRARY} can't load it: {'; '.join(problems)}")
        context = engine.create_execution_context()
        if context is None:
            raise UnavailableError(f"{path} can't start; a smaller profile needs less memory: {'; '.join(problems)}")
    runner = TrtRunner(context)
    runner.activate()
    return runner


def _infer(runner: Any, inputs: wire.Tensors) -> wire.Tensors:
    try:
        outputs = runner.infer(inputs, check_inputs=False)
    except PolygraphyException as error:
        raise UnavailableError(f"the plan failed to run: {error}") from None
    return {name: array.copy() for name, array in outputs.items()}  # the runner reuses its buffers
