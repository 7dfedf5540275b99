"""`strict=False` through a real server."""

import json

import numpy as np
import pytest
import urllib3

from conan_engine import Cause, TemplateError
from helpers import cases
from helpers.servers import OLDER, eventually, metric
from helpers.support import faces

ROWS = faces(np.random.default_rng(0), 4, 128)


@pytest.mark.parametrize("model", ["strict", "native-strict"])
def test_each_template_gets_its_status(fleet, connect, protocol, model):
    client = connect(fleet.url(protocol), model)
    cases.check_lenient(client, fleet.checkpoints[model])
    with pytest.raises(TemplateError, match=r"template 1 .* the norm is 1\d\d, and the range is 0\.1 to 50"):
        client.aggregate([ROWS, ROWS * 100], role="probe")


def test_refusals_cost_no_further_request_and_are_counted(fleet, protocol):
    def counted(name, **labels):
        return metric(fleet.server.metrics_url, name, model="d192", **labels)

    rows = np.repeat(faces(np.random.default_rng(0), 2, 192)[None], 100, axis=0)
    rows[::2, 1] = 0
    before, refused = fleet.executions("d192"), counted("conan_refusals_total", cause="ZERO_ROW")
    with fleet.client(protocol, "d192") as client:
        assert client.aggregate(rows, role="probe", strict=False).status.tolist() == [Cause.ZERO_ROW, 0] * 50
    eventually(lambda: counted("conan_refusals_total", cause="ZERO_ROW") == refused + 50)
    assert fleet.executions("d192") == before + 1


def test_a_raw_client_can_ask_for_statuses(fleet, protocol):
    arrays = {"embeddings": np.stack([ROWS] * 4), "lengths": np.int32([[5], [3], [4], [4]])}
    arrays["role"], arrays["embeddings"][3, 0, 0] = np.int32([[0], [1], [7], [0]]), np.nan
    answer = fleet.send(protocol, "d128", arrays, parameters={"strict": False})
    assert answer.as_numpy("status").ravel().tolist() == [Cause.LENGTH, 0, Cause.ROLE, Cause.MAGNITUDE]
    vectors, weights = np.zeros((4, 128)), np.zeros((4, 4))
    [(vectors[1], weights[1, :3])] = cases.oracle_answers(fleet.checkpoints["d128"], [ROWS[:3]], ["gallery"])
    np.testing.assert_allclose(answer.as_numpy("vectors"), vectors, atol=1e-5)
    np.testing.assert_allclose(answer.as_numpy("weights"), weights, atol=1e-5)


def test_a_zero_row_is_refused_even_if_the_server_accepts_it(fleet, protocol):
    rows = ROWS.copy()
    rows[0, 0], rows[2] = OLDER, 0
    with fleet.client(protocol, "padded") as client, pytest.raises(TemplateError, match="all-zero row"):
        client.aggregate([rows], role="probe")


def test_a_server_that_refuses_whole_requests_gives_the_same_result(fleet, protocol):
    good, bad = ROWS.copy(), ROWS * np.nan
    good[0, 0] = bad[0, 0] = OLDER
    with fleet.client(protocol, "padded") as client:
        result = client.aggregate([bad, good, bad], role="probe", strict=False)
        nothing = client.aggregate([bad, bad], role="probe", strict=False)
    blank, checkpoint = (np.zeros(128), np.zeros(4)), fleet.checkpoints["padded"]
    cases.assert_answers(result, [blank, *cases.oracle_answers(checkpoint, [good], ["probe"]), blank], 1e-5)
    assert result.status.tolist() == [Cause.MAGNITUDE, 0, Cause.MAGNITUDE]
    assert nothing.fingerprint == checkpoint.fingerprint and not nothing.vectors.any()


@pytest.mark.parametrize("parameters", [b'"note": "caf\xe9"', b'"strict": "a\\"b"', b'"strict": 0'])
def test_an_odd_parameter_fails_no_request(fleet, parameters):
    """An exception while one is read would fail the request's whole batch."""
    inputs = [
        {"name": "embeddings", "datatype": "FP32", "shape": [1, 4, 128], "data": ROWS.ravel().tolist()},
        *({"name": name, "datatype": "INT32", "shape": [1, 1], "data": [1]} for name in ("lengths", "role")),
    ]
    body = b'{"inputs": %b, "parameters": {%b}}' % (json.dumps(inputs).encode(), parameters)
    url = f"{fleet.url('http')}/v2/models/d128/infer"
    assert urllib3.request("POST", url, body=body, headers={"Connection": "close"}).status == 200
