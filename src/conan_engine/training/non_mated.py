"""Measures the tails of a trained model's non-mated scores."""

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Floats
from conan_engine.checkpoint import Checkpoint
from conan_engine.data import Dataset
from conan_engine.tails import MIN_SUBJECTS, TAIL_FAR, NonMatedTails
from conan_engine.training.calibration import engine_vectors
from conan_engine.training.data import TrainingData
from conan_engine.training.sampling import sample

_MIN_TRAINING_SUBJECTS = MIN_SUBJECTS * 9 // 10  # as a tenth may be held out for validation
_MAX_COSINE = 0.9999  # two subjects may share a photo, and atanh(1) is infinite


def measure_tails(checkpoint: Checkpoint, data: TrainingData, seed: int) -> NonMatedTails | None:
    """Returns the tails of a sample of the training subjects, or None if the data can't show them.

    Training pushes its own subjects apart, so a tail is stretched if the validation subjects' scores are larger. Those
    subjects may be too few to show a tail themselves.
    """
    training = sample(data.training, "the training data", np.random.default_rng([seed, 5]))
    is_of_tracks = np.median(training.lengths[training.with_role("probe")]) > 1
    if len(training.subjects()) < _MIN_TRAINING_SUBJECTS or not is_of_tracks:
        return None
    parts = [training, data.validation]
    vectors = [engine_vectors(checkpoint, "fp32", (chunk for _, chunk in part.chunks())) for part in parts]
    numbers = []
    for role in ("gallery", "probe"):
        trained, held_out = (_non_mated_scores(*pair, role) for pair in zip(parts, vectors, strict=True))
        start = np.quantile(trained, 1 - TAIL_FAR)
        spread, held_out_spread = (float(np.sqrt(np.mean(scores**2))) for scores in (trained, held_out))
        stretch = max(held_out_spread / spread, 1) if spread else 1
        numbers += [stretch * start, stretch * np.mean(trained[trained >= start] - start)]
    return NonMatedTails.parse(np.round(numbers, 4))


def _non_mated_scores(templates: Dataset, vectors: Floats, role: str) -> NDArray[np.float64]:
    """Returns atanh(cosine) for each pair of a probe and another subject's template of this role."""
    probes, others = templates.with_role("probe"), templates.with_role(role)
    cosines = (vectors[probes] @ vectors[others].T)[templates.people[probes, None] != templates.people[others]]
    return np.asarray(np.arctanh(cosines.clip(-_MAX_COSINE, _MAX_COSINE)), np.float64)
