"""Trains every method on the same batches, with the same early stopping, and if it can with the same teacher."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name

from conan_engine.arguments import Floats
from conan_engine.baselines import BASELINES, Variant
from conan_engine.baselines.whitened import WhitenedMean
from conan_engine.data import Dataset
from conan_engine.errors import InputError
from conan_engine.evaluation.vectors import Aggregate
from conan_engine.training.conan import PackedCoNAN
from conan_engine.training.data import TrainingData
from conan_engine.training.method import Method, RowPCA
from conan_engine.training.settings import Progress, Settings
from conan_engine.training.teacher import train_teacher
from conan_engine.training.trainer import Trainer, find_device


def run(
    variants: Sequence[Variant],
    data: Dataset,
    test: Dataset,
    settings: Settings,
    val: Dataset | None = None,
    seeds: int = 1,
    progress: Callable[[str, Progress], object] = lambda *_: None,
) -> Iterator[tuple[Variant, Aggregate]]:
    """Trains each variant on `data` with each seed, and yields the function that pools a dataset with it.

    That dataset is `test` or made of its rows. `test` comes from `Dataset.with_faces`, and a template with no rows gets
    zeros. A variant with nothing to train is yielded once. Bad settings and data are refused before the first batch.
    """
    find_device(settings.device)
    settings.config(data.dim)
    if not test.lengths.any():
        raise InputError("no template has a usable face")
    for seeded in [replace(settings, seed=settings.seed + step) for step in range(seeds)]:
        is_first = seeded.seed == settings.seed
        training_data = TrainingData(data, val, seeded.seed, settings.check_extractor)
        if is_first:
            training_data.check(test.without_empty(), "test")
        config, report = seeded.config(data.dim), partial(progress, f"Teacher, seed {seeded.seed}")
        teacher = cache(partial(train_teacher, training_data, seeded, config, report))
        for variant in variants:
            untrained = getattr(_baseline_class(variant), "untrained", None) if variant.pooling in BASELINES else None
            if variant.pooling == "whitened":
                if is_first:
                    yield variant, WhitenedMean(data)
            elif variant.probe_layer or not untrained:
                # Only a fixed pooling has `untrained`. It can't pool as the teacher does, so it trains its own layer.
                its_teacher = teacher() if seeded.teacher_loss and not untrained else None
                trainer = Trainer(
                    partial(build, variant, training_data.pca, seeded), training_data, seeded, its_teacher
                )
                method = trainer.fit(partial(progress, f"{variant.label}, seed {seeded.seed}"))
                if isinstance(method, PackedCoNAN):  # it is scored with the rounded weights that `train` would write
                    written = method.finished(training_data.batch(0, seeded).templates)
                    method = PackedCoNAN(training_data.pca, seeded, written.config, start=written)
                    method.requires_grad_(False).eval()
                yield variant, partial(_vectors, trainer, method)
            elif is_first:
                yield variant, untrained


def _vectors(trainer: Trainer[Method], method: Method, templates: Dataset) -> Floats:
    return trainer.vectors(templates, method).numpy()


def build(variant: Variant, pca: RowPCA, settings: Settings) -> Method:
    """Returns the variant's method, untrained."""
    if variant.pooling in BASELINES:
        return _baseline_class(variant)(pca, settings, probe_layer=variant.probe_layer)
    settings = replace(settings, summary=variant.summary or settings.summary)
    return PackedCoNAN(pca, settings, settings.config(pca.dim))


def _baseline_class(variant: Variant) -> type[Method]:
    _, location = BASELINES[variant.pooling]
    found: type[Method] = resolve_name(f"{__package__}.{location}")
    return found
