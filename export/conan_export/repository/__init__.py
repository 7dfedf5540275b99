"""Writes a Triton model repository. Only the `serve` extra is needed, unless the model is exported as a graph.

`config` makes the model's `config.pbtxt` from the signatures and the backend's row in `conan_engine.backends.BACKENDS`.
`updates` adds a model or a version to a repository that exists. `descriptions` tells clients of each version's rows.
`ensemble` adds the models that take crops.
"""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conan_engine.backends import check_backend, checkpoint_backends
from conan_engine.checkpoint import Checkpoint
from conan_engine.errors import InputError
from conan_engine.files import PathLike
from conan_engine.protocol import MAX_SERVED_ROWS
from conan_engine.serving.model import CHECKPOINT_FILE
from conan_engine.templates import MAX_ROWS
from conan_export import ExportResult, export_graph
from conan_export.profile import Profile
from conan_export.repository import config as triton
from conan_export.repository import ensemble
from conan_export.repository.config import NATIVE_FILES, Layout
from conan_export.repository.descriptions import ModelInfo, describe_versions, readable_models
from conan_export.repository.updates import check_compatible, draft_model

if TYPE_CHECKING:
    from conan_faces.recogniser import ModelFile

__all__ = ["Layout", "write_repository"]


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
    recogniser: "ModelFile | None" = None,
) -> ExportResult:
    """Writes a repository that holds the model. With a name or a version in `layout`, the repository may exist already.

    `auto`, `cpu` and `cuda` run on Triton's python backend, and `auto` is decided where the model is served. `onnx` and
    `tensorrt` run on Triton's own backends. `max_rows` limits a template; for `tensorrt` the `profile` does.
    With a `recogniser`, the repository also takes crops. Later versions of the model keep that recogniser.
    """
    check_backend(backend, precision)
    capable = checkpoint_backends(precision)
    if backend == "auto" and len(capable) == 1:
        backend = capable[0]
    layout = layout or Layout()
    options: dict[str, Any] = {"precision": precision, "check_row_norm": check_row_norm}
    if backend == "tensorrt":
        profile = _profile_for(profile, max_batch=layout.max_batch, max_rows=max_rows)
        options |= {"profile": profile, "plugin": plugin, "timing_cache": timing_cache, "for_triton": True}
        max_rows = profile.max_rows
    elif profile or plugin or timing_cache:
        raise InputError("a profile, the plugin and a timing cache go with the tensorrt backend only")
    max_rows = MAX_SERVED_ROWS if max_rows is None else max_rows
    if not 1 <= max_rows <= MAX_ROWS:
        raise InputError(f"a served template's limit is 1 to {MAX_ROWS:,} rows, not {max_rows:,}")
    config = triton.new_config(checkpoint.config, backend, precision, check_row_norm, max_rows)
    if recogniser:
        ensemble.accept_crops(config, checkpoint, recogniser)
    if profile:
        config.max_batch_size = profile.max_batch  # so that Triton's batcher never exceeds the profile

    with draft_model(Path(path), layout) as folder:
        version = folder / str(layout.version or 1)
        version.mkdir(parents=True)
        graph = version / NATIVE_FILES[backend] if backend in NATIVE_FILES else None
        if graph:
            result = export_graph(checkpoint, graph, backend, **options)
        else:
            shutil.copyfile(triton.SOURCE / "1" / "model.py", version / "model.py")
            checkpoint.save(version / CHECKPOINT_FILE)
            saved = Checkpoint.load(version / CHECKPOINT_FILE)  # which checks the contents against the fingerprint
            result = ExportResult(version, saved.fingerprint, precision, error=None)
        others = {}
        if (existing := Path(path, folder.name)).exists():
            others = readable_models(triton.version_folders(existing))
            edited = triton.read_config(existing)  # the user's changes to it are kept
            check_compatible(existing, others.values(), edited, config, graph)
            if not recogniser:
                ensemble.check_new_version(existing, edited, checkpoint.config)
            config = edited
        describe_versions(config, others | {int(version.name): ModelInfo(checkpoint.config, checkpoint.fingerprint)})
        layout.apply(config)
        triton.bound_batches(config)
        if graph:
            triton.write_warmup(config, folder, checkpoint.config, max_rows)
        triton.write_config(config, folder)
        if recogniser and not existing.exists():
            ensemble.write_ensemble(config, folder, recogniser)
        if existing.exists() and config == triton.read_config(existing):  # only the file itself has the user's comments
            shutil.copyfile(existing / triton.CONFIG_FILE, folder / triton.CONFIG_FILE)
        triton.read_config(folder)  # which shows that it parses
    return replace(result, path=Path(path))


def _profile_for(profile: Profile | None, **limits: int | None) -> Profile:
    """Returns `profile`, which must agree with the limits that are given, or else a profile with those limits."""
    given = {name: limit for name, limit in limits.items() if limit is not None}
    profile = profile or Profile(**given)
    for name, limit in given.items():
        if limit != getattr(profile, name):
            raise InputError(f"{name} is {limit:,}, but the profile's is {getattr(profile, name):,}")
    return profile
