"""A client's arguments, checked before anything is sent."""

from __future__ import annotations

import ipaddress
import math
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from conan_engine.errors import InputError
from conan_engine.files import PathLike

if TYPE_CHECKING:
    from ssl import SSLContext

_SCHEMES = {"grpc": ("grpc", False), "grpcs": ("grpc", True), "http": ("http", False), "https": ("http", True)}
_BAD_URL = "a URL must be 'host:port' or 'grpcs://host:port' for gRPC, or 'http://host:port' or 'https://host:port'"


@dataclass(frozen=True)
class Tls:
    """PEM files. Without `ca`, the public authorities are trusted. Without `key`, `cert` holds it too."""

    ca: PathLike | None = None
    cert: PathLike | None = None
    key: PathLike | None = None
    server_name: str | None = None

    def context(self) -> SSLContext:
        """Loads the files, and so checks them."""
        import ssl

        if "" in (self.ca, self.cert, self.key, self.server_name):  # usually an unset shell variable
            raise InputError("a TLS option is empty")
        if self.key and not self.cert:
            raise InputError("a TLS key needs its certificate")
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except (OSError, TypeError, ValueError):
            raise InputError("the TLS authority must be a readable PEM file of certificates") from None
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")  # or OpenSSL would ask on the terminal
        except (OSError, TypeError, ValueError):
            raise InputError("the TLS certificate and key must be readable, matching, unencrypted PEM files") from None
        return context


@dataclass(frozen=True)
class Target:
    """One server, and what is needed to call it."""

    url: str
    protocol: str  # "grpc" or "http"
    netloc: str
    is_loopback: bool
    model: str
    fingerprint: int | None  # of the only checkpoint that may answer
    tls: Tls | None
    token: str | None = field(repr=False)


def parse_targets(
    urls: str | Iterable[str], model: str, tls: Tls, token: str | None, fingerprint: int | str | None = None
) -> list[Target]:
    """Checks a client's arguments, and returns one target for each distinct URL."""
    if not (isinstance(model, str) and model and model.isprintable()):
        raise InputError(f"the model must be a name, not {model!r}")
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", token)):
        raise InputError("a token must be printable ASCII, with no space or line break around it")
    if fingerprint is not None and not re.fullmatch(r"[0-9]{1,19}", str(fingerprint)):
        raise InputError(f"a fingerprint is a whole number of up to 19 digits, unlike {fingerprint!r}")
    pinned = None if fingerprint is None else int(fingerprint)
    listed = urls.split(",") if isinstance(urls, str) else list(urls) if isinstance(urls, Iterable) else []
    if not listed or not all(isinstance(url, str) for url in listed):
        raise InputError(_BAD_URL)
    if tls != Tls():
        tls.context()
    return [_target(url, model, pinned, tls, token) for url in dict.fromkeys(url.strip() for url in listed)]


def seconds(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    """Checks that the argument `name` is a usable number of seconds."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (0 < number < math.inf or (may_be_zero and number == 0)):
        raise InputError(f"{name} must be a {'' if may_be_zero else 'positive '}number of seconds, not {value!r}")
    return min(number, 1e8)  # a socket's clock overflows beyond this


def _target(url: str, model: str, fingerprint: int | None, tls: Tls, token: str | None) -> Target:
    # A bad URL isn't quoted, as it may hold a password.
    wants_tls = tls != Tls()
    try:
        parts = urlsplit(url if "://" in url else f"{'grpcs' if wants_tls else 'grpc'}://{url}")
        (protocol, is_secure), host, port = _SCHEMES[parts.scheme], parts.hostname, parts.port
    except (KeyError, ValueError):
        raise InputError(_BAD_URL) from None
    if not host or not re.fullmatch(r"[\w.:%\[\]-]+", parts.netloc) or re.search(r"[\s?#]", url):
        raise InputError(_BAD_URL)
    if protocol == "grpc" and (not port or parts.path.strip("/")):
        raise InputError(_BAD_URL)
    if wants_tls and not is_secure:
        raise InputError(f"TLS options were given, but {url} is in clear text: use {protocol}s://")
    if token and not is_secure and not (_is_loopback(host) or _is_own_address(host)):
        raise InputError(f"a token is never sent in clear text to another machine: use {protocol}s://{parts.netloc}")
    return Target(
        url, protocol, parts.netloc, _is_loopback(host), model, fingerprint, tls if is_secure else None, token
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_own_address(host: str) -> bool:
    """Returns whether `host` is an IPv4 address of this machine, traffic to which also goes over loopback."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((str(ipaddress.IPv4Address(host)), 9))  # for UDP this only looks up the route
            return bool(route.getsockname()[0] == host)
    except (OSError, ValueError):
        return False
