"""The packed signature, and requests that fit no signature, through NVIDIA's own client."""

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from conan_engine import Cause
from helpers import cases
from helpers.servers import eventually
from helpers.soak import megabytes
from helpers.support import faces
from helpers.traffic import nvidia

ROWS = faces(np.random.default_rng(0), 6, 128)


def packed(rows=ROWS, lengths=(2, 4), roles=(0, 1)):
    name = "packed_rows_fp16" if rows.dtype == np.float16 else "packed_rows_fp32"
    return {name: rows[None], "packed_lengths": np.int32([lengths]), "packed_roles": np.int32([roles])}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_template_gets_its_answer_or_its_status(fleet, protocol, dtype):
    rng, checkpoint = np.random.default_rng(0), fleet.checkpoints["strict"]
    good = [faces(rng, length, 128).astype(dtype) for length in (3, 1, 40)]
    templates = [good[0], good[0] * np.nan, good[1][:0], good[1], good[1], good[1].repeat(1001, 0), good[2]]
    request = packed(np.concatenate(templates), list(map(len, templates)), [0, 0, 0, 1, 7, 0, 0])
    answer = fleet.send(protocol, "strict", request)
    status = [0, Cause.MAGNITUDE, Cause.LENGTH, 0, Cause.ROLE, Cause.TOO_LONG, 0]
    assert answer.as_numpy("packed_status").tolist() == [status]
    assert answer.as_numpy("fingerprint").tolist() == [[checkpoint.fingerprint]]
    right = iter(cases.oracle_answers(checkpoint, good, ["probe", "gallery", "probe"]))
    pairs = zip(templates, status, strict=True)
    vectors, weights = zip(*((np.zeros(128), np.zeros(len(t))) if c else next(right) for t, c in pairs), strict=True)
    np.testing.assert_allclose(answer.as_numpy("packed_vectors")[0], vectors, atol=1e-5)
    np.testing.assert_allclose(answer.as_numpy("packed_weights")[0], np.concatenate(weights), atol=1e-5)


def test_only_the_outputs_that_are_asked_for_come_back(fleet, protocol):
    answer = fleet.send(protocol, "d128", packed(), outputs=[nvidia(protocol).InferRequestedOutput("packed_vectors")])
    assert answer.as_numpy("packed_vectors").shape == (1, 2, 128) and answer.as_numpy("packed_weights") is None


PADDED = {"embeddings": ROWS[None], "lengths": np.int32([[6]]), "role": np.int32([[0]])}
MALFORMED = {
    "add up to 5": packed(lengths=(2, 3)),
    "LENGTH: template 0": packed(lengths=(-1, 7)),
    "LENGTH: template 1": packed(lengths=(6, 2**31 - 1)),
    "1 roles for 2 templates": packed(roles=[0]),
    "no templates": packed(ROWS[:0], [], []),
    "at most 1024 templates": packed(ROWS[:1].repeat(1025, 0), [1] * 1025, [0] * 1025),
    "must have size 1": {name: array.repeat(2, 0) for name, array in packed().items()},
    "one of these sets": packed() | PADDED,
    "exactly one of": packed() | packed(ROWS.astype(np.float16)),
    "embeddings, lengths, role": {"embeddings": ROWS[None], "lengths": np.int32([[6]])},
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_request_is_refused(fleet, protocol, words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        fleet.send(protocol, "d128", MALFORMED[words])
    assert caught.value.status() in ("StatusCode.INVALID_ARGUMENT", "400")


@pytest.mark.parametrize("extra", [{}, {"role": np.int32([[0]])}], ids=["too long", "malformed"])
def test_the_memory_of_a_large_request_is_given_back(fleet, extra):
    triton, rows = psutil.Process(fleet.server.process.pid), np.ones((150_000, 128), np.float32)  # 77 MB
    before = megabytes(triton)[1]
    try:
        status = fleet.send("grpc", "strict", packed(rows, [len(rows)], [0]) | extra).as_numpy("packed_status")
        assert not extra and status.tolist() == [[Cause.TOO_LONG]]
    except InferenceServerException:
        assert extra
    eventually(lambda: megabytes(triton)[1] < before + 68)  # the pool keeps the rest of its last step of 64 MiB
