"""What only a real GPU shows. `test_engine` and `test_refusals` hold the backend to the oracle there too."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton

from conan_engine import Engine, InputError, statistics
from conan_kernels.cuda.aot import compile_statistics
from helpers import cases
from helpers.support import alternating_roles, assert_statistics_match, faces, hard_templates

pytestmark = pytest.mark.gpu

SHORT = "around short tiles"


def on_gpu(templates):
    return [torch.tensor(rows, device="cuda") for rows in templates]


@pytest.fixture
def model(model_file):
    path, checkpoint = model_file(dim=128)
    return cases.engine_for(path, "cuda", "fp32"), checkpoint


@pytest.mark.parametrize("name", cases.CASES)
def test_statistics(name):
    templates, _ = cases.case(name, 512 if name == "real rows" else 128)
    found = statistics(on_gpu(templates))
    assert found.is_cuda
    assert_statistics_match(found, templates)


def test_statistics_of_long_templates_of_hard_values():
    rng = np.random.default_rng(0)
    templates = [rows for length in (1024, 3000, 33_000) for rows in hard_templates(rng, length, 128).values()]
    assert_statistics_match(statistics(on_gpu(templates)), templates)


def test_the_longest_template(model_file):
    path, checkpoint = model_file(dim=5, heads=1, hidden=[40])
    templates = [hard_templates(np.random.default_rng(0), 1 << 20, 5)["half precision"]]
    assert_statistics_match(statistics(on_gpu(templates)), templates)
    result = cases.engine_for(path, "cuda", "fp32").aggregate(templates, role="probe")
    cases.assert_answers(result, cases.oracle_answers(checkpoint, templates, ["probe"]), 1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -2e6])
@pytest.mark.parametrize("length", [1, 30, 1000, 3000])
def test_bad_values_are_refused_at_every_length(model, length, value):
    rows = torch.ones(2, length, 128, device="cuda")
    rows[1, length // 2, 77] = value
    for call in (statistics, lambda rows: model[0].aggregate(rows, role="probe")):
        with pytest.raises(ValueError, match="template 1 holds NaN"):
            call(rows)


@pytest.mark.parametrize("name", [SHORT, "around long tiles"])
def test_tensors_stay_on_the_gpu(model, name):
    engine, checkpoint = model
    templates, roles = cases.case(name, 128)
    padded, lengths = cases.pad(templates)
    codes = torch.arange(len(roles), device="cuda") % 2
    for result in (
        engine.aggregate(on_gpu(templates), role=roles),
        engine.aggregate(torch.tensor(padded).cuda(), lengths=torch.tensor(lengths).cuda(), role=codes),
        engine.aggregate(torch.tensor(padded).cuda().double().requires_grad_(), lengths=lengths, role=roles),
        engine.aggregate(torch.cat(on_gpu(templates)), lengths=lengths, role=roles),
    ):
        assert result.vectors.is_cuda and result.weights[0].is_cuda
        cases.assert_answers(result, cases.expected(checkpoint, name), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_pinned_rows_give_what_others_do(model, dtype, monkeypatch):
    rows = torch.tensor(faces(np.random.default_rng(0), 300_000, 128), dtype=dtype)
    for lengths in ([30] * 10_000, [100_000, 200_000]):
        expected = model[0].aggregate(rows, lengths=lengths, role=0)
        with monkeypatch.context() as patch:
            patch.delattr("conan_engine.backends.cuda.inputs._staged")
            result = model[0].aggregate(rows.pin_memory(), lengths=lengths, role=0)
        assert np.linalg.norm(result.vectors - expected.vectors, axis=1).max() <= 1e-5
        assert np.abs(result.weights.packed - expected.weights.packed).max() <= 1e-5


def test_templates_on_two_devices_are_refused(model):
    with pytest.raises(InputError, match="different devices"):
        model[0].aggregate([torch.ones(2, 128), torch.ones(2, 128, device="cuda")], role="probe")


def test_every_batch_size_gives_the_same(model):
    engine, checkpoint = model
    templates, roles = cases.case(SHORT, 128)
    expected = torch.tensor(np.array([vector for vector, _ in cases.expected(checkpoint, SHORT)]), device="cuda")
    templates, rng = on_gpu(templates), np.random.default_rng(0)
    for count in (4097, 1, 3, 2, 9, 133, 65, 1025, 8, 4096, 8192, 20_000):
        chosen = rng.integers(0, len(templates), count).tolist()
        result = engine.aggregate([templates[i] for i in chosen], role=[roles[i] for i in chosen])
        assert (result.vectors - expected[chosen]).norm(dim=1).max() <= 1e-5, count


def test_threads_with_streams_of_their_own_and_two_engines(model, model_file):
    other_path, other = model_file(dim=128, temperature=2.0)
    models = [model, (cases.engine_for(other_path, "cuda", "fp32"), other)]
    templates, roles = cases.case(SHORT, 128)
    answers = [cases.expected(checkpoint, SHORT) for _, checkpoint in models]

    def send(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            for count in np.random.default_rng(seed).integers(1, len(templates), 20):
                # The rows are still being written when the call starts.
                rows = [(tensor * 2).mul_(0.5) for tensor in on_gpu(templates[:count])]
                result = models[seed % 2][0].aggregate(rows, role=roles[:count])
                cases.assert_answers(result, answers[seed % 2][:count], 1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(8)))


def test_torch_settings_change_nothing(model_file, monkeypatch):
    path, checkpoint = model_file(dim=128)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        engine = Engine.load(path)
        cases.check(engine, checkpoint, "5,000 rows")
    assert engine.backend == "cuda"
    cases.check(engine, checkpoint, SHORT)


def test_nothing_compiles_on_a_request(model, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **event: compiled.append(event["repr"]))
    rng = np.random.default_rng(0)
    for lengths in ([1], [16] * 16, [1025], [5000, 1, 70_000], [1500] * 200, [2000, *[3] * 500]):
        templates = [faces(rng, length, 128) for length in lengths]
        for source in (templates, on_gpu(templates)):
            model[0].aggregate(source, role=alternating_roles(len(lengths)))
    assert compiled == []


def test_the_plugin_ptx_runs_as_tensorrt_launches_it():
    """Through the CUDA driver alone: input pointers, then int32 scalars, then output pointers."""
    driver = pytest.importorskip("cuda.bindings.driver")

    def checked(answer):
        assert answer[0] == driver.CUresult.CUDA_SUCCESS
        return answer[-1]

    major, minor = torch.cuda.get_device_capability()
    kernel = compile_statistics(192, 10 * major + minor)
    rng = np.random.default_rng(0)
    templates = [hard_templates(rng, length, 192)["half precision"] for length in (1, 7, 16, 33, 500, 1024)]
    padded, _ = cases.pad(templates, extra=0)
    embeddings, out = torch.tensor(padded).cuda(), torch.full((len(templates), 6, 192), torch.nan, device="cuda")
    lengths = torch.tensor([[-5], [7], [16], [33], [500], [9999]], dtype=torch.int32).cuda()  # the ends get clamped

    module = checked(driver.cuModuleLoadData(kernel.ptx.encode() + b"\0"))
    function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
    values = (embeddings.data_ptr(), lengths.data_ptr(), padded.shape[1], out.data_ptr())
    types = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p)
    grid, block = (len(templates), kernel.programs, 1), (kernel.threads, 1, 1)
    checked(driver.cuLaunchKernel(function, *grid, *block, kernel.shared_bytes, 0, (values, types), 0))
    torch.cuda.synchronize()
    assert_statistics_match(out, templates)
