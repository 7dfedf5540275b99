"""What the one config of a model tells clients about each of its versions."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given, settings
from hypothesis import strategies as st

from conan_engine.backends.labels import Label
from conan_engine.protocol import Limits
from conan_engine.protocol.limits import versions_differ
from conan_engine.row_sketch import RowSketch
from conan_export.repository import Layout, write_repository
from conan_export.repository.config import read_config, write_config
from conan_export.repository.descriptions import ModelInfo, describe_versions
from conan_export.serving.versions import StagedRepository
from helpers.support import random_checkpoint

SKETCH = RowSketch(np.ones(16) / 16, np.ones((1, 16))).encode()
KINDS = [
    {},
    {"non_mated_tails": (0.1, 0.0, 0.2, 0.0)},
    {"row_norm": [0.5, 2.0], "extractor_hash": 'a "quoted" one'},
    {"row_norm": [0.5, 2.0], "row_sketch": SKETCH, "non_mated_tails": (0.3, 0.0, 0.4, 0.0)},
]
MODELS = [random_checkpoint(seed, dim=16, hidden=[8], **kind) for seed, kind in enumerate(KINDS)]


def as_served(folder):
    return MessageToDict(read_config(folder), preserving_proto_field_name=True)


def assert_described(folder, number, model):
    limits = Limits.from_config(as_served(folder), str(number))
    for name in ("row_norm", "row_sketch", "extractor_hash"):
        assert getattr(limits, name) == getattr(model.config, name)
    assert limits.non_mated_tails.get(model.fingerprint) == model.config.non_mated_tails


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 4), st.sampled_from(MODELS)), min_size=1, max_size=7))
def test_every_version_is_described_after_any_exports_and_removals(tmp_path_factory, steps):
    """A step removes its version if that exists, and otherwise exports it."""
    out, present = tmp_path_factory.mktemp("described") / "out", {}
    for number, model in steps:
        if present.pop(number, None):
            shutil.rmtree(out / f"conan/{number}")
        else:
            write_repository(model, out, backend="cpu", layout=Layout(version=number))
            present[number] = model
            tails = Limits.from_config(as_served(out / "conan")).non_mated_tails
            assert tails.keys() <= {one.fingerprint for one in present.values()}
        for version in present.items():
            assert_described(out / "conan", *version)


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
def test_serve_describes_a_version_that_was_added_by_hand(tmp_path, backend):
    pytest.importorskip("onnxruntime")
    write_repository(MODELS[2], out := tmp_path / "out", backend=backend, max_rows=8)
    write_repository(MODELS[3], tmp_path / "other", backend=backend, max_rows=8)
    (tmp_path / "other/conan/1").rename(out / "conan/2")
    for keep, served in ((None, {2: MODELS[3]}), (2, {1: MODELS[2], 2: MODELS[3]})):
        (scratch := tmp_path / str(keep)).mkdir()
        live = StagedRepository(out, "conan", scratch, keep).live / "conan"
        assert versions_differ(as_served(live)) == (len(served) > 1)
        for version in served.items():
            assert_described(live, *version)


@pytest.mark.parametrize("backend", ["cpu", "onnx"])
def test_a_damaged_version_does_not_block_the_next(tmp_path, backend):
    pytest.importorskip("onnxruntime")
    write_repository(MODELS[2], out := tmp_path / "out", backend=backend, max_rows=8)
    for path in out.glob("conan/1/*"):
        path.write_bytes(b"cut")
    write_repository(MODELS[3], out, backend=backend, max_rows=8, layout=Layout(version=2))
    assert_described(out / "conan", 2, MODELS[3])


@pytest.mark.parametrize(("row_norm", "expected"), [((0.5, 2.0), SKETCH), ((3.0, 4.0), None)], ids=["own", "other"])
def test_a_plan_without_room_for_its_sketch_keeps_only_its_own(tmp_path, row_norm, expected):
    write_repository(MODELS[3], tmp_path / "out")
    config = read_config(folder := tmp_path / "out/conan")
    label = Label(replace(MODELS[3].config, row_sketch=None, row_norm=row_norm), 1, "fp32", True)
    plan = ModelInfo(label.config, label.fingerprint, label)
    second, third = (ModelInfo(one.config, one.fingerprint) for one in (MODELS[0], MODELS[2]))
    for models in ({1: plan}, {1: plan, 2: second}, {1: plan, 2: second, 3: third}, {1: plan}):
        describe_versions(config, models)
        write_config(config, folder)
        assert Limits.from_config(as_served(folder), "1").row_sketch == expected


def test_servers_that_differ_only_in_an_older_version_have_equal_limits(tmp_path):
    write_repository(MODELS[1], tmp_path / "both")
    for name in ("both", "one"):
        write_repository(MODELS[3], tmp_path / name, layout=Layout(version=2))
    both, one = (Limits.from_config(as_served(tmp_path / name / "conan"), "2") for name in ("both", "one"))
    assert both == one and both.non_mated_tails != one.non_mated_tails
