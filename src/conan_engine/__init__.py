"""CoNAN fuses a set of face embeddings (a template) into one vector.

`Engine` runs a model in this process on one of the `backends`, and `Client` calls one that `serving` runs inside
Triton, by the same `protocol`. A `checkpoint` comes from `training`, `importing` or `untrained`, and holds a `config`
with a `row_sketch` and `tails`. `data` reads embeddings from files, and `synthetic` generates some. `matching` searches
a gallery, and `evaluation` measures accuracy, for a `report` or a comparison with the `baselines`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from conan_engine.errors import (
    AccessError,
    Cause,
    CheckpointError,
    ConanError,
    DeadlineError,
    InputError,
    OverloadedError,
    ServerError,
    TemplateError,
    UnavailableError,
    UnknownModelError,
    UnreachableError,
)

if TYPE_CHECKING:
    from conan_engine.client import AsyncClient, Client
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
    "UnknownModelError",
    "UnreachableError",
    "statistics",
]

_LAZY = {"AsyncClient": "client", "Client": "client", "Engine": "engine", "statistics": "engine", "Result": "result"}


def __getattr__(name: str) -> object:
    """Imports a name when it is first used, so that the client and the engine each pay only for their own imports."""
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
