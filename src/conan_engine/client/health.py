"""Checks a served model by inference, since Triton's health endpoints also report a dead model as ready."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conan_engine import errors
from conan_engine.client.blocking import Client
from conan_engine.files import atomic
from conan_engine.protocol import check_crops_test, check_self_test, self_test_crops, self_test_request
from conan_engine.result import Result

_PEM_ARGUMENTS = ("tls_ca", "tls_cert", "tls_key")


class HealthCheck:
    """Checks one model. `arguments` are those of `Client`, and `timeout` is in seconds, for each request."""

    def __init__(self, arguments: Mapping[str, Any], timeout: float) -> None:
        self._arguments = {**arguments, "timeout": timeout, "shared_memory": False}
        self._batches: int | None = None

    def connect(self) -> Client:
        """Returns a new client. Each check has its own, so that a server which accepts no more connections fails."""
        return Client(**self._arguments, retry_for=0)

    def self_test(self) -> tuple[list[Any], list[str], Result]:
        """Sends the self-test and checks the result. Returns the templates and roles that it sent, and that result."""
        with self.connect() as client:
            limits = client.limits
            templates, roles = self_test_request(limits.dim, limits.row_norm, limits.max_rows)
            if not client.query("ModelReady")[0].get("ready"):  # newer servers know when one instance of several died
                raise errors.UnreachableError(f"the model {client.model} isn't ready")
            try:
                result = client.aggregate(templates, role=roles)
            except errors.TemplateError as error:
                raise errors.UnavailableError(f"the server refused the self-test, which is valid: {error}") from None
            check_self_test(templates, roles, result)
            if limits.max_crops:
                check_crops_test(client.aggregate_crops([self_test_crops(1)], role="gallery", strict=False))
        return templates, roles, result

    def check(self) -> int | None:
        """Returns the model's fingerprint, or None if the model is too busy to answer but is finishing batches.

        It raises `DeadlineError` or `OverloadedError` if the model neither answers nor makes progress.
        """
        try:
            return self._check_once()
        except errors.OverloadedError:
            raise
        except errors.UnreachableError:  # while Triton swaps versions, a query can find the one that it chose unloaded
            return self._check_once()

    def _check_once(self) -> int | None:
        previous = self._batches
        self._batches = self._count_batches()
        try:
            return self.self_test()[2].fingerprint
        except (errors.DeadlineError, errors.OverloadedError):
            baseline = self._batches if previous is None else previous
            self._batches = self._count_batches()
            if self._batches == baseline:
                raise
            return None

    def _count_batches(self) -> int:
        with self.connect() as client:
            return sum(int(version.get("execution_count", 0)) for version in client.statistics())


def write_ready_file(path: Path, arguments: Mapping[str, Any]) -> None:
    """Saves a client's arguments, with the contents of their PEM files, where only this user can read them."""
    saved = {name: Path(value).read_text() if name in _PEM_ARGUMENTS else value for name, value in arguments.items()}
    with atomic(path, private=True) as draft:
        draft.write_text(json.dumps(saved), encoding="ascii")


def read_ready_file(path: Path) -> dict[str, Any]:
    """Returns the arguments that `write_ready_file` saved. Their PEM files have no name, and end with this process."""
    try:
        arguments: dict[str, Any] = dict(json.loads(path.read_bytes()))
        for name in arguments.keys() & _PEM_ARGUMENTS:
            with tempfile.TemporaryFile("w") as file:
                file.write(arguments[name])
                arguments[name] = f"/proc/self/fd/{os.dup(file.fileno())}"
        Client(**arguments)
    except FileNotFoundError:
        raise errors.UnavailableError(f"the server isn't ready: it hasn't written {path}") from None
    except (TypeError, ValueError):
        raise errors.InputError(f"{path} isn't a server's ready file") from None
    return arguments
