"""Writes a Triton model repository."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conan_engine import protocol
from conan_engine.backends.labels import read_label
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import InputError, needs_extra
from conan_engine.files import PathLike, atomic
from conan_engine.protocol import self_test_rows
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_engine.templates import MAX_ROWS
from conan_export.profile import Profile
from conan_export.repository.config import (
    CONFIG_FILE,
    NATIVE_FILES,
    SOURCE,
    Layout,
    ModelConfig,
    add_warmup,
    describe_rows,
    native_config,
    python_config,
    read_config,
    version_folders,
    write_config,
)

__all__ = ["BACKENDS", "PYTHON_BACKENDS", "Layout", "RepositoryReport", "write_repository"]

PYTHON_BACKENDS = ("auto", "cpu", "cuda")
BACKENDS = (*PYTHON_BACKENDS, *NATIVE_FILES)

_ENGINES_WITH = {"fp32": PYTHON_BACKENDS, "fp16": ("cuda",), "int8": ("cpu",)}
_BUILT_IN = ("backend", "precision", "check_row_norm", "max_rows")
_ONNX_BATCH = 256
_WARMUP_ROWS = 64


@dataclass(frozen=True)
class RepositoryReport:
    path: Path
    fingerprint: int
    precision: str
    backend: str
    verified: bool  # false only for a plan that no GPU could run
    error: float | None = None  # a graph's largest distance from the reference


def write_repository(
    checkpoint: Checkpoint,
    path: PathLike,
    *,
    backend: str = "auto",
    precision: str = "fp32",
    check_row_norm: bool = True,
    max_rows: int | None = None,
    layout: Layout | None = None,
    profile: Profile | None = None,
    plugin: bool = False,
    timing_cache: PathLike | None = None,
) -> RepositoryReport:
    """A repository that holds the model. With a name or a version in `layout`, it may be one that exists.

    `auto`, `cpu` and `cuda` run on Triton's python backend, and `auto` is decided where the model is served. `onnx` and
    `tensorrt` run on Triton's own backends. `max_rows` limits a template; for `tensorrt` the `profile` does.
    """
    if backend not in BACKENDS:
        raise InputError(f"unknown backend {backend!r}: choose from {', '.join(BACKENDS)}")
    if backend != "tensorrt" and (profile or plugin or timing_cache):
        raise InputError("a profile, the plugin and a timing cache go with the tensorrt backend only")
    layout = layout or Layout()
    if backend == "tensorrt":
        sizes = {"max_batch": layout.max_batch, "max_rows": max_rows}
        given = {name: size for name, size in sizes.items() if size is not None}
        profile = profile or Profile(**given)
        for name, size in given.items():
            if size != getattr(profile, name):
                raise InputError(f"{name} is {size:,}, but the profile's is {getattr(profile, name):,}")
        max_rows = profile.max_rows
    max_rows = protocol.MAX_SERVED_ROWS if max_rows is None else max_rows
    if not 1 <= max_rows <= MAX_ROWS:
        raise InputError(f"a served template's limit is 1 to {MAX_ROWS:,} rows, not {max_rows:,}")

    with _drafting(Path(path), layout) as folder:
        (version := folder / str(layout.version or 1)).mkdir(parents=True)
        error = None
        if backend in PYTHON_BACKENDS:
            backend = _engine_for(backend, precision)
            config = python_config(checkpoint.config, backend, precision, check_row_norm, max_rows)
            shutil.copyfile(SOURCE / "1" / "model.py", version / "model.py")
            checkpoint.save(version / CHECKPOINT_FILE)
            Checkpoint.load(version / CHECKPOINT_FILE)  # which holds the contents to the fingerprint
        else:
            graph = version / NATIVE_FILES[backend]
            error = _export_graph(checkpoint, graph, precision, check_row_norm, profile, plugin, timing_cache)
            # The batcher never exceeds the profile, which has every batch at every size.
            config = native_config(checkpoint.config, backend, profile.max_batch if profile else _ONNX_BATCH, max_rows)
        if (existing := Path(path, folder.name)).exists():
            config = _continued(read_config(existing), config, existing)
            if backend in NATIVE_FILES:
                _require_same_graph_options(existing, graph)
            describe_rows(config, checkpoint.config)
        layout.apply(config)
        if backend in NATIVE_FILES:
            _add_warmups(config, folder, checkpoint, max_rows)
        write_config(config, folder)
        read_config(folder)
    verified = backend in PYTHON_BACKENDS or error is not None
    return RepositoryReport(Path(path), checkpoint.fingerprint, precision, backend, verified, error)


@contextmanager
def _drafting(repository: Path, layout: Layout) -> Iterator[Path]:
    """Yields the model's folder, whose contents enter the repository only if the block succeeds."""
    name = layout.name or protocol.MODEL_NAME
    model, version = repository / name, str(layout.version or 1)
    if not ((layout.name or layout.version) and any(repository.glob(f"*/{CONFIG_FILE}"))):
        with atomic(repository) as draft:
            yield draft / name
    elif not model.exists():
        with atomic(model) as draft:
            yield draft
    elif (model / version).exists():
        raise InputError(f"{model} has a version {version}: choose another with --model-version")
    else:
        # The version enters first, and the config last.
        with ExitStack() as stack:
            config = stack.enter_context(atomic(model / CONFIG_FILE))
            yield (whole := config.with_name(name + ".draft") / name)
            (whole / CONFIG_FILE).rename(config)
            for path in (*whole.glob("warmup/*"), whole / version):
                (target := model / path.relative_to(whole)).parent.mkdir(exist_ok=True)
                path.rename(stack.enter_context(atomic(target)))


def _continued(old: ModelConfig, new: ModelConfig, folder: Path) -> ModelConfig:
    """The config that a model has, edits and all, if a version that was exported for `new` can run under it."""

    def essentials(config: ModelConfig) -> dict[str, object]:
        settings = {key: config.parameters[key].string_value for key in _BUILT_IN if key in config.parameters}
        batch = config.max_batch_size if config.backend == "tensorrt" else None
        dims = [list(port.dims) for port in config.input]
        return {"Triton backend": config.backend, "dimension": dims, "max_batch": batch, **settings}

    had = essentials(old)
    for key, value in essentials(new).items():
        if had.get(key) != value:
            raise _differs(folder, key)
    return old


def _require_same_graph_options(folder: Path, graph: Path) -> None:
    """Compares a new graph with the model's newest one. What is built into a graph isn't in the config."""
    earlier = [version / graph.name for version in version_folders(folder) if (version / graph.name).is_file()]
    if not earlier:
        return
    old, new = read_label(earlier[-1]), read_label(graph)
    if old.precision != new.precision:
        raise _differs(folder, "precision")
    if old.config.row_norm and new.config.row_norm and old.checks_row_norm != new.checks_row_norm:
        raise _differs(folder, "check_row_norm")


def _differs(folder: Path, setting: str) -> InputError:
    return InputError(f"{folder} differs in its {setting}: export with the same options, or under another name")


def _engine_for(backend: str, precision: str) -> str:
    """`auto` with a precision that only one engine has is that engine."""
    if precision not in _ENGINES_WITH:
        raise InputError(f"unknown precision {precision!r}: choose from {', '.join(_ENGINES_WITH)}")
    engines = _ENGINES_WITH[precision]
    if backend not in ("auto", *engines):
        raise InputError(f"the {backend} backend has no precision {precision}, which needs {engines[0]}")
    return backend if backend in engines else engines[0]


def _export_graph(
    checkpoint: Checkpoint,
    path: Path,
    precision: str,
    check_row_norm: bool,
    profile: Profile | None,
    plugin: bool,
    timing_cache: PathLike | None,
) -> float | None:
    if profile is None:
        with needs_extra("export"):
            from conan_export.onnx import export_onnx
        return export_onnx(checkpoint, path, precision=precision, check_row_norm=check_row_norm).error
    with needs_extra("tensorrt"):
        from conan_export.tensorrt import export_plan
    return export_plan(
        checkpoint,
        path,
        profile=profile,
        precision=precision,
        plugin=plugin,
        check_row_norm=check_row_norm,
        timing_cache=timing_cache,
    ).error


def _add_warmups(config: ModelConfig, folder: Path, checkpoint: Checkpoint, max_rows: int) -> None:
    """One template at each short size that the client sends, then a full batch at the last of them."""
    del config.model_warmup[:]
    widths = [width for width in protocol.fixed_widths(max_rows) if width <= _WARMUP_ROWS]
    for batch, width in dict.fromkeys([*((1, width) for width in widths), (config.max_batch_size, widths[-1])]):
        rows = self_test_rows(width, checkpoint.config.dim, checkpoint.config.row_norm)
        add_warmup(config, folder, batch, {"embeddings": rows, "lengths": np.array([width]), "role": np.array([0])})
