"""What can go wrong between a client and a server. Bad templates raise `TemplateError`, as they do in process."""

from conan_engine.errors import ConanError


class ServerError(ConanError, RuntimeError):
    """The server failed or rejected a request, or answered with something else than CoNAN's outputs."""


class UnreachableError(ServerError):
    """No server answers, or it can't take requests just now. Another try may succeed."""


class DeadlineError(ServerError):
    """A request had no answer within the client's timeout."""
