"""What a protocol must do, and the forms in which tensors pass to and from it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any, Protocol

import numpy as np

from conan_engine.client.errors import ServerError
from conan_engine.errors import ConanError
from conan_engine.wire import INPUTS, OUTPUTS, Port, Tensors, read_refusal

Shape = tuple[int, int, int]
"""B, N and D."""


@dataclass(frozen=True, eq=False)
class Request:
    """Each input, in the signature's order, is a list of buffers. Joining them into a message is their only copy."""

    shape: Shape
    buffers: tuple[list[Any], ...]


class Transport(Protocol):
    """Safe to use from any thread. Failures are raised as `ConanError`s."""

    def config(self) -> dict[str, Any]:
        """The model's config, in its JSON form."""
        ...

    def infer(self, request: Request) -> Tensors: ...

    def close(self) -> None: ...


def input_layout(shape: Shape) -> list[tuple[Port, tuple[int, ...], int]]:
    """Each input with its shape and its size in bytes."""
    shapes = [port.sized(*shape) for port in INPUTS]
    return [(port, dims, prod(dims) * np.dtype(port.dtype).itemsize) for port, dims in zip(INPUTS, shapes, strict=True)]


def read_outputs(named: Iterable[tuple[str, Any]], shape: Shape) -> Tensors:
    """Views of the raw outputs, whose sizes must be those that the request implies."""
    try:
        raw = dict(named)
        return {port.name: np.frombuffer(raw[port.name], port.dtype).reshape(port.sized(*shape)) for port in OUTPUTS}
    except (LookupError, TypeError, ValueError):
        raise ServerError("the server's answer doesn't fit the request") from None


def rejection(url: str, message: str) -> ConanError:
    """The error for a request that the server turned down."""
    return read_refusal(message) or ServerError(f"{url}: {one_line(message)}")


def one_line(message: object) -> str:
    return " ".join(str(message).split())[:300]
