"""The lines of the paper's Table 1 and Table 3."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from conan_engine.config import PARTS
from conan_engine.errors import InputError

if TYPE_CHECKING:
    from conan_engine.data import Dataset

_BASELINES = {"mean": "mean pooling", "ijb": "IJB media mean", "nan": "NAN", "mcn": "MCN", "proxyfusion": "ProxyFusion"}
_ABLATION_ORDER = ("mean", "var", "max", "min", "mode", "median", "attention", "token")


@dataclass(frozen=True)
class Entry:
    name: str  # for programs
    label: str  # for people
    pooling: str
    probe_layer: bool = True
    summary: tuple[str, ...] | None = None  # CoNAN's, in place of the setting

    @property
    def is_whole_conan(self) -> bool:
        return self.pooling == "conan" and (self.summary is None or len(self.summary) == len(PARTS))


_ENTRIES = [
    *(Entry(name, label, name, probe_layer=False) for name, label in _BASELINES.items()),
    *(Entry(f"{name}+probe", f"{label} + probe layer", name) for name, label in _BASELINES.items()),
    Entry("conan", "CoNAN", "conan"),
]
METHODS = {entry.name: entry for entry in _ENTRIES}


def choose(names: Sequence[str] | None, test: Dataset) -> list[Entry]:
    """The methods of these names, or all that differ on `test`."""
    has_media = test.media is not None or test.scores is not None
    if names is None:
        return [entry for entry in _ENTRIES if has_media or entry.pooling != "ijb"]
    if unknown := [name for name in names or [""] if name not in METHODS]:
        raise InputError(f"unknown method {unknown[0]!r}: choose from {', '.join(METHODS)}")
    if not has_media and any(METHODS[name].pooling == "ijb" for name in names):
        raise InputError("the method ijb needs a media_id column: without one it is mean pooling")
    return [METHODS[name] for name in dict.fromkeys(names)]


def ablation() -> list[Entry]:
    """CoNAN with the mean alone, and then with one more part of the summary at a time."""
    growing = (_ABLATION_ORDER[: count + 1] for count in range(len(_ABLATION_ORDER)))
    return [
        Entry("+".join(parts), f"up to {parts[-1]}" if parts[1:] else "mean alone", "conan", summary=parts)
        for parts in growing
    ]
