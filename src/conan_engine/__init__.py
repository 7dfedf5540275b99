"""CoNAN fuses a set of face embeddings (a template) into one vector."""

from importlib import import_module
from typing import TYPE_CHECKING

from conan_engine.errors import Cause, CheckpointError, ConanError, InputError, TemplateError, UnavailableError

if TYPE_CHECKING:
    from conan_engine.client import Client
    from conan_engine.engine import Engine, statistics
    from conan_engine.result import Result

__all__ = [
    "Cause",
    "CheckpointError",
    "Client",
    "ConanError",
    "Engine",
    "InputError",
    "Result",
    "TemplateError",
    "UnavailableError",
    "statistics",
]

_HOMES = {"Client": "client", "Engine": "engine", "statistics": "engine", "Result": "result"}


def __getattr__(name: str) -> object:
    # The client and the engine each pay only for their own imports.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
