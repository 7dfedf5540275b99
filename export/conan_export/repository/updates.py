"""Adds a model or a version to a repository, so that a server which watches it never sees a partial or unfit one."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from conan_engine.backends.labels import read_label
from conan_engine.errors import InputError, Setting
from conan_engine.files import atomic, temporary_folder
from conan_engine.protocol import MODEL_NAME, RECOGNISER_HASH
from conan_export.repository.config import CONFIG_FILE, Layout, ModelConfig, parameter, with_companions
from conan_export.repository.descriptions import ModelInfo


@contextmanager
def draft_model(repository: Path, layout: Layout) -> Iterator[Path]:
    """Yields a draft of the model's folder, whose contents enter the repository only if the block succeeds.

    A new model's recogniser and ensemble enter with it, from beside the draft.
    """
    name = layout.name or MODEL_NAME
    model, version = repository / name, str(layout.version or 1)
    if not any(repository.glob(f"*/{CONFIG_FILE}")):
        with atomic(repository) as draft:
            yield draft / name
        return
    if not (layout.name or layout.version):
        raise InputError(f"{repository} isn't empty: add a version to it", Setting("Layout.version"))
    if (model / version).exists():
        raise InputError(f"{model} has a version {version}: choose another", Setting("Layout.version"))
    is_new = not model.exists()
    with temporary_folder(repository if is_new else model) as scratch, ExitStack() as stack:
        draft = scratch / name
        yield draft
        # They enter in this order, so a version comes before its config.
        paths = with_companions(draft) if is_new else [draft / version, *draft.glob("warmup/*"), draft / CONFIG_FILE]
        for path in reversed(paths):  # as the stack unwinds in reverse
            target = repository / path.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            path.rename(stack.enter_context(atomic(target)))


def check_compatible(
    model: Path, versions: Iterable[ModelInfo], old: ModelConfig, new: ModelConfig, new_graph: Path | None
) -> None:
    """Refuses a new version that was exported with other options than the `versions` in the folder `model`."""
    before, after = _export_options(old), _export_options(new)
    if recogniser := parameter(new, RECOGNISER_HASH):
        before["recogniser"], after["recogniser"] = parameter(old, RECOGNISER_HASH) or "none", recogniser
    # A graph's options aren't in the config, so they are compared with those of the newest intact graph.
    graphs = [one.label for one in versions if one.label]
    if new_graph and graphs:
        labels = graphs[-1], read_label(new_graph)
        for options, label in zip((before, after), labels, strict=True):
            options["precision"] = label.precision
            options["check_row_norm"] = label.checks_row_norm and all(one.config.row_norm for one in labels)
    for key, value in after.items():
        if before.get(key) != value:
            values = f"it has {before.get(key)}, and this export {value}"
            raise InputError(
                f"{model} differs in its {key}: {values}. Match it, or use another name", Setting("Layout.name")
            )


def _export_options(config: ModelConfig) -> dict[str, object]:
    """Returns the parts of a config that all of a model's versions must share."""
    keys = ("precision", "backend", "check_row_norm", "max_rows")
    return {
        "Triton backend": config.backend,
        "dimension": [tensor.dims[-1] for tensor in config.input[:1]],
        "max_batch": config.max_batch_size if config.backend == "tensorrt" else None,
        **{key: config.parameters[key].string_value for key in keys if key in config.parameters},
    }
