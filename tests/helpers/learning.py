"""Data and settings for the tests that train."""

import csv

import numpy as np
import pytest
import torch

from conan_engine import Engine
from conan_engine.data import load_dataset
from conan_engine.synthetic import write_dataset

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
QUICK = {"hidden": [16], "epochs": 1, "batch_people": 8, "device": "cpu"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return generated(tmp_path_factory.mktemp("small"), "X", people=30, dim=16, seed=0)


def generated(folder, name, **options):
    write_dataset(folder / f"{name}.npy", **options)
    return load_dataset(folder / f"{name}.npy")


def engine_of(checkpoint, folder, backend="cpu"):
    checkpoint.save(folder / "model.safetensors")
    return Engine.load(folder / "model.safetensors", backend)


def false_weight(weights, dataset, table):
    """Returns the total weight of the false detections, as a fraction of their weight in mean pooling."""
    with table.open() as file:
        is_false = np.array([line["is_face"] == "0" for line in csv.DictReader(file)])[dataset.row_indices]
    return weights[dataset.row_indices][is_false].sum() / (1 / dataset.lengths)[dataset.template_of_row][is_false].sum()
