"""The client for threads."""

from collections.abc import Generator, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conan_engine.arguments import Role
from conan_engine.client.base import BaseClient
from conan_engine.client.call import Wanted
from conan_engine.client.runtime import ThreadRuntime, run_blocking
from conan_engine.client.stream import BlockingSource, OnRefusal, Stream, StreamResult
from conan_engine.eager import eager
from conan_engine.errors import InputError
from conan_engine.protocol import Limits
from conan_engine.result import Result


class Client(BaseClient):
    """Calls a served model. It may be shared between threads."""

    _runtime = ThreadRuntime

    @property
    def limits(self) -> Limits:
        """The model's dimension and limits, read from the server."""
        return run_blocking(self._core.limits())

    def refresh_limits(self, fingerprint: int | None = None) -> Limits:
        """Reads the limits again. Of several servers, it asks those that last answered with `fingerprint`, if any."""
        return run_blocking(self._core.refresh_limits(fingerprint))

    @eager
    def aggregate(
        self, templates: Any, *, role: Role, lengths: Any = None, strict: bool = True, weights: bool = True
    ) -> Result:
        """Does what `Engine.aggregate` does, on the server. The whole result comes from one checkpoint.

        With `weights=False`, the result has no weights.
        """
        return run_blocking(self._core.aggregate(templates, role, lengths, Wanted(strict, weights)))

    def aggregate_crops(self, templates: Any, *, role: Role, strict: bool = True, weights: bool = True) -> Result:
        """Does what `aggregate` does for templates of aligned faces, each a [N, 112, 112, 3] array of uint8 RGB.

        The server makes their rows, so its model must have been exported with a recogniser.
        """
        return run_blocking(self._core.aggregate(templates, role, None, Wanted(strict, weights, crops=True)))

    def buffer(self, rows: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Returns a [rows, D] array of zeros, to fill with packed templates. A large run of its rows is never copied.

        It is in shared memory if a server allows that, and is otherwise an ordinary array.
        """
        return run_blocking(self._core.buffer(rows, dtype))

    def stream(
        self, templates: Iterable[Any], *, role: str | int | None = None, on_refusal: OnRefusal | None = None
    ) -> Generator[StreamResult, None, None]:
        """Yields one result for each [N, D] template, in order and as soon as it is known, in bounded memory.

        Without `role`, each item is a pair (template, role). `templates` is read ahead, on a thread of its own. A
        refused template raises in its turn, or else is passed to `on_refusal` and skipped.
        """
        with Stream(self._core, BlockingSource(templates), role, on_refusal) as stream:
            while results := run_blocking(stream.next_batch()):
                yield from results

    def wait_until_ready(self, timeout: float = 60) -> None:
        """Returns once a server has answered a real request. After `timeout` seconds, raises the latest failure."""
        run_blocking(self._core.wait_until_ready(timeout))

    def statistics(self) -> list[dict[str, Any]]:
        """Returns Triton's `model_stats` for the model, from every server. gRPC gives the numbers as text."""
        return run_blocking(self._core.statistics())

    def query(self, method: str) -> list[dict[str, Any]]:
        """Returns each server's reply to Triton's `ServerMetadata`, `ModelReady` or `ModelConfig`, as JSON."""
        if method not in ("ServerMetadata", "ModelReady", "ModelConfig"):
            raise InputError(f"the method must be ServerMetadata, ModelReady or ModelConfig, not {method!r}")
        return run_blocking(self._core.query(method))

    def close(self) -> None:
        run_blocking(self._core.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
