"""The teacher: a small model that weights each row by its quality alone, and is trained on templates without intruders.

The contrastive loss on mixed templates makes a network distrust the best frames of every track. So CoNAN takes the
teacher's probe layer, and also learns to give the vector that the teacher gives a template without its intruder.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.arguments import ROLES
from conan_engine.config import Config
from conan_engine.training.batch import PackedBatch
from conan_engine.training.conan import CONTEXT_GAIN, DIRECTION_LR_SCALE
from conan_engine.training.data import TrainingData
from conan_engine.training.method import Method, RowPCA
from conan_engine.training.settings import Progress, Settings
from conan_engine.training.trainer import Trainer

_EPOCHS = 24
_TEMPERATURE_FACTOR = 1.4  # on the loss temperature: a softer loss did better on held-out subjects


class Teacher(Method):
    """CoNAN's pooling with a constant context for each role. It starts as mean pooling."""

    anchor: Tensor

    def __init__(self, pca: RowPCA, settings: Settings, config: Config) -> None:
        super().__init__(pca, settings)
        self._config = config
        self.register_buffer("anchor", pca.spare_axis.clone())
        self.directions = nn.Parameter(torch.zeros(len(ROLES), pca.dim))

    def lr_scale(self, name: str) -> float:
        return DIRECTION_LR_SCALE

    def pool(self, batch: PackedBatch) -> Tensor:
        contexts = self.anchor + CONTEXT_GAIN * self._config.temperature * self.directions @ self.preconditioner
        return batch.pool_by_context(F.embedding(batch.roles, contexts), self._config)


def train_teacher(
    data: TrainingData, settings: Settings, config: Config, on_progress: Callable[[Progress], object]
) -> Teacher:
    """Trains the teacher of a network that has this config.

    Its run isn't saved. A resumed run repeats it, so it can't depend on the settings that may change then.
    """
    settings = replace(
        settings,
        intruders=0,
        close_ups=0,
        loss_temperature=_TEMPERATURE_FACTOR * settings.loss_temperature,
        epochs=_EPOCHS,
        patience=Settings.patience,
    )
    trainer = Trainer(lambda: Teacher(data.pca, settings, config), data, settings)
    return trainer.fit(lambda progress: on_progress(replace(progress, is_teacher=True)))
