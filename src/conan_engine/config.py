"""A network's settings, and the tensor shapes that follow from them."""

from __future__ import annotations

import json
import sys
from dataclasses import MISSING, dataclass, field, fields
from itertools import pairwise
from typing import Any

from conan_engine.errors import CheckpointError
from conan_engine.tails import NonMatedTails
from conan_kernels import STATISTICS

PARTS = ("attention", "token", *STATISTICS)
PRESETS = {"paper": (2048, 2048), "compact": (256, 256)}
"""The MLP's hidden widths."""

HASH_RULE = "must be up to 100 printable ASCII characters"

_REQUIRED = ("dim", "heads", "hidden", "temperature", "summary")


@dataclass(frozen=True)
class Config:
    """The hyperparameters of a network, as a checkpoint stores them. The defaults are the `paper` preset."""

    dim: int = 512
    heads: int = 4
    hidden: tuple[int, ...] = PRESETS["paper"]
    temperature: float = 0.067
    summary: tuple[str, ...] = PARTS
    negative_slope: float = 0.01
    pool_unit_rows: bool = False
    extractor: str | None = None
    row_norm: tuple[float, float] | None = None
    row_sketch: str | None = field(default=None, repr=False)  # an encoded `RowSketch` of the training rows
    extractor_hash: str | None = None  # from the training data's column of that name
    float32_layers: tuple[int, ...] = ()  # of the MLP, from 0; a reduced precision leaves these alone
    non_mated_tails: NonMatedTails | None = None  # for the default threshold of `match`

    def __post_init__(self) -> None:
        def require(holds: bool, rule: str) -> None:
            if not holds:
                raise CheckpointError(f"bad config: {rule}")

        require(_is_count(self.dim) and _is_count(self.heads), "dim and heads must be positive integers")
        require(self.dim % self.heads == 0, f"heads ({self.heads}) must divide dim ({self.dim})")
        require(_is_list(self.hidden) and all(map(_is_count, self.hidden)), "hidden must list positive integers")
        require(_is_real(self.temperature) and self.temperature > 0, "temperature must be a positive number")
        require(
            _is_list(self.summary) and [] != list(self.summary) == [part for part in PARTS if part in self.summary],
            f"summary must list at least one of {', '.join(PARTS)}, in that order",
        )
        require(_is_real(self.negative_slope), "negative_slope must be a number")
        require(isinstance(self.pool_unit_rows, bool), "pool_unit_rows must be true or false")
        require(isinstance(self.extractor, str | None), "extractor must be text")
        if (bounds := self.row_norm) is not None:
            is_pair = _is_list(bounds) and len(bounds) == 2 and all(map(_is_real, bounds))
            require(is_pair and 0 <= bounds[0] < bounds[1], "row_norm must be [low, high] with 0 <= low < high")
            object.__setattr__(self, "row_norm", tuple(map(float, bounds)))
        require(
            self.row_sketch is None or _is_sketch(self.row_sketch, self.dim), "row_sketch isn't one that train wrote"
        )
        if (digest := self.extractor_hash) is not None:
            require(is_hash(digest), f"extractor_hash {HASH_RULE}")
            object.__setattr__(self, "extractor_hash", digest.lower())
        layers = self.float32_layers
        require(
            _is_list(layers) and all(type(layer) is int and 0 <= layer <= len(self.hidden) for layer in layers),
            f"float32_layers must list layers of the MLP, from 0 to {len(self.hidden)}",
        )
        if (tails := self.non_mated_tails) is not None:
            require(_is_list(tails) and all(map(_is_real, tails)), "non_mated_tails must list numbers")
            try:
                object.__setattr__(self, "non_mated_tails", NonMatedTails.parse(tails))
            except ValueError as error:
                require(False, str(error))
        # One spelling per value, as the fingerprint hashes the JSON.
        object.__setattr__(self, "float32_layers", tuple(sorted(set(layers))))
        for name, kind in (("hidden", tuple), ("summary", tuple), ("temperature", float), ("negative_slope", float)):
            object.__setattr__(self, name, kind(getattr(self, name)))

    @classmethod
    def from_json(cls, text: str) -> Config:
        """Parses a checkpoint's config, and refuses missing and unknown keys."""
        try:
            settings = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"bad config: not JSON ({error})") from None
        if not isinstance(settings, dict):
            raise CheckpointError("bad config: not a JSON object")
        if missing := [name for name in _REQUIRED if name not in settings]:
            raise CheckpointError(f"bad config: it lacks {', '.join(missing)}")
        if unknown := sorted(settings.keys() - {field.name for field in fields(cls)}):
            raise CheckpointError(f"bad config: unknown key {', '.join(unknown)}; a newer conan-engine may know it")
        return cls(**settings)

    def to_json(self) -> str:
        """Returns the canonical JSON. It omits optional keys at their default, so a new key changes no fingerprint."""
        settings = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if getattr(self, field.name) != (MISSING if field.name in _REQUIRED else field.default)
        }
        return json.dumps(settings, sort_keys=True, separators=(",", ":"))

    @property
    def widths(self) -> tuple[int, ...]:
        """The MLP's input, hidden and output widths."""
        return (self.dim * len(self.summary), *self.hidden, self.dim)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor of the checkpoint, by name."""
        dim = self.dim
        shapes: dict[str, tuple[int, ...]] = {
            "tokens": (2, dim),
            "attention.in_proj_weight": (3 * dim, dim),
            "attention.in_proj_bias": (3 * dim,),
        }
        linears = {f"mlp.{i}": sizes for i, sizes in enumerate(pairwise(self.widths))}
        for name, (inputs, outputs) in {"attention.out_proj": (dim, dim), **linears, "probe": (dim, dim)}.items():
            shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
        return shapes


def is_hash(value: Any) -> bool:
    """Returns whether this can be an extractor's hash. It must fit into a TensorRT plan's name beside the sketch."""
    return isinstance(value, str) and 0 < len(value) <= 100 and value.isascii() and value.isprintable()


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_real(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _is_sketch(value: Any, dim: int) -> bool:
    from conan_engine.row_sketch import RowSketch  # not at the top, so that `--help` needn't import NumPy

    try:
        return bool(RowSketch.decode(value, dim))
    except (ValueError, TypeError):
        return False


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
