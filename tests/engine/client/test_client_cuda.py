"""CUDA tensors through GPU memory that the real server's model maps. Without a GPU, files stand in for that memory."""

import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from conan_engine import Cause, Client, DeadlineError, TemplateError
from conan_engine.client.cuda_region import CudaRegion
from conan_engine.protocol import IDLE_SECONDS, MappedRows
from conan_engine.templates import Templates
from conan_export.repository import Layout
from conan_export.serving.server import Timeouts, run_server
from helpers import cases
from helpers.clients import some_templates
from helpers.servers import HELD, SMALL, Fleet, add_model, eventually, holding, stubs_of
from helpers.support import assert_matches_oracle, random_checkpoint
from helpers.traffic import nvidia, triton_inputs

torch = pytest.importorskip("torch")
cuda_memory = pytest.importorskip("conan_engine.cuda_memory")

pytestmark = pytest.mark.server
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)
needs_gpu = pytest.mark.parametrize("served", [ON_GPU], indirect=True)
MAX_BATCH = 2048


@pytest.fixture(scope="module", params=["cpu", ON_GPU])
def served(request, tmp_path_factory):
    """A server whose model `conan` maps regions on `served.device`, and whose `on-cpu` and `padded` don't."""
    repository, checkpoint, device = tmp_path_factory.mktemp("cuda"), random_checkpoint(**SMALL), request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    code = "faulty.py" if device == "cuda" else "cpu_as_gpu.py"
    add_model(repository, "conan", checkpoint, code=code, backend=device, layout=Layout(max_batch=MAX_BATCH))
    add_model(repository, "on-cpu", checkpoint)
    add_model(repository, "padded", checkpoint, padded=True)
    with run_server(repository, shared_memory=True, timeouts=Timeouts(hang=600)) as server:
        fleet = Fleet(server, repository, {})
        fleet.device, fleet.checkpoint = device, checkpoint
        yield fleet


def cpu_as_gpu(monkeypatch):
    """Makes the client treat CPU tensors as it does CUDA tensors."""
    read, stream = Templates.read, SimpleNamespace(synchronize=lambda: None)

    def read_as_tensors(templates, *arguments, **options):
        checked = read(templates, *arguments, **options)
        is_tensor = len(templates) and torch.is_tensor(templates[0])
        return replace(checked, source=templates, device=torch.device("cpu")) if is_tensor else checked

    def allocate(size, _):
        path = f"/proc/{os.getpid()}/fd/{(descriptor := os.memfd_create('region'))}"
        weakref.finalize(memory := np.memmap(path, mode="w+", shape=size), os.close, descriptor)
        return torch.from_numpy(memory), path.encode().ljust(64)

    monkeypatch.setattr(Templates, "read", read_as_tensors)
    monkeypatch.setattr(cuda_memory, "allocate", allocate)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda _: stream)


@pytest.fixture(autouse=True)
def regions(served, monkeypatch):
    """Every region that the test's clients allocate, which this list keeps from being freed."""
    if served.device == "cpu":
        cpu_as_gpu(monkeypatch)
    made, create = [], CudaRegion.__init__
    monkeypatch.setattr(CudaRegion, "__init__", lambda one, *given: create(one, *given) or made.append(one))
    return made


def tensors(served, templates):
    return [torch.tensor(rows, device=served.device) for rows in templates]


def is_wiped(region):
    region.stream.synchronize()
    return not region.memory.any()


@pytest.fixture(autouse=True)
def fallbacks(caplog):
    """fallbacks() gives the number of calls that went through the host. A test that has any must ask."""
    caplog.set_level("INFO", "conan_engine.client.core")
    asked = []

    def found():
        return [one.message for one in caplog.get_records("call") if "through the host" in one.message]

    yield lambda: asked.append(True) or len(found())
    assert asked or not found(), found()


def check(client, served, templates):
    result = client.aggregate(tensors(served, templates), role="probe")
    assert_matches_oracle(result, served.checkpoint, templates, "probe")


def check_layouts(client, served, dtype, lengths=(1500, 2, 2000)):
    templates = [rows.astype(dtype) for rows in some_templates(*lengths)]
    listed, (padded,) = tensors(served, templates), tensors(served, [cases.pad(templates)[0].astype(dtype)])
    transposed = torch.cat(listed).T.contiguous().T
    for source, given in ((listed, None), (torch.cat(listed), lengths), (transposed, lengths), (padded, lengths)):
        result = client.aggregate(source, lengths=given, role="probe")
        assert_matches_oracle(result, served.checkpoint, templates, "probe")


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rows_bypass_the_socket_and_leave_nothing(served, protocol, connect, wire, regions, dtype):
    line = wire(served.url(protocol))
    client = connect(line.url, "conan")
    check_layouts(client, served, dtype)
    check_layouts(client, served, dtype, (1700, 1700))
    assert len(line.sent) < 20_000 and len(regions) == 1 and is_wiped(regions[0])


def test_outputs_that_are_larger_than_their_rows_fit(served, regions):
    rows = some_templates(2 * MAX_BATCH + 5)[0].astype(np.float16)
    with served.client("grpc") as client:
        expected = client.aggregate(rows[:, None], role="probe")
        result = client.aggregate(*tensors(served, [rows[:, None]]), role="probe")
        unweighted = client.aggregate(*tensors(served, [rows[:, None]]), role="probe", weights=False)
    assert regions and np.array_equal(result.weights.packed, np.ones(len(rows))) and unweighted.weights.packed is None
    for one in (result, unweighted):
        assert np.linalg.norm(one.vectors - expected.vectors, axis=1).max() <= 1e-5


def test_a_bad_template_is_refused_alone(served):
    templates = some_templates(1000, 30, 1000, 4)
    templates[1][7, 3], templates[3][2] = np.nan, 0
    with served.client("grpc") as client:
        with pytest.raises(TemplateError, match="template 1"):
            client.aggregate(tensors(served, templates), role="probe")
        result = client.aggregate(tensors(served, templates), role="probe", strict=False)
        expected = client.aggregate(templates, role="probe", strict=False)
    assert result.status.tolist() == [0, Cause.MAGNITUDE, 0, Cause.ZERO_ROW] and not result.vectors[1::2].any()
    assert np.abs(result.vectors - expected.vectors).max() <= 1e-5
    assert np.abs(result.weights.packed - expected.weights.packed).max() <= 1e-5


def test_threads_get_their_own_answers_and_a_region_each(served, regions):
    calls = [some_templates(600 + 100 * (seed % 9), 500, seed=seed) for seed in range(24)]
    with served.client("grpc") as client, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda templates: check(client, served, templates), calls))
    assert 1 <= len(regions) <= 4 and all(map(is_wiped, regions))


def test_a_region_isnt_used_again_while_the_model_may_write_into_it(served, protocol, regions):
    held = some_templates(2000)
    held[0][0, 0] = HELD
    with served.client(protocol, timeout=2, retry_for=0) as client:
        with holding(served, "conan"), pytest.raises(DeadlineError):
            client.aggregate(tensors(served, held), role="probe")
        check(client, served, some_templates(2000, seed=1))
        check(client, served, some_templates(2000, seed=2))
    assert len(regions) == 2 and all(map(is_wiped, regions))


@pytest.mark.parametrize(("model", "offers"), [("on-cpu", 1), ("padded", 0)])
def test_tensors_go_through_the_host_to_a_model_that_cant_map_them(served, protocol, regions, fallbacks, model, offers):
    with served.client(protocol, model) as client:
        check_layouts(client, served, np.float32)
    assert len(regions) == fallbacks() == offers and all(map(is_wiped, regions))


def test_tensors_go_through_the_host_if_their_gpu_is_full(served, monkeypatch, fallbacks):
    def fail(*_):
        raise OSError("cudaErrorMemoryAllocation")

    monkeypatch.setattr(cuda_memory, "allocate", fail)
    with served.client("grpc") as client:
        check_layouts(client, served, np.float32)
    assert fallbacks() == 4


def test_requests_on_the_gpu_and_on_the_host_may_share_a_batch(served):
    calls = [some_templates(*([1100] if seed % 4 == 0 else [3, 5]), seed=seed) for seed in range(16)]
    held = [np.full((1, 128), HELD, np.float32)]
    with served.client("grpc", batching=False) as client, ThreadPoolExecutor(17) as pool:
        with holding(served, "conan") as wait:
            pool.submit(client.aggregate, held, role="probe")
            wait()
            checks = [pool.submit(check, client, served, templates) for templates in calls]
            eventually(lambda: len(client._core.replicas[0].in_flight) == 17)
        assert [one.result() for one in checks] == [None] * 16


def test_the_model_maps_only_a_region_whose_name_it_is_told(served):
    def send(location, lengths=(4,)):
        columns = {"packed_lengths": np.int32([lengths]), "packed_roles": np.int32([[0] * len(lengths)])}
        return served.send("grpc", "conan", columns, parameters={"mapped_rows": str(location)})

    region = CudaRegion(1 << 20, torch.empty(0, device=served.device).device)
    region.memory.view(torch.float32)[:] = 1
    is_wiped(region)  # which waits for the GPU
    name, offset, holder = region.location
    rows, fitting = MappedRows(name, holder, offset, 4, 128, "float32"), region.size // 512
    assert not send(rows).as_numpy("packed_status").any()
    changes = [{"region": name + "0"}, {"holder": "cuda:00"}]
    changes += [{"offset": 0}, {"offset": 257}, {"offset": 1 << 70}, {"rows": fitting + 1}, {"rows": 1 << 70, "dim": 0}]
    for change in changes:
        with pytest.raises(InferenceServerException, match="can't map those rows"):
            send(rows._replace(**change))
    with pytest.raises(InferenceServerException, match="no room for the outputs"):
        send(rows._replace(offset=offset + region.size - 4 * 512), [1] * 4)
    assert not send(rows._replace(offset=1024)).as_numpy("packed_status").any()


@needs_gpu
def test_rows_that_another_stream_is_still_writing_are_awaited(served):
    (rows,) = templates = some_templates(3000)
    with served.client("grpc") as client, torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        source, late = torch.tensor(rows, device="cuda"), torch.ones(rows.shape, device="cuda")
        for _ in range(2):
            torch.cuda._sleep(1 << 28)
            result = client.aggregate([late.copy_(source)], role="probe")
            assert_matches_oracle(result, served.checkpoint, templates, "probe")
            late.fill_(1)


KILLED_CLIENT = """
import sys, torch, conan_engine
client, rows = conan_engine.Client(sys.argv[1]), torch.randn(8192, 128, 128, device="cuda")
while True:
    print(client.aggregate(rows, role="probe").status.any(), flush=True)
"""


@needs_gpu
def test_a_killed_client_harms_nobody(served):
    stubs, line = stubs_of(served.server), [sys.executable, "-c", KILLED_CLIENT, served.url("grpc")]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as killed, served.client("grpc") as client:
        try:
            assert [killed.stdout.readline() for _ in range(20)] == ["False\n"] * 20
        finally:
            killed.kill()
        for seed in range(20):
            check(client, served, some_templates(2000, seed=seed))
        time.sleep(IDLE_SECONDS + 2)  # the model unmaps every region meanwhile
        check(client, served, some_templates(2000))
    assert stubs_of(served.server) == stubs


@needs_gpu
@pytest.mark.parametrize("delay", [None, 0])
def test_regions_grow_and_are_replaced(served, regions, monkeypatch, delay):
    """With no delay, a region is freed while the model has it mapped, as after a request that came very late."""
    if delay is not None:
        monkeypatch.setattr(cuda_memory, "_FREE_AFTER_SECONDS", delay)
    for _ in range(4):
        with served.client("grpc") as client:
            for length in (1100, 9000, 20_000):
                check(client, served, some_templates(length))
                regions.clear()


@needs_gpu
def test_host_rows_in_a_region_that_the_model_has_pinned(served, protocol):
    with served.client(protocol) as client:
        for seed, dtype in enumerate((np.float32, np.float16, np.float32)):
            templates = [rows.astype(dtype) for rows in some_templates(9000, 3, 9000, 9000, seed=seed)]
            assert_matches_oracle(client.aggregate(templates, role="probe"), served.checkpoint, templates, "probe")
    assert not any("can't be pinned" in line for line in served.server.process.log)


@needs_gpu
def test_nvidias_client_can_use_tritons_own_cuda_shared_memory(served):
    from tritonclient.utils import cuda_shared_memory as shared

    (rows,), grpc = some_templates(20_000), nvidia("grpc")
    handle = shared.create_shared_memory_region("raw", rows.nbytes, 0)
    shared.set_shared_memory_region(handle, [rows])
    embeddings = grpc.InferInput("embeddings", [1, *rows.shape], "FP32").set_shared_memory("raw", rows.nbytes)
    columns = triton_inputs("grpc", lengths=np.int32([[len(rows)]]), role=np.int32([[0]]))
    with served.raw("grpc") as raw, Client(served.url("grpc")) as client:
        raw.register_cuda_shared_memory("raw", shared.get_raw_handle(handle), 0, rows.nbytes)
        vectors = raw.infer("conan", [embeddings, *columns]).as_numpy("vectors")
        raw.unregister_cuda_shared_memory("raw")
        assert np.linalg.norm(vectors - client.aggregate([rows], role="probe").vectors) <= 1e-5
    shared.destroy_shared_memory_region(handle)


def test_a_handle_that_is_none_is_refused(served):
    columns = {"packed_lengths": np.int32([[4]]), "packed_roles": np.int32([[0]])}
    rows = MappedRows("conan-client-0", "cuda:" + b"/no".ljust(64).hex(), 256, 4, 128, "float32")
    with pytest.raises(InferenceServerException, match="can't map those rows"):
        served.send("grpc", "conan", columns, parameters={"mapped_rows": str(rows)})
    with served.client("grpc") as client:
        check(client, served, some_templates(2000))
