"""Keeps `torch.compile` out of this package, whose NumPy and Numba code it can't trace."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def eager(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Makes a call a graph break for `torch.compile`, as `torch.compiler.disable` does, without importing torch."""
    disabled: list[Callable[Parameters, Returned]] = []

    @wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call
