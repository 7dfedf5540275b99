"""Training. Only `train` itself needs torch, so the settings can be read without it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from conan_engine.errors import needs_extra
from conan_engine.training.settings import Progress, Settings

if TYPE_CHECKING:
    from conan_engine.checkpoint import Checkpoint
    from conan_engine.data import Dataset

__all__ = ["Progress", "Settings", "train"]


def train(
    data: Dataset,
    val: Dataset | None = None,
    *,
    progress: Callable[[Progress], object] | None = None,
    **settings: Any,
) -> Checkpoint:
    """The weights of the epoch that did best on `val`, or without it on people held out of `data`.

    `settings` are the fields of `Settings`. `progress` is called after every batch.
    """
    with needs_extra("train"):
        from conan_engine.training.loop import fit

    return fit(data, val, Settings(**settings), progress or (lambda _: None))
