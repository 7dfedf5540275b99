"""Importing another program's CoNAN: the key map, the layouts, and the check against reference outputs."""

import argparse
import json
import re
from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from conan_cli.output.errors import describe
from conan_engine import CheckpointError, Engine, InputError
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import PARTS
from conan_engine.importing import Reference, convert, read_key_map, read_state
from conan_engine.model import statistics
from helpers.support import ROOT, command, faces, random_checkpoint

DIM = 16
ORDER = ["mean", "var", "min", "max", "median", "mode", "token", "attention"]
SETTINGS = {"summary": ORDER, "heads": 2, "temperature": 0.1, "negative_slope": 0, "pool_unit_rows": True}
OPTIONS = f"--summary {','.join(ORDER)} --heads 2 --temperature 0.1 --negative-slope 0 --pool-unit-rows".split()
DOCUMENTED = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guides/import.md").read_text(), re.S))
KEY_MAP = json.loads(DOCUMENTED["json"])


class Theirs(nn.Module):
    """CoNAN as someone else might write it: other names, layout, order and settings."""

    def __init__(self):
        super().__init__()
        self.probe_token, self.gallery_token = (nn.Parameter(torch.randn(1, 1, DIM)) for _ in range(2))
        self.to_q, self.to_v, self.to_out, self.transform = (nn.Linear(DIM, DIM) for _ in range(4))
        self.to_k = nn.Linear(DIM, DIM, bias=False)
        self.fusion = nn.Sequential(nn.Linear(8 * DIM, 32), nn.ReLU(), nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, DIM))
        self.classifier = nn.Linear(DIM, 5)

    def forward(self, rows, role):
        token = getattr(self, f"{role}_token")[0]
        sequence = torch.cat([token, rows])
        heads = [layer(sequence).view(-1, 2, DIM // 2).transpose(0, 1) for layer in (self.to_q, self.to_k, self.to_v)]
        attended = self.to_out(nn.functional.scaled_dot_product_attention(*heads)[:, 0].flatten())
        parts = {"token": token[0], "attention": attended, **statistics(rows)}
        context = self.fusion(torch.cat([parts[name] for name in ORDER]))
        weights = (torch.cosine_similarity(rows, context[None]) / 0.1).softmax(0)
        rows = nn.functional.normalize(rows)
        return weights @ (self.transform(rows) if role == "probe" else rows), weights


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """Their files, with the reference and the key map made as the docs say."""
    torch.manual_seed(0)
    folder, model, rng = tmp_path_factory.mktemp("theirs"), Theirs(), np.random.default_rng(0)
    templates = [torch.from_numpy(3 * faces(rng, length, DIM)) for length in (1, 5, 12, 7)]
    roles = ["probe", "gallery"] * 2
    exec(DOCUMENTED["python"], documented := {})
    with chdir(folder):
        documented["save_reference"](model, templates, roles)
    state = {f"module.{key}": tensor for key, tensor in model.state_dict().items()} | {"loss.scale": torch.ones(())}
    torch.save({"epoch": 3, "state_dict": state}, folder / "their.pt")
    (folder / "keys.json").write_text(DOCUMENTED["json"])
    reference = Reference.load(folder / "reference.npz")
    return SimpleNamespace(folder=folder, state=state, templates=templates, roles=roles, reference=reference)


def run_import(theirs, output, *options):
    return command("import", "their.pt", "--key-map", "keys.json", "-o", output, *options, cwd=theirs.folder)


def own_state(**settings):
    checkpoint = random_checkpoint(dim=DIM, hidden=[8, 8], **settings)
    return checkpoint, {name: torch.from_numpy(tensor) for name, tensor in checkpoint.tensors.items()}


@pytest.mark.slow
def test_the_engine_gives_their_outputs(theirs, tmp_path):
    run = run_import(theirs, tmp_path / "m", "--reference", "reference.npz", "--json", *OPTIONS)
    report = json.loads(run.stdout)
    assert (report["unmatched"], report["filled"]) == (["state_dict.loss.scale"], ["attention.key.bias"])
    assert "state_dict.loss.scale" in run.stderr and report["difference"] < 1e-5
    result = Engine.load(tmp_path / "m", "cpu").aggregate(theirs.templates, role=theirs.roles)
    np.testing.assert_allclose(result.vectors, theirs.reference.vectors, atol=1e-5)
    np.testing.assert_allclose(result.weights.packed, theirs.reference.weights, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (OPTIONS, "give --reference"),
        (["--reference", "reference.npz"], "differs from the reference"),
        ([*OPTIONS, "--no-check"], "an unmatched key may be an absent tensor"),
    ],
)
def test_nothing_unverified_is_written(theirs, tmp_path, options, message):
    run = run_import(theirs, tmp_path / "m", *options)
    assert run.returncode == 1 and message in run.stderr.splitlines()[-1] and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_the_check_is_skipped_only_by_its_flag(tmp_path):
    checkpoint, state = own_state()
    save_file(state, tmp_path / "w.safetensors")
    run = command("import", "w.safetensors", "--no-check", "-o", "m", cwd=tmp_path)
    assert "NOT verified" in run.stdout and Checkpoint.load(tmp_path / "m").fingerprint == checkpoint.fingerprint


@pytest.mark.parametrize(
    ("settings", "keys", "hint"),
    [
        ({"heads": 4}, {}, "agree with another setting (see --heads 2)"),
        ({"temperature": 0.067}, {}, "agree with another setting (see --temperature 0.1)"),
        ({"negative_slope": 0.01}, {}, "agree with another setting (see --negative-slope 0)"),
        ({"pool_unit_rows": False}, {}, "agree with another setting (see --pool-unit-rows)"),
        ({}, {"probe_token": "tokens.gallery", "gallery_token": "tokens.probe"}, "tokens swapped"),
        ({"summary": [*ORDER[:4], "mode", "median", *ORDER[6:]]}, {}, "(see --summary)"),
        ({}, {"transform": None}, "on 2 of 4 templates"),
    ],
)
@pytest.mark.slow
def test_each_common_mistake_is_caught(theirs, settings, keys, hint):
    with pytest.raises(CheckpointError) as refusal:
        theirs.reference.check(convert(theirs.state, KEY_MAP | keys, **SETTINGS | settings).checkpoint, 1e-4)
    assert hint in describe(refusal.value)


@given(st.lists(st.sampled_from(PARTS), min_size=1, unique=True))
def test_any_subset_in_any_order_is_put_in_ours(order):
    summary = [part for part in PARTS if part in order]
    checkpoint, state = own_state(summary=summary)
    blocks = dict(zip(summary, state["mlp.0.weight"].split(DIM, dim=1), strict=True))
    state["mlp.0.weight"] = torch.cat([blocks[part] for part in order], dim=1)
    assert convert(state, summary=order).checkpoint.fingerprint == checkpoint.fingerprint


def test_one_of_two_models_is_chosen_by_name(tmp_path):
    (_, model), (expected, ema) = own_state(seed=0), own_state(seed=1)
    torch.save({"model": model, "ema": {"module": {key: t.double() for key, t in ema.items()}}}, tmp_path / "w.pt")
    state = read_state(tmp_path / "w.pt")
    with pytest.raises(InputError, match=r"choose one model.*`under`"):
        convert(state)
    for conversion in (convert(state, under="ema"), convert(state, {"model": None})):
        assert (conversion.checkpoint.fingerprint, conversion.unmatched) == (expected.fingerprint, [])


def test_gallery_first_tokens_and_numbered_layers():
    checkpoint, state = own_state()
    state["dte.weight"] = state.pop("tokens").flip(0)[None]
    state = {re.sub(r"mlp\.(\d)", r"net.fc\1", key): tensor for key, tensor in state.items()}
    key_map = {"dte.weight": "tokens.gallery_first", "fc0": "mlp.2", "fc1": "mlp.9", "net.fc2": "mlp.10"}
    assert convert(state, key_map).checkpoint.fingerprint == checkpoint.fingerprint


def test_a_model_with_no_attention_needs_none_of_its_tensors():
    _, state = own_state(summary=["mean"])
    conversion = convert({key: tensor for key, tensor in state.items() if "mlp" in key}, summary=["mean"])
    np.testing.assert_array_equal(conversion.checkpoint.tensors["probe.weight"], np.eye(DIM))
    assert {"tokens", "attention.in_proj_weight", "probe.weight"} <= set(conversion.filled)


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        ({"fusion": "fc"}, {}, "no key matches the MLP.*unmatched keys.*module.fusion.0.weight"),
        ({"fussion": "mlp"}, {}, "the key map names 'fussion', which no key holds"),
        ({"to_k": None}, {}, "missing tensors: attention.key.weight"),
        ({"gallery_token": None}, {}, "both tokens.probe and tokens.gallery"),
        ({"gallery_token": None, "probe_token": None}, {}, "missing tensors: tokens"),
        ({"gallery_token": None, "probe_token": "tokens"}, {}, r"tokens has shape \(1, 1, 16\)"),
        ({"transform": None, "classifier": "probe"}, {}, r"probe.weight has shape \(5, 16\)"),
        ({"loss.scale": "mlp.1.weight"}, {}, "mlp.1 has no weight matrix"),
        ({}, {"summary": ORDER[:6]}, "the MLP reads 128 values, but 6 parts of 16 make 96"),
        ({}, {"summary": ["mean"] * 8}, "each at most once"),
        ({}, {"under": "ema"}, "no key is under 'ema'"),
    ],
)
def test_keys_that_dont_fit_are_explained(theirs, keys, settings, message):
    with pytest.raises(InputError, match=message):
        convert(theirs.state, KEY_MAP | keys, **SETTINGS | settings)


def test_unusable_files_are_refused(theirs, tmp_path):
    path, cycle = tmp_path / "w.pt", {}
    cycle["again"] = cycle
    for content, message in (
        (nn.Linear(2, 2), "could run code"),
        ({"state": theirs.state, "args": argparse.Namespace()}, "could run code"),
        (torch.ones(2), "no dict of tensors"),
        (cycle, "nested too deeply"),
    ):
        torch.save(content, path)
        with pytest.raises(CheckpointError, match=message):
            read_state(path)
    for damaged in (b"", b"hello", (theirs.folder / "their.pt").read_bytes()[:-100]):
        path.write_bytes(damaged)
        for read in (read_state, read_key_map, Reference.load):
            with pytest.raises(InputError, match=r"w\.pt"):
                read(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vectors": None}, "lacks vectors"),
        ({"role": ["probe"] * 4}, "needs a gallery template of at least 3 different rows"),
        ({"rows": np.ones((25, DIM))}, "needs a probe template"),
        ({"lengths": [1, 5, 12, 6]}, "add up to 24"),
        ({"vectors": np.full((4, DIM), np.nan)}, "vectors holds NaN"),
        ({"weights": np.ones(3)}, r"weights must be floats of shape \[25\]"),
        ({"role": np.array(["probe", "gallery"] * 2, object)}, "isn't a plain array"),
    ],
)
def test_a_reference_that_proves_nothing_is_refused(theirs, tmp_path, change, message):
    with np.load(theirs.folder / "reference.npz") as file:
        np.savez(tmp_path / "r.npz", **{name: array for name, array in {**file, **change}.items() if array is not None})
    with pytest.raises(InputError, match=message):
        Reference.load(tmp_path / "r.npz")
