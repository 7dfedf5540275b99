"""The methods that CoNAN is compared with. They are trained by its loop and scored, never served.

Only `run` needs torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from conan_engine.baselines.entries import METHODS, Entry, ablation, choose
from conan_engine.errors import needs_extra
from conan_engine.training import Progress, Settings

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from conan_engine.data import Dataset

__all__ = ["METHODS", "Entry", "ablation", "choose", "run"]


def run(
    entries: Sequence[Entry],
    data: Dataset,
    test: Dataset,
    val: Dataset | None = None,
    *,
    seeds: int = 1,
    progress: Callable[[str, Progress], object] | None = None,
    **settings: Any,
) -> Iterator[tuple[Entry, NDArray[np.float32]]]:
    """Trains each entry on `data` with each seed, and yields its vectors of `test`, [T, any width].

    An entry that learns nothing comes once. A template with no usable face gets zeros. `settings` are as for `train`.
    """
    with needs_extra("train"):
        from conan_engine.baselines.comparison import vectors_by_entry

    return vectors_by_entry(entries, data, test, val, Settings(**settings), seeds, progress or (lambda *_: None))
