"""Tensors through CUDA shared memory. Without a GPU, CPU tensors and a region of the host stand in for CUDA's."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from conan_engine import Client
from conan_engine.client.cuda_region import CudaRegion
from conan_engine.client.region import HostRegion
from conan_engine.templates import Templates
from conan_export.serving import serve
from helpers import cases
from helpers.clients import some_templates
from helpers.servers import SMALL
from helpers.support import assert_matches_oracle

torch = pytest.importorskip("torch")


def check_layouts(client, checkpoint, device, dtype):
    templates = [rows.astype(dtype) for rows in some_templates(1500, 2, 2000)]
    lengths = list(map(len, templates))
    listed = [torch.tensor(rows, device=device) for rows in templates]
    padded = torch.tensor(cases.pad(templates)[0].astype(dtype), device=device)
    for source, given in ((listed, None), (torch.cat(listed), lengths), (padded, lengths)):
        assert_matches_oracle(client.aggregate(source, lengths=given, role="probe"), checkpoint, templates, "probe")


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Makes the client treat CPU tensors as it does CUDA tensors."""
    read = Templates.read

    def read_as_tensors(templates, *arguments, **options):
        checked = read(templates, *arguments, **options)
        is_tensor = len(templates) and torch.is_tensor(
            templates[0]
        )  # the supervisor's self-test, in this process, isn't
        return replace(checked, source=templates, device=torch.device("cpu")) if is_tensor else checked

    monkeypatch.setattr(Templates, "read", read_as_tensors)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_tensors_are_written_into_the_region_of_their_device(spare, wire, cpu_as_gpu, monkeypatch, dtype):
    regions = []

    @contextmanager
    def create(_):
        with HostRegion.create() as region:
            region._memory = torch.from_numpy(region._memory)
            regions.append(region)
            yield region

    monkeypatch.setattr(CudaRegion, "create", create)
    line = wire(spare.url("grpc"))
    with Client(line.url, model="d128") as client:
        check_layouts(client, spare.checkpoints["d128"], "cpu", dtype)
        assert len(line.sent) < 20_000 and len(regions) == 1 and not regions[0]._memory.any()


@pytest.mark.parametrize("model", ["d128", "padded"])
def test_tensors_go_through_the_host_if_their_memory_cannot_be_shared(spare, protocol, cpu_as_gpu, model):
    with spare.client(protocol, model) as client:
        check_layouts(client, spare.checkpoints["d128"], "cpu", np.float32)


@pytest.mark.gpu
@pytest.mark.server
@pytest.mark.parametrize("backend", ["cuda", "cpu"])
def test_cuda_tensors_reach_the_model_through_cuda_shared_memory(model_file, wire, protocol, backend):
    path, checkpoint = model_file(**SMALL)
    with serve(path, backend=backend, shared_memory=True) as server:
        line = wire(getattr(server, f"{protocol}_url"))
        with Client(line.url) as client, torch.cuda.stream(torch.cuda.Stream()):
            for dtype in (np.float16, np.float32, np.float64):
                check_layouts(client, checkpoint, "cuda", dtype)
            (staging,) = client._core.replicas[0]._shared_memory._gpus.values()
            assert isinstance(staging.region, CudaRegion) and len(line.sent) < 50_000
