"""The options of a training run, and its progress."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from conan_engine.config import PARTS, PRESETS, Config
from conan_engine.errors import InputError

NETWORK_SETTINGS = ("preset", "hidden", "heads", "temperature", "summary")
SAVE_SECONDS = 30.0


@dataclass(frozen=True)
class Settings:
    """The options of a training run. The commands make an option of each annotated field, with its text as the help."""

    preset: Annotated[str, f"The size of the MLP: {' or '.join(PRESETS)}."] = "paper"
    hidden: Sequence[int] | None = None  # the MLP's hidden widths, which override the preset's
    heads: Annotated[int | None, "The number of attention heads. Default: 4, or fewer if 4 doesn't divide D."] = None
    temperature: Annotated[float, "The temperature of the softmax that gives the weights."] = Config.temperature
    summary: Sequence[str] = PARTS  # in any order
    extractor: str | None = None  # a note for the checkpoint's config

    seed: Annotated[int, "The random seed. The same seed on the same machine gives the same model."] = 0
    epochs: Annotated[int, "The maximum number of epochs, not counting the teacher's."] = 30
    patience: Annotated[int, "Stop after this many epochs without a lower validation loss."] = 10
    batch_people: Annotated[int, "The number of subjects in a batch."] = 64
    learning_rate: Annotated[float, "Adam's learning rate for all but the probe layer."] = 3e-4
    probe_learning_rate: Annotated[float, "Adam's learning rate for the probe layer."] = 5e-5
    dropout: Annotated[float, "The dropout probability after each hidden layer of CoNAN's MLP."] = 0.0
    loss_temperature: Annotated[float, "The temperature of the contrastive loss."] = 0.05
    across_roles: bool = True  # the loss compares probes with gallery templates only
    pooled_loss: Annotated[float, "The weight of a second contrastive loss, taken before the probe layer."] = 0.5
    memory: Annotated[int, "The size of the cross-batch memory, in templates."] = 0
    whitening: Annotated[float, "The strength of the whitening that initialises the probe layer."] = 0.5
    least_kept: Annotated[float, "Templates are cut to a random fraction of their rows, at least this one."] = 0.3
    composed: Annotated[float, "The fraction of templates that are rebuilt from their subject's media."] = 0.3
    intruders: Annotated[float, "The fraction of templates that get rows of another subject."] = 0.4
    close_ups: Annotated[float, "The fraction of subjects whose probes get one of their own gallery photos."] = 0.15
    intruder_loss: Annotated[float, "The weight of the loss on a template's likeness to its intruder."] = 6.0
    teacher_loss: Annotated[
        float, "The weight of the loss on the distance from the teacher's vectors. 0: no teacher."
    ] = 5.0
    device: Annotated[str, "cpu, cuda, cuda:N, or auto, which is CUDA where present."] = "auto"
    check_extractor: Annotated[bool, "Refuse validation, test or fine-tuning rows from another extractor."] = True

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
            ("intruders", 0 <= self.intruders <= 1, "from 0 to 1"),
            ("close_ups", 0 <= self.close_ups <= 1, "from 0 to 1"),
            ("intruder_loss", 0 <= self.intruder_loss < math.inf, "a number from 0 up"),
            ("teacher_loss", 0 <= self.teacher_loss < math.inf, "a number from 0 up"),
            ("least_kept", 0 <= self.least_kept <= 1, "from 0 to 1"),
        ):
            if not holds:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)}")

    def config(self, dim: int) -> Config:
        """Returns the config of a new network for rows of this dimension."""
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
    """How far a run has come. The untrained model counts as epoch 0."""

    batches: int = 0  # in the whole run, unless it stops early
    epochs: int = 0  # likewise
    batch: int = 0  # finished so far
    epoch: int = 0  # finished so far
    best_epoch: int = 0
    best_loss: float = math.inf  # on the validation data
    is_teacher: bool = False  # this is the teacher's short run, which precedes a new network's
