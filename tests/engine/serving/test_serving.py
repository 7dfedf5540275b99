"""The served model, through NVIDIA's own client."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from conan_engine import Cause, TemplateError
from conan_engine.protocol import PADDED, read_refusal, refusal_text
from helpers import cases
from helpers.servers import CRASH, GATHERED, PROTOCOLS, stubs_of
from helpers.support import faces

INVALID = {"grpc": "StatusCode.INVALID_ARGUMENT", "http": "400"}


def refusal(fleet, protocol, model, *inputs):
    with pytest.raises(InferenceServerException) as caught:
        fleet.infer(protocol, model, *inputs)
    assert caught.value.status() == INVALID[protocol]
    message = caught.value.message()
    unexplained = re.sub(r"the norm is \S+, and the range is 0.1 to 50", "", message)
    assert "/" not in message and not re.search(r"\d\.\d", unexplained), "no path, and no value of a row"
    return message


def assert_right(answer, checkpoint, templates, roles):
    vectors, weights = answer.as_numpy("vectors"), answer.as_numpy("weights")
    for i, (vector, expected) in enumerate(cases.oracle_answers(checkpoint, templates, roles)):
        assert np.linalg.norm(vectors[i] - vector) <= 1e-5
        assert np.abs(weights[i, : len(expected)] - expected).max() <= 1e-5
        assert not weights[i, len(expected) :].any()
    assert answer.as_numpy("status").tolist() == [[0]] * len(templates)
    assert answer.as_numpy("fingerprint").tolist() == [[checkpoint.fingerprint]] * len(templates)


def test_the_signature(fleet):
    with fleet.raw("http") as client:
        metadata = client.get_model_metadata("conan")
    for found, ports in ((metadata["inputs"], PADDED.inputs), (metadata["outputs"], PADDED.outputs)):
        expected = [{"name": p.name, "datatype": p.datatype, "shape": [*p.full_shape(-1, -1, 512)]} for p in ports]
        assert found[: len(ports)] == expected


@pytest.mark.parametrize("fill", [np.nan, np.inf, 3e38])
def test_padding_is_ignored(fleet, protocol, fill):
    templates, roles = cases.case("1, 2 and 3 rows", 512)
    answer = fleet.infer(protocol, "conan", *cases.pad(templates, fill), [0, 1] * 3)
    assert answer.as_numpy("weights").shape == (6, 6)
    assert_right(answer, fleet.checkpoints["conan"], templates, roles)


@pytest.mark.parametrize("name", cases.SPOILED)
def test_bad_values_are_refused(fleet, protocol, name):
    templates, cause = cases.spoiled_batch(name, 128)
    message = refusal(fleet, protocol, "strict", *cases.pad(templates), [1] * 4)
    assert message.partition(": the norm is")[0] == f"{cause.name}: {TemplateError(2, cause)}"


@pytest.mark.parametrize(
    ("width", "lengths", "roles", "index", "cause"),
    [
        (0, [0, 0], [0, 0], 0, Cause.NO_ROWS),
        (0, [1, 1], [0, 0], 0, Cause.NO_ROWS),
        (4, [4, 0], [0, 0], 1, Cause.LENGTH),
        (4, [4, 5], [0, 0], 1, Cause.LENGTH),
        (4, [-(2**31), 2**31 - 1], [0, 0], 0, Cause.LENGTH),
        (4, [4, 4], [1, 2], 1, Cause.ROLE),
        (4, [4, 4], [-1, 0], 0, Cause.ROLE),
        (1001, [1000, 1001], [0, 0], 1, Cause.TOO_LONG),
    ],
)
def test_bad_forms_are_refused(fleet, protocol, width, lengths, roles, index, cause):
    rows = np.full((2, width, 128), 0.1, np.float32)
    error = read_refusal(refusal(fleet, protocol, "strict", rows, lengths, roles))
    assert (error.template, error.cause) == (index, cause)


def test_the_default_limit_is_65536_rows(fleet, protocol):
    message = refusal(fleet, protocol, "d128", np.ones((1, 65_537, 128), np.float32), [65_537], [0])
    assert message.startswith("TOO_LONG: template 0 ") and message.endswith("the limit is 65,536")


@pytest.mark.parametrize(
    ("shape", "dtype", "count", "words"),
    [
        ((1, 4, 127), np.float32, 1, "Expected [-1,-1,128], got [1,4,127]"),
        ((1, 4, 128), np.float16, 1, "FP16"),
        ((2, 4, 128), np.float32, 1, "batch size"),
        ((1025, 1, 128), np.float32, 1025, "1024"),
        ((0, 4, 128), np.float32, 0, ""),
    ],
)
def test_tensors_outside_the_signature_are_refused(fleet, protocol, shape, dtype, count, words):
    assert words in refusal(fleet, protocol, "d128", np.ones(shape, dtype), [1] * count, [0] * count)


def test_bad_requests_never_harm_the_ragged_batch_that_they_are_in(fleet):
    rng = np.random.default_rng(0)
    good = [[faces(rng, n, 128) for n in lengths] for lengths in ([1], [7, 2], [33], [300, 4])]
    rows = faces(rng, 4, 128)[None]
    crashing = rows.copy()
    crashing[0, 0, 0] = CRASH
    bad = {
        "MAGNITUDE": (rows * np.nan, [4], [0]),
        "VANISHING": (rows * 0, [4], [0]),
        "ROW_NORM": (rows * 1000, [4], [0]),
        "LENGTH": (rows, [5], [0]),
        "NO_ROWS": (rows[:, :0], [0], [0]),
    }
    for last, words in (((rows, [4], [7]), "ROLE"), ((crashing, [4], [0]), "the model failed with OSError")):
        requests = [(*cases.pad(templates), [1] * len(templates)) for templates in good] + [*bad.values(), last]
        assert sum(len(request[0]) for request in requests) == GATHERED
        before = fleet.executions("gathering")
        with ThreadPoolExecutor(len(requests)) as pool:
            sent = [pool.submit(fleet.infer, PROTOCOLS[i % 2], "gathering", *one) for i, one in enumerate(requests)]
        for future, templates in zip(sent, good, strict=False):
            assert_right(future.result(), fleet.checkpoints["gathering"], templates, ["gallery"] * len(templates))
        for future, start in zip(sent[len(good) :], [*bad, words], strict=True):
            assert future.exception().message().startswith(start) and "/" not in future.exception().message()
        assert fleet.executions("gathering") == before + 1


def test_requests_leave_nothing_in_the_log(fleet, protocol):
    fleet.infer(protocol, "d128", np.full((1, 2, 128), 0.123456, np.float32), [2], [0])
    refusal(fleet, protocol, "d128", np.full((1, 2, 128), 7654321, np.float32), [2], [0])
    assert not re.search("0.12345|7654321|PyCapsule|Exception ignored", "\n".join(fleet.server.process.log))


@pytest.mark.parametrize(
    "change",
    [
        lambda client: client.load_model("conan"),
        lambda client: client.unload_model("conan"),
        lambda client: client.update_log_settings({"log_verbose_level": 1}),
        lambda client: client.update_trace_settings(settings={"trace_rate": "1"}),
        lambda client: client.unregister_system_shared_memory(),
    ],
)
def test_clients_cannot_change_the_server(fleet, protocol, change):
    with fleet.raw(protocol) as client, pytest.raises(InferenceServerException, match="restricted"):
        change(client)


def test_it_listens_on_loopback_only(fleet):
    triton = psutil.Process(fleet.server.process.pid)
    listening = [one.laddr for one in triton.net_connections() if one.status == psutil.CONN_LISTEN]
    assert len({address.port for address in listening}) == 3
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


# Triton refuses a wrong type itself, so TYPE never crosses the wire.
@pytest.mark.parametrize("cause", [cause for cause in Cause if cause not in (Cause.OK, Cause.TYPE)])
@pytest.mark.parametrize("detail", ["", "9, where N is 4: more"])
def test_a_refusal_survives_the_wire(cause, detail):
    found = read_refusal(f"[request id: 1] {refusal_text(TemplateError(12, cause, detail))}")
    assert (found.template, found.cause, found.detail) == (12, cause, detail)
    assert read_refusal("unexpected shape for input") is None


def test_other_users_cant_open_the_pool_that_holds_the_rows(fleet):
    # The stand-ins for native backends aren't this package's model.
    stubs = [stub for stub in stubs_of(fleet.server) if "/native" not in stub.cmdline()[1]]
    pools = {Path(one.path) for stub in stubs for one in stub.memory_maps() if one.path.startswith("/dev/shm/conan")}
    assert len(pools) == len(stubs) and {pool.stat().st_mode & 0o777 for pool in pools} == {0o600}
