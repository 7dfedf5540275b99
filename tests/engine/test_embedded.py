"""The engine inside other programs: copies, other processes, torch, pandas and masked arrays."""

import copy
import gc
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import joblib
import numpy as np
import pandas
import pytest
import torch

from conan_engine import Cause, Client, Engine, InputError, TemplateError, statistics
from conan_engine.model import CoNAN
from conan_engine.model import statistics as model_statistics
from conan_kernels.cpu.program import Program
from helpers import cases
from helpers.support import assert_matches_oracle, assert_statistics_match, faces

DIM = 32
ROWS = faces(np.random.default_rng(0), 6, DIM)
COPIES = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda engine: pickle.loads(pickle.dumps(engine))}


@pytest.fixture
def model(model_file):
    path, checkpoint = model_file(dim=DIM)
    return Engine.load(path, "cpu"), checkpoint


@pytest.mark.parametrize("backend", cases.BACKENDS)
@pytest.mark.parametrize("how", COPIES)
@pytest.mark.slow
def test_a_copy_outlives_its_original_and_its_file(model_file, tmp_path, backend, how):
    source, checkpoint = model_file(dim=DIM, row_norm=[0.1, 0.2])
    expected = cases.engine_for(source, *backend, check_row_norm=False).aggregate([ROWS], role="probe")
    source = source.with_name("fp32-False.onnx") if backend[0] == "onnx" else source
    path = shutil.copy(source, tmp_path / source.name)
    engine = Engine.load(path, *backend, check_row_norm=False)
    path.write_bytes(b"")
    copied = COPIES[how](engine)
    del engine
    gc.collect()
    other = Engine.load(model_file(dim=DIM, seed=1)[0], "cpu")  # which is given the freed memory
    assert (copied.backend, copied.precision) == backend and copied.fingerprint == checkpoint.fingerprint
    np.testing.assert_array_equal(copied.aggregate([ROWS], role="probe").vectors, expected.vectors)
    assert other.fingerprint != copied.fingerprint


@pytest.mark.parametrize("pool", ["spawn", "joblib"])
@pytest.mark.slow
def test_an_engine_in_other_processes(model, pool):
    engine, checkpoint = model
    call = partial(engine.aggregate, [ROWS], role="probe")
    if pool == "joblib":  # with max_nbytes=0 it passes the weights as read-only mapped files
        [result] = joblib.Parallel(2, max_nbytes=0)([joblib.delayed(call)()])
    else:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as workers:
            result = workers.submit(call).result()
    assert_matches_oracle(result, checkpoint, [ROWS], "probe")


def test_what_holds_an_address_or_a_connection_cant_be_copied():
    for held, reason in ((Program(DIM), "addresses"), (Client(), "make one in each process")):
        for duplicate in (copy.deepcopy, pickle.dumps):
            with pytest.raises(TypeError, match=reason):
                duplicate(held)


def masked(rows, where):
    array = np.ma.masked_array(rows)
    array[where] = np.ma.masked
    return array


@pytest.mark.parametrize(
    "call",
    [
        {"templates": [ROWS, masked(ROWS, 2)]},
        {"templates": [ROWS, list(masked(ROWS, (2, 3)))]},
        {"templates": masked(np.stack([ROWS, ROWS]), (1, 2))},
        {"templates": masked(ROWS, (2, 0)), "lengths": [2, 4]},
    ],
    ids=["list", "list of rows", "padded", "packed"],
)
def test_masked_values_are_refused(model, call):
    for function in (partial(model[0].aggregate, role="probe"), statistics):
        with pytest.raises(TemplateError, match="template 1 has masked values") as raised:
            function(**call)
        assert raised.value.cause == Cause.TYPE


def test_a_mask_that_hides_no_row_is_harmless(model):
    engine, checkpoint = model
    padded = masked(np.stack([ROWS, ROWS]), (1, slice(4, None)))
    assert_matches_oracle(engine.aggregate(padded, lengths=[6, 4], role=0), checkpoint, [ROWS, ROWS[:4]], "probe")
    assert_matches_oracle(engine.aggregate([np.ma.masked_invalid(ROWS)], role=0), checkpoint, [ROWS], "probe")
    with pytest.raises(InputError, match="lengths has masked values"):
        engine.aggregate(padded, lengths=masked([6, 4], 1), role=0)


def test_gradients_are_never_dropped_silently(model):
    engine, checkpoint = model
    rows = torch.tensor(ROWS, requires_grad=True)
    for templates in ([rows], rows[None], [list(rows)]):
        with pytest.raises(InputError, match=r"require grad.*detach"):
            statistics(templates)
        assert_matches_oracle(engine.aggregate(templates, role="probe"), checkpoint, [ROWS], "probe")
    assert model_statistics(rows)["var"].requires_grad
    assert model_statistics(rows[None])["var"].requires_grad
    with torch.no_grad():
        assert_statistics_match(statistics([rows]), [ROWS])


@pytest.mark.slow
def test_under_torch_compile(model):
    engine, checkpoint = model

    @torch.compile(backend="eager")
    def compiled(rows):
        return torch.as_tensor(statistics([rows * 2])) + 0, engine.aggregate([rows * 2], role="probe")

    for length in range(1, 7):
        six, result = compiled(torch.tensor(ROWS[:length]))
        assert_statistics_match(six, [ROWS[:length] * 2])
        assert_matches_oracle(result, checkpoint, [ROWS[:length] * 2], "probe")


def test_data_frames(model):
    engine, checkpoint = model
    frame, halves = pandas.DataFrame(ROWS), [ROWS[:2], ROWS[2:]]
    lengths, roles = pandas.Series([2, 4], [7, 3]), pandas.Series(["probe", "gallery"], [7, 3])
    for call in ({"templates": frame, "lengths": lengths}, {"templates": [frame[:2], frame[2:].astype("Float32")]}):
        assert_matches_oracle(engine.aggregate(**call, role=roles), checkpoint, halves, list(roles))
    assert_matches_oracle(engine.aggregate(pandas.Series(halves), role=0), checkpoint, halves, "probe")
    assert_matches_oracle(engine.aggregate([pandas.Series(list(ROWS))], role=0), checkpoint, [ROWS], "probe")
    with pytest.raises(InputError, match="isn't a batch"):
        engine.aggregate(frame, role="probe")
    with pytest.raises(InputError, match="is object, but rows must be"):
        engine.aggregate(frame.assign(name="ada"), lengths=[6], role="probe")


@pytest.mark.parametrize(
    "tensor", [torch.tensor(ROWS).to_sparse(), torch.empty(6, DIM, device="meta")], ids=["sparse", "meta"]
)
def test_tensors_with_no_dense_values_are_refused(model, tensor):
    with pytest.raises(TemplateError, match="isn't a dense array"):
        model[0].aggregate([tensor], role="probe")


def test_the_torch_model_takes_role_codes_and_names_mistakes(model):
    network, rows = CoNAN.from_checkpoint(model[1]), torch.tensor(ROWS)
    for code, role in enumerate(("probe", "gallery")):
        assert torch.equal(network(rows, code)[0], network(rows.double(), role)[0])
    for arguments, cause in (
        ((rows, 2), Cause.ROLE),
        ((masked(ROWS, 1), 0), Cause.TYPE),
        ((rows.to(torch.int8), 0), Cause.TYPE),
        ((rows[None, None], 0), Cause.DIMENSION),
        ((rows[:0], 0), Cause.NO_ROWS),
    ):
        with pytest.raises(TemplateError) as raised:
            network(*arguments)
        assert raised.value.cause == cause
