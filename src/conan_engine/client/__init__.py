"""The client of a served model. `call` holds the logic and does no I/O; `grpc` and `http` only carry requests."""

from conan_engine.client.blocking import Client
from conan_engine.client.errors import DeadlineError, ServerError, UnreachableError
from conan_engine.client.limits import Limits

__all__ = ["Client", "DeadlineError", "Limits", "ServerError", "UnreachableError"]
