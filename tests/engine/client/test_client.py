"""`Client` against the real server, over both protocols."""

import cProfile
import os
import platform
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from conan_engine import Cause, Client, Engine, InputError, TemplateError
from conan_engine.client import grpc
from conan_engine.client.call import Wanted, plan_call
from conan_engine.client.pacing import REQUEST_BYTES
from conan_engine.errors import DeadlineError, ServerError
from conan_engine.protocol import Limits
from conan_engine.templates import Templates
from helpers import cases
from helpers.clients import some_templates
from helpers.servers import CRASH, MISSHAPEN, NEWER, REPLACED, RESTLESS, SLOW, unused_port
from helpers.support import alternating_roles, assert_matches_oracle, faces


@pytest.mark.parametrize("name", cases.CASES)
@pytest.mark.parametrize("model", ["d128", "d192", "conan"])
def test_it_agrees_with_the_oracle(fleet, protocol, model, name):
    with fleet.client(protocol, model) as client:
        cases.check(client, fleet.checkpoints[model], name)


@pytest.mark.parametrize("name", cases.CASES)
def test_it_agrees_with_the_oracle_on_a_model_that_has_only_the_padded_signature(fleet, name):
    with fleet.client("grpc", "padded") as client:
        assert not client.limits.packed
        cases.check(client, fleet.checkpoints["padded"], name)


@pytest.mark.parametrize("model", ["d128", "padded"])
def test_padding_and_threads(fleet, protocol, model):
    with fleet.client(protocol, model) as client:
        cases.check_padding(client, fleet.checkpoints[model])
        cases.check_threads(client, fleet.checkpoints[model])


@pytest.mark.parametrize("model", ["d128", "padded"])
def test_weights_can_be_left_out(fleet, protocol, connect, model):
    client, templates = connect(fleet.url(protocol), model), [*some_templates(3, 40), np.ones((0, 128))]
    whole, result = (client.aggregate(templates, role="probe", strict=False, weights=one) for one in (True, False))
    np.testing.assert_array_equal(result.vectors, whole.vectors)
    assert result.status.tolist() == [0, 0, Cause.NO_ROWS] and result.weights.packed is None
    with pytest.raises(InputError, match="weights=True"):
        result.weights[0]
    with pytest.raises(InputError, match="True or False"):
        client.aggregate(templates, role="probe", weights=[0.5, 0.5])


@pytest.mark.parametrize(("dtypes", "width"), [(["f2", "f2"], 2), (["f2", "f4"], 4), (["f4", "f8"], 4)])
def test_rows_travel_unpadded_and_as_float16_only_if_all_are_that(fleet, protocol, wire, dtypes, width):
    line = wire(fleet.url(protocol))
    templates = [rows.astype(dtype) for rows, dtype in zip(some_templates(1, 999), dtypes, strict=True)]
    with Client(line.url, model="d128", shared_memory=False) as client:
        assert_matches_oracle(client.aggregate(templates, role="probe"), fleet.checkpoints["d128"], templates, "probe")
    assert 0 < len(line.sent) - 1000 * 128 * width < 5000


def test_thousands_of_templates_come_back_in_order(fleet, protocol):
    rng = np.random.default_rng(0)
    lengths = np.concatenate([np.ones(1500, int), rng.integers(1, 60, 1500)])
    templates, roles = [faces(rng, n, 128) for n in rng.permutation(lengths)], rng.integers(0, 2, 3000)
    expected = Engine.load(fleet.repository / "d128/1/model.safetensors", "cpu").aggregate(templates, role=roles)
    with fleet.client(protocol, "d128") as client:
        result = client.aggregate(templates, role=roles)
    cases.assert_answers(result, list(zip(expected.vectors, expected.weights, strict=True)), 1e-5)


def test_every_form_of_input(fleet, protocol):
    torch = pytest.importorskip("torch")
    rng, roles = np.random.default_rng(0), alternating_roles(3)
    templates = [faces(rng, n, 128).astype(np.float16).astype(np.float32) for n in (5, 1, 9)]
    forms = [
        ([rows.astype(np.float16) for rows in templates], None),
        ([np.asfortranarray(rows, ">f8") for rows in templates], None),
        ([torch.tensor(rows, requires_grad=True) for rows in templates], None),
        (iter(templates), None),
        (np.concatenate(templates), [5, 1, 9]),
    ]
    with fleet.client(protocol, "d128") as client:
        for form, lengths in forms:
            result = client.aggregate(form, role=roles, lengths=lengths)
            assert_matches_oracle(result, fleet.checkpoints["d128"], templates, roles)


def test_an_empty_list_gives_an_empty_result(fleet, protocol):
    with fleet.client(protocol, "strict") as client:
        result = client.aggregate([], role="probe")
        assert client.limits == Limits(
            dim=128, max_batch=1024, max_rows=1000, ragged=True, row_norm=(0.1, 50.0), packed=True
        )
    assert (result.vectors.shape, len(result.weights)) == ((0, 128), 0)
    assert result.fingerprint == fleet.checkpoints["strict"].fingerprint


@pytest.mark.parametrize("name", cases.SPOILED)
def test_bad_values_are_named_by_the_callers_index(fleet, protocol, name):
    templates, cause = cases.spoiled_batch(name, 128)
    long = faces(np.random.default_rng(0), 1000, 128)  # nine of which split the call into several requests
    with fleet.client(protocol, "strict") as client, pytest.raises(TemplateError) as caught:
        client.aggregate([*[long] * 9, *templates], role="gallery")
    assert (caught.value.template, caught.value.cause) == (11, cause)


@pytest.mark.parametrize("name", cases.MALFORMED)
def test_bad_forms_are_refused(fleet, protocol, name):
    make, cause = cases.MALFORMED[name]
    with fleet.client(protocol, "d128") as client, pytest.raises(TemplateError) as caught:
        client.aggregate(**make(faces(np.random.default_rng(0), 4, 128)))
    assert (caught.value.template, caught.value.cause) == (1, cause)


def test_of_several_bad_templates_the_first_is_named(fleet, protocol):
    rng = np.random.default_rng(0)
    templates = [faces(rng, n, 128).astype(np.float64) for n in (3, 900, 8000, 2, 40, 2)]
    templates[1][0, 0], templates[2][:], templates[3][:] = 1e300, 0, 0
    with fleet.client(protocol, "d128") as client, pytest.raises(TemplateError) as caught:
        client.aggregate(templates, role="probe")
    assert (caught.value.template, caught.value.cause) == (1, Cause.MAGNITUDE)


def test_a_call_holds_little_beyond_its_result(fleet, protocol):
    rows = faces(np.random.default_rng(0), 512, 128)
    templates = np.broadcast_to(rows.astype(np.float16), (800, 512, 128))  # 200 MiB on the wire
    with fleet.client(protocol, "d128") as client:
        tracemalloc.start()
        result = client.aggregate(templates, role="probe")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 64 << 20 and np.ptp(result.vectors, axis=0).max() < 1e-5


def asking_for(fault, *lengths):
    templates = [faces(np.random.default_rng(n), n, 128) for n in lengths]
    for rows in templates:
        rows[0, 0] = fault
    return templates


def test_a_call_starts_again_when_the_model_changes(fleet):
    templates = asking_for(REPLACED, 2, 8192)
    with fleet.client("grpc", "faulty") as client:
        assert_matches_oracle(
            client.aggregate(templates, role="probe"), fleet.checkpoints["faulty"], templates, "probe"
        )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (RESTLESS, "different checkpoints"),
        (CRASH, "failed with OSError"),
        (MISSHAPEN, "doesn't fit the request"),
        (NEWER, "newer client"),
    ],
)
def test_a_faulty_server_gives_an_error_and_no_result(fleet, protocol, fault, words):
    with fleet.client(protocol, "faulty") as client, pytest.raises(ServerError, match=words):
        client.aggregate(asking_for(fault, 2, 8192), role="probe")


def test_a_timeout(fleet, protocol):
    with fleet.client(protocol, "faulty", timeout=0.3) as client, pytest.raises(DeadlineError, match=r"0\.3 s"):
        client.aggregate(asking_for(SLOW, 2), role="probe")


def test_stale_limits_are_read_again(fleet, protocol):
    templates = [faces(np.random.default_rng(0), 1, 128)] * 1100
    with fleet.client(protocol, "d128") as client:
        for stale in (Limits(512, 1024, 100, True, None), Limits(128, 2048, 100, True, None)):
            client._core.replicas[0].limits = stale  # as if another model had been served before
            assert client.aggregate(templates, role="probe").vectors.shape == (1100, 128)


def test_the_wrong_protocol_for_a_port(fleet):
    for url in (f"http://{fleet.url('grpc')}", fleet.url("http").removeprefix("http://")):
        with Client(url, timeout=2, retry_for=0) as client, pytest.raises(ServerError) as failure:
            client.aggregate([], role="probe")
        assert "wrong protocol" in str(failure.value) or not url.startswith("http")  # gRPC's own text varies


def test_a_closed_client(fleet, protocol):
    with fleet.client(protocol) as client:
        client.aggregate([], role="probe")
    with pytest.raises(InputError, match="closed"):
        client.aggregate([], role="probe")


@pytest.mark.parametrize(
    "url", ["", "localhost", "localhost:port", "ftp://localhost:1", "http://", "http://a:b@localhost:1", "[::1", None]
)
def test_a_bad_url(url):
    with pytest.raises(InputError, match="host:port"):
        Client(url)


def test_it_needs_no_extra_and_ignores_proxies(fleet, protocol):
    script = f"""
import sys
for name in ("torch", "numba", "safetensors", "pandas", "onnx", "onnxruntime", "triton"):
    sys.modules[name] = None
import numpy, conan_engine
print(conan_engine.Client({fleet.url(protocol)!r}).aggregate([numpy.ones((2, 512))], role="probe").vectors.shape)
"""
    with unused_port() as holder:
        proxy = f"http://127.0.0.1:{holder.getsockname()[1]}"
        environment = {**os.environ, "http_proxy": proxy, "grpc_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.stdout, done.stderr) == ("(1, 512)\n", "")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it counts on glibc's allocator")
def test_large_grpc_requests_reuse_their_memory(fleet):
    """In a new process, as whatever this one has freed would hide the fault. A request has 1,024 pages."""
    script = f"""
import concurrent.futures, resource, numpy, conan_engine
client = conan_engine.Client({fleet.url("grpc")!r}, shared_memory=False)
rows = numpy.ones((128, 16, 512), numpy.float32)
def faults(calls):
    for _ in range(calls):
        client.aggregate(rows, role="probe")
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
warm, after = concurrent.futures.ThreadPoolExecutor(1).map(faults, [5, 20])
print((after - warm) // 20)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script])) < 256


@given(
    lengths=st.lists(st.integers(1, 40) | st.integers(1, 3000), min_size=1, max_size=30),
    max_batch=st.integers(1, 40),
    ragged=st.booleans(),
)
def test_padded_requests_hold_each_template_once_within_the_limits(lengths, max_batch, ragged):
    limits = Limits(512, max_batch, 3000, ragged, None)
    templates = [np.broadcast_to(np.float32(i + 1), (n, 512)) for i, n in enumerate(lengths)]
    call = plan_call(Templates.read(templates, None, "probe", 512), limits, Wanted())
    assert sorted(i for group in call.parts for i in group.indices) == list(range(len(lengths)))
    for group in call.parts:
        assert len(group.indices) <= max_batch and (ragged or group.width in limits.widths)
        assert call.size(group) <= REQUEST_BYTES or len(group.indices) == 1
        message = service_pb2.ModelInferRequest.FromString(grpc.encode(call.request(group), "conan", "", 1))
        sent = np.frombuffer(message.raw_input_contents[0], np.float32).reshape(message.inputs[0].shape)
        for rows, index, length in zip(
            sent, group.indices, np.frombuffer(message.raw_input_contents[1], np.int32), strict=True
        ):
            assert length == lengths[index] and (rows[:length] == index + 1).all() and not rows[length:].any()


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=12),
    dtype=st.sampled_from(["<f2", "<f4", ">f4", "<f8"]),
    order=st.sampled_from("CF"),
    is_packed=st.booleans(),
    data=st.data(),
)
def test_one_array_is_cut_into_requests_without_its_padding(lengths, dtype, order, is_packed, data):
    mask = np.arange(10) < np.array(lengths)[:, None]
    expected = np.where(mask[..., None], np.arange(1, mask.size * 3 + 1).reshape(-1, 10, 3), 0)
    source = np.array(expected[mask] if is_packed else np.where(mask[..., None], expected, np.nan), dtype, order=order)
    indices = np.array(sorted(data.draw(st.sets(st.sampled_from(range(len(lengths))), min_size=1))))
    used = np.full((len(indices), 12, 3), np.nan, np.float32)
    Templates.read(source, lengths, "probe", 3).padded(indices, 12, used)
    np.testing.assert_array_equal(used, np.pad(expected[indices], [(0, 0), (0, 2), (0, 0)]))


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=12),
    dtype=st.sampled_from(["<f2", ">f2", "<f4", ">f4", "<f8"]),
    order=st.sampled_from("CF"),
    layout=st.sampled_from(["list", "packed", "padded", "full"]),
    max_batch=st.integers(1, 12),
    request_bytes=st.integers(1, 400),
)
def test_packed_requests_hold_the_rows_in_order_within_the_limits(
    lengths, dtype, order, layout, max_batch, request_bytes
):
    lengths = [10] * len(lengths) if layout == "full" else lengths
    mask = np.arange(10) < np.array(lengths)[:, None]
    padded = np.array(np.arange(mask.size * 3).reshape(-1, 10, 3), dtype, order=order)
    listed = [np.array(rows[:length], order=order) for rows, length in zip(padded, lengths, strict=True)]
    source = {"list": listed, "packed": np.array(padded[mask], order=order)}.get(layout, padded)
    roles = np.arange(len(lengths)) % 2
    templates = Templates.read(source, None if layout == "list" else lengths, roles, 3)
    call = plan_call(templates, Limits(3, max_batch, 10, True, None, packed=True), Wanted(), request_bytes)
    sent, written = [], []
    for part in call.parts:
        count = len(call.indices(part))
        assert count <= max_batch and (call.size(part) <= request_bytes or count == 1)
        sent.append(service_pb2.ModelInferRequest.FromString(grpc.encode(call.request(part), "conan", "", 1)))
        written.append(np.empty(call.size(part), np.uint8))
        call.write(part, written[-1])
    rows, sent_lengths, sent_roles = (b"".join(one.raw_input_contents[i] for one in sent) for i in range(3))
    assert rows == b"".join(written) == padded[mask].astype("f2" if dtype == "<f2" else "f4").tobytes()
    assert (sent_lengths, sent_roles) == (np.int32(lengths).tobytes(), np.int32(roles).tobytes())


@pytest.mark.parametrize("shape", [(-1, 128), (-1, 2, 128)])
def test_one_array_takes_no_python_for_each_template(fleet, shape):
    def function_calls(count):
        rows, profile = np.ones((2 * count, 128), np.float32).reshape(shape), cProfile.Profile()
        profile.runcall(client.aggregate, rows, lengths=np.full(count, 2), role=np.zeros(count, int))
        return sum(entry.callcount for entry in profile.getstats())

    with fleet.client("grpc", "d128") as client:
        client.wait_until_ready()
        assert function_calls(1000) < function_calls(10) + 900


def test_queries_give_the_same_replies_over_both_protocols(fleet, protocol):
    with fleet.client(protocol, "d128") as client:
        assert client.query("ModelReady") == [{"ready": True}]
        assert client.query("ModelConfig")[0]["config"]["name"] == "d128"
        assert client.query("ServerMetadata")[0]["name"] == "triton"
        with pytest.raises(InputError, match="ModelReady"):
            client.query("SystemSharedMemoryUnregister")
