"""Clients that call a server without pause or at a set pace, and hold every answer to the in-process engine."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import cycle

import numpy as np
import tritonclient.grpc as triton

from conan_engine import Cause, Client, ConanError, DeadlineError, TemplateError, UnreachableError
from conan_engine.arguments import ROLES
from conan_engine.protocol import self_test_rows

BOUND = 1e-5
STREAMED = 1000
MIXED = [(1, 1, 64)] * 30 + [(8, 1, 64)] * 12 + [(3, 100, 600)] * 4 + [(1, 3000, 5000), (700, 1, 3)]
"""The calls of a pool: how many templates each has, and their fewest and most rows."""


@dataclass
class Call:
    templates: list
    roles: list
    expected: dict  # by fingerprint

    def is_answered_by(self, result):
        expected = self.expected.get(result.fingerprint)
        return (
            expected is not None
            and np.linalg.norm(result.vectors - expected.vectors, axis=1).max() <= BOUND
            and np.abs(result.weights.packed - expected.weights.packed).max() <= BOUND
        )


def make_calls(engines, sizes=MIXED):
    """No two templates are alike, so an answer that reaches the wrong caller is seen."""
    rng, config, calls = np.random.default_rng(0), engines[0].config, []
    for count, fewest, most in sizes:
        lengths = rng.integers(fewest, most + 1, count).tolist()
        templates = [
            self_test_rows(n, config.dim, config.row_norm).take(rng.permutation(config.dim), 1) for n in lengths
        ]
        roles = rng.choice(["probe", "gallery"], count).tolist()
        calls.append(Call(templates, roles, {one.fingerprint: one.aggregate(templates, role=roles) for one in engines}))
    return calls


class Traffic:
    """`outcomes` counts "right", "refused CAUSE" for a bad call that was rightly refused, and what else came."""

    def __init__(self, calls, *, pause=0.0, bad_share=0.0):
        self.calls, self.pause, self.bad_share = calls, pause, bad_share
        self.outcomes, self.fingerprints = Counter(), Counter()
        self.last_right, self.longest_gap = None, 0.0
        self._lock = threading.Lock()

    @property
    def faults(self):
        with self._lock:
            return {key: count for key, count in self.outcomes.items() if key != "right" and key[:8] != "refused "}

    @contextmanager
    def running(self, clients):
        """A thread for each client, which is closed at the end."""
        over = threading.Event()
        threads = [threading.Thread(target=self._work, args=[*pair, over]) for pair in enumerate(clients)]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            over.set()
            for thread in threads:
                thread.join()

    @contextmanager
    def disturbed(self, *urls):
        """A thread whose calls give up early, fit no signature, are too long, or are streamed. gRPC's URL is first."""
        over = threading.Event()

        def work():
            rng = np.random.default_rng(0)
            with Client(urls[0]) as client:
                dim, max_rows = client.limits.dim, client.limits.max_rows
            kinds = [partial(_oversized, urls[0], dim, max_rows), partial(self._streamed, urls[0])]
            kinds += [partial(_malformed, urls[0], dim, rng), partial(self._impatient, urls, rng)] * 25
            for kind in cycle(kinds):
                self._count(kind)
                if over.wait(self.pause):
                    return

        thread = threading.Thread(target=work)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _impatient(self, urls, rng):
        with Client(rng.choice(urls), timeout=rng.uniform(0.002, 0.03), retry_for=0) as client:
            try:
                return self._good(client, self.calls[-rng.integers(1, 7)])
            except (DeadlineError, UnreachableError):  # the time may also run out while it connects
                return "refused IMPATIENT"

    def _streamed(self, url):
        """Sends one template many times over a gRPC stream, with many in flight. That can corrupt Triton's heap."""
        call, answers, free = self.calls[0], [], threading.Semaphore(64)
        (rows,), role = call.templates, ROLES.index(call.roles[0])
        inputs = triton_inputs(embeddings=rows[None], lengths=np.int32([[len(rows)]]), role=np.int32([[role]]))

        def on_response(result, error):
            answers.append(error or result)
            free.release()

        with triton.InferenceServerClient(url) as client:
            client.start_stream(on_response)
            for _ in range(STREAMED):
                free.acquire(timeout=60)
                client.async_stream_infer("conan", inputs)
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
            expected = call.expected[answer.as_numpy("fingerprint").item()].vectors
            if np.linalg.norm(answer.as_numpy("vectors") - expected) > BOUND:
                return "wrong"
        return "right" if len(answers) == STREAMED else "unanswered"

    def _count(self, call):
        try:
            outcome = call()
        except Exception as error:
            outcome = f"{type(error).__name__}: {error}" if isinstance(error, ConanError) else repr(error)
        with self._lock:
            self.outcomes[outcome] += 1

    def _work(self, seed, client, over):
        rng = np.random.default_rng(seed)
        with client:
            while not over.wait(rng.exponential(self.pause)):
                call = self.calls[rng.integers(len(self.calls))]
                is_bad = rng.random() < self.bad_share
                self._count(partial(_bad, client, call, rng) if is_bad else partial(self._good, client, call))

    def _good(self, client, call):
        result = client.aggregate(call.templates, role=call.roles)
        if not call.is_answered_by(result):
            return "wrong"
        with self._lock:
            now = time.monotonic()
            self.longest_gap, self.last_right = max(self.longest_gap, now - (self.last_right or now)), now
            self.fingerprints[result.fingerprint] += 1
        return "right"


def _bad(client, call, rng):
    """Spoils one template in a way that only the server can see."""
    factors = [(Cause.MAGNITUDE, np.nan), (Cause.MAGNITUDE, 1e12), (Cause.VANISHING, 0)]
    if client.limits.row_norm:
        factors.append((Cause.ROW_NORM, 2 * (client.limits.row_norm[1] / np.linalg.norm(call.templates[0][0]))))
    (cause, factor), index = factors[rng.integers(len(factors))], rng.integers(len(call.templates))
    templates = [rows * np.float32(factor) if i == index else rows for i, rows in enumerate(call.templates)]
    try:
        client.aggregate(templates, role=call.roles)
    except TemplateError as error:
        return f"refused {cause.name}" if (error.template, error.cause) == (index, cause) else f"misnamed {cause.name}"
    return f"accepted {cause.name}"


def nvidia(protocol):
    return import_module(f"tritonclient.{protocol}")


def triton_inputs(protocol="grpc", **arrays):
    library = nvidia(protocol)
    return [
        library.InferInput(name, array.shape, triton.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def _refusal(url, **arrays):
    """Sends these inputs through NVIDIA's client, and returns the message if they are refused as invalid."""
    with triton.InferenceServerClient(url) as client:
        try:
            client.infer("conan", triton_inputs(**arrays))
        except triton.InferenceServerException as error:
            return error.message() if error.status() == "StatusCode.INVALID_ARGUMENT" else ""
    return ""


def _malformed(url, dim, rng):
    rows, four, zero = np.ones((1, 4, dim), np.float32), np.int32([[4]]), np.int32([[0]])
    requests = [
        {"embeddings": rows[..., 1:], "lengths": four, "role": zero},
        {"embeddings": rows, "lengths": four + 1, "role": zero},
        {"embeddings": rows, "packed_lengths": four, "role": zero},
        {"packed_rows_fp32": rows, "packed_lengths": np.int32([[1, 2]]), "packed_roles": np.int32([[0, 0]])},
        {"packed_rows_fp32": rows, "packed_lengths": -four, "packed_roles": zero},
    ]
    return "refused MALFORMED" if _refusal(url, **requests[rng.integers(len(requests))]) else "accepted MALFORMED"


def _oversized(url, dim, max_rows):
    rows = np.ones((1, max_rows + 1, dim), np.float32)
    message = _refusal(url, embeddings=rows, lengths=np.int32([[max_rows + 1]]), role=np.int32([[0]]))
    return "refused TOO_LONG" if message.startswith("TOO_LONG") else "accepted TOO_LONG"
