"""The TLS and token options of every command that calls a server."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from conan_cli.options.groups import panel
from conan_engine.errors import InputError

TOKEN_VARIABLE = "CONAN_TOKEN"

_TOKEN_FILE_BYTES = 4096
_option = panel("With a server", metavar="FILE")


@dataclass(frozen=True)
class ClientOptions:
    """How a command authenticates a server, and itself."""

    tls_ca: Annotated[Path | None, _option("Use TLS, and trust the authorities in this PEM file.")] = None
    tls_cert: Annotated[Path | None, _option("This client's certificate, for mutual TLS.")] = None
    tls_key: Annotated[Path | None, _option("Its private key.")] = None
    tls_server_name: Annotated[
        str | None, _option("The name in the server's certificate, if not its host.", metavar="NAME")
    ] = None
    token_file: Annotated[Path | None, _option(f"Holds the token. Without it, {TOKEN_VARIABLE} is used if set.")] = None

    def keywords(self) -> dict[str, Any]:
        """Returns the options that were given, as arguments of `Client`."""
        given: dict[str, Any] = {"tls_ca": self.tls_ca, "tls_cert": self.tls_cert, "tls_key": self.tls_key}
        given |= {"tls_server_name": self.tls_server_name, "token": read_token(self.token_file)}
        return {name: value for name, value in given.items() if value}


def read_token(path: Path | None) -> str | None:
    """Reads the token from the file, or else from the environment. An argument would show in process lists."""
    if path is None:
        return os.environ.get(TOKEN_VARIABLE, "").strip() or None
    try:
        with path.open("rb") as file:
            held = file.read(_TOKEN_FILE_BYTES + 1)
    except OSError as error:
        # Without the path, which could be a token that was given in its place.
        raise InputError(f"the token file can't be read: {error.strerror}") from None
    if not held.strip() or len(held) > _TOKEN_FILE_BYTES:
        raise InputError(f"{path} must hold one token, of at most {_TOKEN_FILE_BYTES} bytes")
    return held.strip().decode("ascii", "replace")
