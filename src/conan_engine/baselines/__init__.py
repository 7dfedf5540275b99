"""The pooling methods that CoNAN is compared with. They are trained by its loop and scored, but never served.

To add an aggregator, write a module here with a subclass of `conan_engine.training.method.Method` (see `nan`, or
`fixed` if it has no parameters), and give it a row in `BASELINES`. It is compared with and without a probe layer.
`whitened` needs no training, and `comparison` trains the others.
This module needs no torch, so that the command's help can list them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from conan_engine.config import PARTS
from conan_engine.errors import InputError

if TYPE_CHECKING:
    from conan_engine.data import Dataset

__all__ = ["ABLATION", "BASELINES", "METHODS", "Variant", "choose"]

BASELINES = {
    "mean": ("mean pooling", "fixed:MeanPooling"),
    "ijb": ("IJB media mean", "fixed:MediaPooling"),
    "nan": ("NAN", "nan:NAN"),
    "mcn": ("MCN", "mcn:MCN"),
    "proxyfusion": ("ProxyFusion", "proxy_fusion:ProxyFusion"),
}
"""Each baseline's name, its label in tables, and its module and class in this package."""


class Variant(NamedTuple):
    """One row of a comparison: a pooling method, and how it is configured."""

    name: str  # in arguments and JSON
    label: str  # in tables
    pooling: str  # a key of BASELINES, "whitened" or "conan"
    probe_layer: bool = True
    summary: tuple[str, ...] | None = None  # for CoNAN, overrides the setting

    @property
    def is_full_conan(self) -> bool:
        return self.pooling == "conan" and (self.summary is None or len(self.summary) == len(PARTS))


_VARIANTS = [
    *(Variant(name, label, name, probe_layer=False) for name, (label, _) in BASELINES.items()),
    Variant("whitened", "whitened mean", "whitened", probe_layer=False),
    *(Variant(f"{name}+probe", f"{label} + probe layer", name) for name, (label, _) in BASELINES.items()),
    Variant("conan", "CoNAN", "conan"),
]
METHODS = {variant.name: variant for variant in _VARIANTS}
"""The rows of the paper's Table 1, by name."""

_ABLATION_ORDER = ("mean", "var", "max", "min", "mode", "median", "attention", "token")
ABLATION = [
    Variant("+".join(parts), f"up to {parts[-1]}" if len(parts) > 1 else "mean alone", "conan", summary=parts)
    for parts in (_ABLATION_ORDER[: last + 1] for last in range(len(_ABLATION_ORDER)))
]
"""The rows of the paper's Table 3: CoNAN with the mean alone, and then with one more part of the summary at a time."""


def choose(names: Sequence[str] | None, test: Dataset) -> list[Variant]:
    """Returns the methods of these names, or for None every method that applies to `test`."""
    has_media = test.media is not None or test.scores is not None
    if names is None:
        return [variant for variant in _VARIANTS if has_media or variant.pooling != "ijb"]
    if unknown := [name for name in names or [""] if name not in METHODS]:
        raise InputError(f"unknown method {unknown[0]!r}: choose from {', '.join(METHODS)}")
    if not has_media and any(METHODS[name].pooling == "ijb" for name in names):
        raise InputError("the method ijb needs a media_id column: without one it is mean pooling")
    return [METHODS[name] for name in dict.fromkeys(names)]
