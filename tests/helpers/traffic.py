"""Clients that call a server without pause or at a set pace, and hold every answer to the in-process engine."""

import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from conan_engine import Cause, ConanError, TemplateError
from conan_engine.protocol import self_test_rows

BOUND = 1e-5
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

    def _work(self, seed, client, over):
        rng = np.random.default_rng(seed)
        with client:
            while not over.wait(rng.exponential(self.pause)):
                call = self.calls[rng.integers(len(self.calls))]
                try:
                    outcome = _bad(client, call, rng) if rng.random() < self.bad_share else self._good(client, call)
                except Exception as error:
                    outcome = f"{type(error).__name__}: {error}" if isinstance(error, ConanError) else repr(error)
                with self._lock:
                    self.outcomes[outcome] += 1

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
