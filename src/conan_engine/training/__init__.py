"""Training. Only `train` itself needs torch, so the settings can be read without it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from conan_engine.errors import InputError, needs_extra
from conan_engine.training.settings import NETWORK_SETTINGS, SAVE_SECONDS, Progress, Report, Settings

if TYPE_CHECKING:
    from conan_engine.checkpoint import Checkpoint
    from conan_engine.data import Dataset
    from conan_engine.files import PathLike

__all__ = ["Progress", "Settings", "train"]


def train(
    data: Dataset,
    val: Dataset | None = None,
    *,
    progress: Report | None = None,
    start: Checkpoint | None = None,
    state: PathLike | None = None,
    save_every: float = SAVE_SECONDS,
    **settings: Any,
) -> Checkpoint:
    """The weights of the epoch that did best on `val`, or without it on people held out of `data`.

    Data with no roles gets them at random within each subject.

    `settings` are the fields of `Settings`. `progress` is called after every batch. `start` is a checkpoint to
    fine-tune. The run is saved in the file `state` after an epoch, at most once in `save_every` seconds, and goes on
    from that file if it exists.
    """
    chosen = Settings(**settings)
    if start and (given := [name for name in NETWORK_SETTINGS if getattr(chosen, name) != getattr(Settings, name)]):
        raise InputError(f"fine-tuning keeps the checkpoint's network, so {given[0]} can't be set")
    with needs_extra("train"):
        from conan_engine.training.corpus import Corpus
        from conan_engine.training.run import run

    corpus = Corpus(data, val, chosen.seed, chosen.check_extractor)
    return run(corpus, chosen, progress or (lambda _: None), start, state, save_every)
