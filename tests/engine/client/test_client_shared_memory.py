"""Shared memory with the real server: right answers, and no embedding left behind or shown to anyone else."""

import gc
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from conan_engine import Cause, Client, DeadlineError, InputError, TemplateError
from conan_engine.client import region
from conan_engine.protocol import MappedRows
from helpers.clients import several_requests, some_templates
from helpers.servers import SLOW, eventually, stubs_of
from helpers.support import assert_matches_oracle

LARGE = some_templates(4096)


def registered(spare, pid=None):
    with spare.raw("grpc") as raw:
        return [name for name in raw.get_system_shared_memory_status().regions if f"-{pid or os.getpid()}-" in name]


def held_open(process, name):
    """The region as one of our own processes holds it, although it has no name any more."""
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if name in str(link.readlink()):
                return link.open("rb")
    return None


def cleaners(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        try:
            found += [child] if any(part.endswith("region_cleaner.py") for part in child.cmdline()) else []
        except psutil.NoSuchProcess:
            continue
    return found


def check(client, checkpoint, templates):
    assert_matches_oracle(client.aggregate(templates, role="probe"), checkpoint, templates, "probe")


@pytest.fixture(params=["mapped by the model", "passed on by Triton", "padded"])
def model(request, monkeypatch):
    """The name of a model of `spare`, which gets its rows by each route in turn."""
    if request.param == "passed on by Triton":  # as when the server is in another PID namespace
        monkeypatch.setattr(MappedRows, "__str__", lambda rows: " ".join(map(str, rows._replace(holder="0/fd/0"))))
    return "padded" if request.param == "padded" else "d128"


def test_rows_bypass_the_socket_and_leave_nothing(spare, protocol, connect, wire, model):
    line = wire(spare.url(protocol))
    client = connect(line.url, model)
    check(client, spare.checkpoints["d128"], LARGE)
    check(client, spare.checkpoints["d128"], several_requests())
    with pytest.raises(TemplateError, match="template 1"):
        client.aggregate([LARGE[0], LARGE[0] * np.inf], role="probe")
    assert len(line.sent) < 200_000
    (name,), (cleaner,) = registered(spare), cleaners()
    assert not Path("/dev/shm", name).exists()
    with held_open(cleaner, name) as memory:
        assert stat.S_IMODE(os.fstat(memory.fileno()).st_mode) == 0o600
        eventually(lambda: not np.frombuffer(os.pread(memory.fileno(), region.REGION_BYTES, 0), np.uint8).any())
        client.close()
        assert os.fstat(memory.fileno()).st_blocks == 0
    assert not registered(spare) and not cleaners()


def test_the_largest_requests_of_one_call_all_fit_the_region(spare, wire):
    lengths = np.random.default_rng(0).integers(500, 1000, 400)  # 150 MiB, in requests that differ a little in size
    rows, line = np.resize(LARGE[0], (lengths.sum(), 128)), wire(spare.url("grpc"))
    with Client(line.url, model="d128") as client:
        check(client, spare.checkpoints["d128"], LARGE)
        vectors = client.aggregate(rows, lengths=lengths, role="probe").vectors
    assert len(line.sent) < 4 << 20
    with spare.client("http", "d128", shared_memory=False) as client:
        np.testing.assert_array_equal(vectors, client.aggregate(rows, lengths=lengths, role="probe").vectors)


def test_threads_that_need_more_than_the_region_get_their_own_answers(spare):
    calls = [some_templates(18_000 + 100 * i, seed=i) for i in range(8)]
    with spare.client("grpc", "d128", shared_memory=False) as client:
        expected = [client.aggregate(call, role="probe").vectors for call in calls]
        assert not cleaners()
    with spare.client("grpc", "d128") as client, ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda call: client.aggregate(call, role="probe").vectors, calls * 2))
    np.testing.assert_allclose(found, expected * 2, atol=1e-5)


def test_a_server_that_forbids_it_is_sent_the_rows(fleet, protocol):
    with fleet.client(protocol, "d128") as client:
        check(client, fleet.checkpoints["d128"], LARGE)
        assert not cleaners()


def test_a_server_that_sees_other_memory_is_sent_the_rows(spare, monkeypatch, tmp_path):
    monkeypatch.setattr(region, "_FOLDER", tmp_path)  # as with a tunnel, or a container
    with spare.client("grpc", "d128") as client:
        check(client, spare.checkpoints["d128"], LARGE)
        assert not cleaners() and not list(tmp_path.iterdir())


@pytest.mark.parametrize("loss", ["the server forgets", "the cleaner dies"])
def test_a_lost_region_is_replaced(spare, protocol, loss):
    with spare.client(protocol, "padded") as client, spare.raw("grpc") as raw:
        client.aggregate(LARGE, role="probe")
        (old,), (cleaner,) = registered(spare), cleaners()
        if loss == "the server forgets":  # as after a restart
            raw.unregister_system_shared_memory(old)
        else:
            cleaner.kill()
            eventually(lambda: cleaner.status() == psutil.STATUS_ZOMBIE)
        for _ in range(2):
            check(client, spare.checkpoints["d128"], LARGE)
        assert len(registered(spare)) == 1 and old not in registered(spare)


def test_closing_while_the_server_still_holds_a_request_harms_nobody(spare):
    slow = [LARGE[0].copy()]
    slow[0][0, 0] = SLOW
    with spare.client("grpc", "faulty", timeout=0.3) as client:
        for _ in range(2):  # the second waits in the queue
            with pytest.raises(DeadlineError):
                client.aggregate(slow, role="probe")
    with spare.client("grpc", "faulty") as client:
        check(client, spare.checkpoints["faulty"], LARGE)


def test_a_client_that_is_never_closed_takes_its_region_with_it(spare):
    Client(spare.url("grpc"), model="d128").aggregate(LARGE, role="probe")
    gc.collect()
    assert not cleaners()
    with spare.client("grpc", "d128") as client:
        client.aggregate(LARGE, role="probe")
    assert not registered(spare)


def test_a_killed_client_leaves_no_embedding(spare):
    # It stops itself with rows in the region, while a forked child holds all its pipes open.
    script = f"""
import os, sys, numpy, conan_engine
from conan_engine.client.http import HttpTransport
async def stall(*_):
    if not os.fork():
        os.setsid()
        print(flush=True)
    sys.stdin.read()
    os._exit(0)
HttpTransport.infer = stall
conan_engine.Client({spare.url("http")!r}, model="d128").aggregate([numpy.ones((4096, 128))], role="probe")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes, start_new_session=True) as client:
        assert client.stdout.readline()
        (name,), (cleaner,) = registered(spare, client.pid), cleaners(client.pid)
        with held_open(cleaner, name) as memory:
            assert os.pread(memory.fileno(), 4, 0) == np.float32(1).tobytes()
            os.killpg(client.pid, signal.SIGKILL)
            eventually(lambda: os.fstat(memory.fileno()).st_blocks == 0)
            assert not any(os.pread(memory.fileno(), 4096, 0))
    with spare.client("grpc", "d128") as another:
        another.aggregate(LARGE, role="probe")
    assert not registered(spare, client.pid) and not Path("/dev/shm", name).exists()


@pytest.mark.parametrize("dtype", [np.float32, "float16"])
def test_a_buffer_is_read_in_place_and_lives_as_long_as_its_rows(spare, protocol, connect, wire, dtype):
    line, checkpoint = wire(spare.url(protocol)), spare.checkpoints["d128"]
    client, templates = connect(line.url), [rows.astype(dtype) for rows in some_templates(1500, 2, 2000)]
    buffer = client.buffer(4000, dtype)
    assert (buffer.shape, buffer.dtype, buffer.any()) == ((4000, 128), dtype, False)
    rows = np.concatenate(templates, out=buffer[7:3509])
    del buffer
    assert_matches_oracle(client.aggregate(rows, lengths=[1500, 2, 2000], role="probe"), checkpoint, templates, "probe")
    check(client, checkpoint, [rows[1502:]])
    (name,), (cleaner,) = registered(spare), cleaners()  # no second region, into which rows would be copied
    assert len(line.sent) < 20_000 and not Path("/dev/shm", name).exists()
    with held_open(cleaner, name) as memory:
        client.close()
        assert not registered(spare) and (rows == np.concatenate(templates)).all()
        del rows
        eventually(lambda: gc.collect() is None or os.fstat(memory.fileno()).st_blocks == 0)
    eventually(lambda: not cleaners())


def test_a_buffer_that_the_server_has_lost_keeps_its_rows(spare, protocol, model):
    with spare.client(protocol, model) as client, spare.raw("grpc") as raw:
        buffer = client.buffer(4096)
        buffer[:] = LARGE[0]
        raw.unregister_system_shared_memory(*registered(spare))  # as after a restart
        for _ in range(2):
            assert_matches_oracle(client.aggregate([buffer], role=0), spare.checkpoints["d128"], LARGE, "probe")


def test_dropped_buffers_leave_nothing_in_the_server(spare):
    with spare.client("grpc", "d128") as client:
        for _ in range(3):
            client.buffer(10)
        assert len(registered(spare)) == 1 and not cleaners()
    assert not registered(spare)


def test_without_shared_memory_a_buffer_is_an_ordinary_array(fleet, connect):
    client = connect(fleet.url("grpc"))
    buffer = client.buffer(4096)
    buffer[:] = LARGE[0]
    check(client, fleet.checkpoints["d128"], [buffer])
    assert not cleaners()
    for arguments in ([0], [2.5], [True], [4, np.float64], [4, "int8"]):
        with pytest.raises(InputError, match="buffer"):
            client.buffer(*arguments)


def test_a_large_buffer_keeps_its_rows_when_the_server_gives_memory_back(spare):
    with spare.client("grpc", "faulty") as client:
        client._core.replicas[0].limits = replace(client.limits, max_rows=70_000)  # so that it sends 36 MB at once
        buffer = client.buffer(70_000)
        buffer[:] = 1
        assert client.aggregate([buffer], role="probe", strict=False).status == [Cause.TOO_LONG] and buffer.all()


def test_the_model_maps_only_a_region_that_it_is_allowed_to(fleet, spare, tmp_path):
    def send(server, location):
        columns = {"packed_lengths": np.int32([[4]]), "packed_roles": np.int32([[0]])}
        return server.send("grpc", "d128", columns, parameters={"mapped_rows": str(location)})

    (tmp_path / "other").write_bytes(LARGE[0].tobytes())
    with region.HostRegion.create(1 << 20) as created:
        memory = created.as_buffer().view(np.float32).reshape(-1, 128)
    memory[:4] = LARGE[0][:4]
    name, offset, holder = created.locate(memory)
    rows = MappedRows(name, holder, offset, 4, 128, "float32")
    assert not send(spare, rows).as_numpy("packed_status").any()
    with pytest.raises(InferenceServerException, match="may map no shared memory"):
        send(fleet, rows)
    with (tmp_path / "other").open() as other:
        changes = [{"holder": f"{os.getpid()}/fd/{other.fileno()}"}, {"region": name + "0"}, {"holder": "self/fd/0"}]
        changes += [{"offset": 1 << 20}, {"offset": -512}, {"rows": 1 << 70}, {"dtype": "object"}, {"region": "../x"}]
        for change in changes:
            with pytest.raises(InferenceServerException, match="can't map those rows"):
                send(spare, rows._replace(**change))
    with pytest.raises(InferenceServerException, match="dimension 0, not 128"):
        send(spare, rows._replace(rows=2**31 - 1, dim=0))

    def is_mapped():
        return any(name in one.path for stub in stubs_of(spare.server) for one in stub.memory_maps())

    assert is_mapped()
    psutil.Process(int(holder.partition("/")[0])).kill()  # with its cleaner gone, nothing else would free the rows
    eventually(lambda: not is_mapped())
    created.close()


def test_a_buffer_keeps_its_rows_for_the_programs_exit_handlers(spare):
    script = f"""
import atexit
atexit.register(lambda: print(buffer.sum()))
import conan_engine
buffer = conan_engine.Client({spare.url("http")!r}, model="d128").buffer(2)
buffer[:] = 1
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "256.0\n"


def test_a_forked_child_has_its_own_copy_of_a_buffer(spare):
    script = f"""
import os, conan_engine
client = conan_engine.Client({spare.url("http")!r}, model="d128")
written, dropped = client.buffer(2), client.buffer(3)
written[:] = dropped[:] = 1
reader, writer = os.pipe()
if not os.fork():
    os.read(reader, 1)
    print(written.sum(), dropped.sum(), flush=True)
    written[:] = 5
    os._exit(0)
written[:] = 2
del dropped
os.write(writer, b".")
os.wait()
print(written.sum())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("256.0 384.0\n512.0\n", "")
