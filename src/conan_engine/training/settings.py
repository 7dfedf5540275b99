"""What a training run is told, and what it tells."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from conan_engine.config import PARTS, PRESETS, Config
from conan_engine.errors import InputError

NETWORK_SETTINGS = ("preset", "hidden", "heads", "temperature", "summary")
SAVE_SECONDS = 30.0


@dataclass(frozen=True)
class Settings:
    preset: str = "paper"
    hidden: Sequence[int] | None = None  # in place of the preset's widths
    heads: int | None = None  # 4, or the most that divide both 4 and D
    temperature: float = Config.temperature
    summary: Sequence[str] = PARTS  # in any order
    extractor: str | None = None

    seed: int = 0
    epochs: int = 40
    patience: int = 4
    batch_people: int = 64
    learning_rate: float = 3e-4
    probe_learning_rate: float = 1.5e-4
    dropout: float = 0.5  # after each layer of the MLP
    loss_temperature: float = 0.1
    across_roles: bool = True  # the loss compares probes with gallery templates only
    pooled_loss: float = 1.0  # the weight of a second loss, on the vectors before the probe layer
    memory: int = 0  # templates of earlier batches that the loss also compares with
    whitening: float = 0.5  # how far the probe layer starts from the identity
    least_kept: float = 0.3  # a template keeps between this share of its rows and all of them
    composed: float = 0.3  # the share of templates that are put together from a person's media
    device: str = "auto"
    check_extractor: bool = True  # refuse validation or fine-tuning rows that are plainly another extractor's

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise InputError(f"unknown preset {self.preset!r}: choose from {', '.join(PRESETS)}")
        if unknown := [part for part in self.summary if part not in PARTS]:
            raise InputError(f"unknown summary part {unknown[0]!r}: choose from {', '.join(PARTS)}")
        for name, holds, rule in (
            ("seed", 0 <= self.seed < 2**63, "from 0 to 2**63 - 1"),
            ("epochs", self.epochs >= 1, "at least 1"),
            ("patience", self.patience >= 1, "at least 1"),
            ("batch_people", self.batch_people >= 2, "at least 2"),
            ("learning_rate", 0 < self.learning_rate <= 1, "above 0 and at most 1"),
            ("probe_learning_rate", 0 <= self.probe_learning_rate <= 1, "from 0 to 1"),
            ("loss_temperature", 0 < self.loss_temperature < math.inf, "a positive number"),
            ("pooled_loss", 0 <= self.pooled_loss < math.inf, "a number from 0 up"),
            ("dropout", 0 <= self.dropout < 1, "from 0 to under 1"),
            ("memory", self.memory >= 0, "at least 0"),
            ("whitening", 0 <= self.whitening < math.inf, "a number from 0 up"),
            ("composed", 0 <= self.composed <= 1, "from 0 to 1"),
            ("least_kept", 0 <= self.least_kept <= 1, "from 0 to 1"),
        ):
            if not holds:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)}")

    def config(self, dim: int) -> Config:
        return Config(
            dim=dim,
            heads=math.gcd(Config.heads, dim) if self.heads is None else self.heads,
            hidden=PRESETS[self.preset] if self.hidden is None else tuple(self.hidden),
            temperature=self.temperature,
            summary=tuple(part for part in PARTS if part in self.summary),
            extractor=self.extractor,
        )


@dataclass
class Progress:
    batches: int  # in all, unless training stops early
    batch: int = 0
    epoch: int = 0  # finished so far
    best_epoch: int = 0
    best_loss: float = math.inf  # on the validation people


Report = Callable[[Progress], object]
