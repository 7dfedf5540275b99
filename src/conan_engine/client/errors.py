"""What can go wrong between a client and a server. Bad templates raise `TemplateError`, as they do in process."""

from conan_engine.errors import ConanError


class ServerError(ConanError, RuntimeError):
    """The server failed or rejected a request, or answered with something else than CoNAN's outputs."""


class UnreachableError(ServerError):
    """No server answers, or it can't take requests just now. Another try may succeed."""


class OverloadedError(UnreachableError):
    """The server's queue is full."""


class UnknownModelError(UnreachableError):
    """The server has no such model: the name is wrong, or the model is yet to be loaded."""


class DeadlineError(ServerError):
    """A request had no answer within the client's timeout."""


class AccessError(ServerError):
    """The server refused the token, or a certificate wasn't trusted."""
