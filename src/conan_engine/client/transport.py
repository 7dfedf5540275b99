"""What a protocol must do, the forms in which tensors pass to and from it, and what a server's complaints mean."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from conan_engine.client.settings import Target
from conan_engine.errors import (
    AccessError,
    ConanError,
    DeadlineError,
    OverloadedError,
    ServerError,
    UnknownModelError,
    UnreachableError,
)
from conan_engine.protocol import PADDED, Tensors, TensorSpec, read_refusal

Shape = tuple[int, int, int]
"""B, N and D."""

CONNECT_SECONDS = 5
"""A host that has vanished refuses nothing, and is given up after this long."""

# Triton's status codes don't tell these apart: a wrong token is UNAVAILABLE, and a dead model INTERNAL.
_MEANINGS = (
    (r"is restricted", AccessError, "refused the token, or needs one"),
    (
        r"(?i)certificate.verify.failed|verification check|not in peer certificate"
        r"|alert.(bad.)?(certificate|unknown.ca)",
        AccessError,
        "and this client didn't agree on TLS",
    ),
    (r"Exceeds maximum queue size|Request timeout expired", OverloadedError, "is overloaded"),
    (r"message larger than max", ServerError, "refused the request"),
    (r"unknown model.* is not found", UnknownModelError, "doesn't serve that model"),
    (
        r"unknown model|is not healthy|Failed to process the request\(s\)|Server (is stopping|not ready|exiting)",
        UnreachableError,
        "can't answer just now",
    ),
    (r"Stream removed|RST_STREAM|Socket closed", UnreachableError, "hung up"),
)


class Place(NamedTuple):
    """Where the embeddings are, in shared memory."""

    region: str
    offset: int


@dataclass(eq=False, slots=True)
class Request:
    """`buffers` has a contiguous array per input, in the signature's order. Embeddings with a `place` have none."""

    shape: Shape
    buffers: tuple[Any, ...]
    place: Place | None = None
    strict: bool = True


class Transport(Protocol):
    """Connects when first used, and raises `ConanError`s. One that is made for threads blocks, and never suspends."""

    async def config(self, timeout: float) -> dict[str, Any]:
        """The model's config, in its JSON form."""
        ...

    async def infer(self, request: Request, timeout: float) -> Tensors: ...

    async def statistics(self, timeout: float) -> list[dict[str, Any]]:
        """Triton's `model_stats` for the model, in their JSON form."""
        ...

    async def regions(self, timeout: float) -> list[str]:
        """The names of the shared memory that the server has mapped."""
        ...

    async def register(self, name: str, size: int, timeout: float) -> None: ...

    async def unregister(self, name: str, timeout: float) -> None: ...

    async def close(self) -> None: ...


def input_layout(shape: Shape, place: Place | None) -> list[tuple[TensorSpec, tuple[int, ...], int, dict[str, Any]]]:
    """Each input with its shape, its size in bytes, and the parameters that find it if it is in shared memory."""
    layout: list[tuple[TensorSpec, tuple[int, ...], int, dict[str, Any]]] = []
    for port in PADDED.inputs:
        size, shared = prod(port.full_shape(*shape)) * np.dtype(port.dtype).itemsize, {}
        if place and port is PADDED.inputs[0]:
            values = {"region": place.region, "offset": place.offset, "byte_size": size}
            shared = {f"shared_memory_{key}": value for key, value in values.items()}
        layout.append((port, port.full_shape(*shape), size, shared))
    return layout


def read_outputs(named: Iterable[tuple[str, Any]], shape: Shape) -> Tensors:
    """Views of the raw outputs, whose sizes must be those that the request implies."""
    try:
        raw = dict(named)
        return {name: np.frombuffer(raw[name], dtype).reshape(dims) for name, dtype, dims in _output_layout(shape)}
    except (LookupError, TypeError, ValueError):
        raise misfit() from None


@lru_cache(maxsize=1024)
def _output_layout(shape: Shape) -> list[tuple[str, np.dtype[Any], tuple[int, ...]]]:
    return [(port.name, np.dtype(port.dtype), port.full_shape(*shape)) for port in PADDED.outputs]


def misfit() -> ServerError:
    return ServerError("the server's answer doesn't fit the request")


def silence(target: Target, timeout: float) -> DeadlineError:
    return DeadlineError(f"{target.url} gave no answer within {timeout:.3g} s")


def failure(target: Target, message: object, kind: type[ServerError]) -> ConanError:
    """The error for a failed request. It is of `kind`, as the protocol's status suggests, unless the text says more."""
    text = str(message)
    if refusal := read_refusal(text):
        return refusal
    what = "is unavailable" if issubclass(kind, UnreachableError) else "refused the request"
    kind, what = next(((meant, said) for pattern, meant, said in _MEANINGS if re.search(pattern, text)), (kind, what))
    text = text.replace(target.token, "***") if target.token else text  # a proxy may echo what it was sent
    return kind(f"{target.url} {what}: {' '.join(text.split())[:300]}")
