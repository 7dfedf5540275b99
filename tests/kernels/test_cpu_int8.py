"""int8's tighter bound with trained weights. test_engine.py holds it to the general one."""

import numpy as np
import pytest

from conan_engine import Engine
from conan_engine.data import aggregate_dataset, load_dataset
from conan_engine.synthetic import write_dataset
from helpers.support import LFW_FAR


@pytest.mark.slow
@pytest.mark.parametrize("source", ["generated", "real"])
def test_a_trained_checkpoint_is_within_a_hundredth(tmp_path, source):
    pytest.importorskip("torch")
    from conan_engine.training import train

    if source == "real" and not LFW_FAR.is_dir():
        pytest.skip("needs lfw-far")
    paths = [LFW_FAR / "val.npy", LFW_FAR / "test.npy"]
    if source == "generated":
        paths = [tmp_path / "train.npy", tmp_path / "test.npy"]
        for seed, path in enumerate(paths):
            write_dataset(path, people=150, dim=128, seed=seed)
    data, test = map(load_dataset, paths)
    train(data, preset="compact", epochs=8).save(tmp_path / "model.safetensors")
    exact, rounded = (
        aggregate_dataset(Engine.load(tmp_path / "model.safetensors", "cpu", precision), test)[0]
        for precision in ("fp32", "int8")
    )
    errors = np.linalg.norm(rounded - exact, axis=1)
    assert 0 < np.quantile(errors, 0.99) <= 1e-2
    assert errors.max() <= 5e-2
