"""CoNAN fuses a set of face embeddings (a template) into one vector."""

from importlib import import_module
from typing import TYPE_CHECKING

from conan_engine.errors import Cause, CheckpointError, ConanError, InputError, TemplateError, UnavailableError

if TYPE_CHECKING:
    from conan_engine.client import (
        AccessError,
        AsyncClient,
        Client,
        DeadlineError,
        OverloadedError,
        ServerError,
        UnreachableError,
    )
    from conan_engine.engine import Engine, statistics
    from conan_engine.result import Result

__version__ = "0.2.0"

__all__ = [
    "AccessError",
    "AsyncClient",
    "Cause",
    "CheckpointError",
    "Client",
    "ConanError",
    "DeadlineError",
    "Engine",
    "InputError",
    "OverloadedError",
    "Result",
    "ServerError",
    "TemplateError",
    "UnavailableError",
    "UnreachableError",
    "statistics",
]

_HOMES = {"Engine": "engine", "statistics": "engine", "Result": "result"}


def __getattr__(name: str) -> object:
    # The client and the engine each pay only for their own imports.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'client')}"), name)
