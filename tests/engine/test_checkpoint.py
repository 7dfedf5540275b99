"""The checkpoint and its config: what is kept, and what is refused."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from conan_engine import CheckpointError
from conan_engine.checkpoint import FORMAT, Checkpoint
from conan_engine.config import PRESETS, Config
from helpers import oracle
from helpers.support import random_checkpoint

SETTINGS = {**oracle.COMPACT, "dim": 8, "hidden": [6]}
TENSORS = oracle.random_tensors(SETTINGS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def write(path, tensors=TENSORS, settings=SETTINGS, **metadata):
    """As another program would: with no fingerprint, and JSON in its own style."""
    save_file(tensors, path, {"format": FORMAT, "config": json.dumps(settings, indent=1), **metadata})
    return path


def assert_refused(path, message):
    with pytest.raises(CheckpointError, match=message) as raised:
        Checkpoint.load(path)
    assert str(raised.value).startswith(str(path)) and "\n" not in str(raised.value)


def test_save_and_load_keep_everything(path):
    options = {"negative_slope": 0, "pool_unit_rows": True, "extractor": 'é "x"\n', "row_norm": [1, 2]}
    saved = random_checkpoint(**SETTINGS, **options)
    saved.save(path)
    loaded = Checkpoint.load(path)
    assert (loaded.config, loaded.fingerprint) == (saved.config, saved.fingerprint)
    np.testing.assert_equal(loaded.tensors, saved.tensors)
    assert list(path.parent.iterdir()) == [path]


def test_the_fingerprint_is_of_the_canonical_config_and_the_tensors_in_name_order(path):
    config = json.dumps(SETTINGS, sort_keys=True, separators=(",", ":")).encode()
    digest = hashlib.sha256(config + b"".join(TENSORS[name].tobytes() for name in sorted(TENSORS)))
    expected = int(digest.hexdigest()[:16], 16) >> 1
    assert Checkpoint.load(write(path)).fingerprint == expected
    assert Checkpoint.load(write(path, settings={"negative_slope": 0.01, **SETTINGS})).fingerprint == expected
    in_fortran_order = {name: np.asfortranarray(tensor) for name, tensor in TENSORS.items()}
    Checkpoint(Config(**SETTINGS), in_fortran_order).save(path)
    assert Checkpoint.load(path).fingerprint == expected


def test_any_change_changes_the_fingerprint():
    first = Checkpoint(Config(**SETTINGS), TENSORS)
    others = [replace(first, tensors=TENSORS | {name: np.nextafter(t, np.float32(9))}) for name, t in TENSORS.items()]
    others.append(replace(first, config=replace(first.config, temperature=0.1)))
    assert len({checkpoint.fingerprint for checkpoint in (first, *others)}) == len(others) + 1


def test_the_presets():
    assert json.loads(Config().to_json()) == oracle.PAPER
    assert json.loads(Config(hidden=PRESETS["compact"]).to_json()) == oracle.COMPACT
    assert sum(np.prod(shape) for name, shape in Config().shapes.items() if name.startswith("mlp")) == 13_636_096


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a readable safetensors file"),
        (lambda data: data[:-9], "not a readable safetensors file"),
        (lambda data: b"PK\x03\x04" + data, "not a readable safetensors file"),
        (lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:], "damaged or edited"),
        (lambda data: data.replace(b"0.067", b"0.068"), "damaged or edited"),
    ],
    ids=["empty", "cut short", "another format", "a flipped bit", "an edited config"],
)
def test_a_damaged_file(path, damage, message):
    random_checkpoint(**SETTINGS).save(path)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(path, message)


def test_a_file_that_isnt_ours_or_is_newer(path):
    assert_refused(path, "no such file")
    assert_refused(path.parent, "no such file")
    save_file(TENSORS, path)
    assert_refused(path, "conan-engine import")
    assert_refused(write(path, format="conan-engine/2"), "newer than conan-engine/1: upgrade")
    assert_refused(write(path, settings={**SETTINGS, "dropout": 0.1}), "unknown key dropout; a newer")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({name: t for name, t in TENSORS.items() if name != "tokens"}, "missing tensors: tokens"),
        (TENSORS | {"mlp.2.bias": TENSORS["probe.bias"]}, "unexpected tensors: mlp.2.bias"),
        (TENSORS | {"tokens": TENSORS["tokens"][:1]}, r"tokens has shape \(1, 8\), but the config needs \(2, 8\)"),
        (TENSORS | {"tokens": TENSORS["tokens"].astype(np.float16)}, "aren't float32: tokens"),
        (TENSORS | {"probe.bias": np.full(8, np.nan, np.float32)}, "probe.bias holds NaN"),
    ],
)
def test_tensors_that_dont_match(path, tensors, message):
    assert_refused(write(path, tensors), message)


@pytest.mark.parametrize(
    "change",
    [
        *({"dim": value} for value in (0, 8.0, True, "8")),
        *({"heads": value} for value in (3, -4, None)),
        *({"hidden": value} for value in (6, [0], ["6"])),
        *({"temperature": value} for value in (0, -1, float("nan"), float("inf"), "1", 10**400)),
        *({"summary": value} for value in ([], "max", ["min", "max"], ["max", "max"], ["sum"], [["max"]])),
        *({"row_norm": value} for value in (1, [1], [2, 1], [-1, 1], [0, None])),
        *({"non_mated_tails": value} for value in (1, "1234", [1, 1], [0, 0, 0, -1], [0, 0, 0, "0"], [0, 0, 0, None])),
        {"negative_slope": None},
        {"pool_unit_rows": 1},
        {"float32_layers": [3]},
        {"float32_layers": [True]},
        {"float32_layers": 0},
        {"extractor": 5},
    ],
    ids=lambda change: str(change)[:40],
)
def test_a_bad_setting_is_named(path, change):
    assert_refused(write(path, settings=SETTINGS | change), f"bad config: .*{next(iter(change))}")


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not JSON"), ("[" * 100_000, "not JSON"), ("[]", "not a JSON object"), ('{"dim": 8}', "lacks heads")],
    ids=["cut short", "nested", "a list", "incomplete"],
)
def test_a_config_that_cant_be_read(path, text, message):
    assert_refused(write(path, config=text), message)
