"""The address and the ports of a server."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from conan_engine.errors import InputError, Setting, UnavailableError
from conan_export.serving.install import server_on_path


@dataclass(frozen=True)
class Endpoints:
    """Where a server listens. A port of 0 means any free one, and None keeps it closed."""

    host: str = "127.0.0.1"
    http: int | None = 0
    grpc: int = 0
    metrics: int | None = 0

    @property
    def address(self) -> ipaddress.IPv4Address:
        try:
            return ipaddress.IPv4Address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            raise InputError(f"the host must be an IPv4 address such as 127.0.0.1, not {self.host!r}") from None

    def resolve_ports(self) -> "Endpoints":
        """Checks that the host is allowed and each port is free, and returns a copy with every port chosen."""
        if not self.address.is_loopback and not server_on_path():
            raise InputError(
                "the server in NVIDIA's wheel has published remote-code-execution vulnerabilities, so it listens on "
                f"loopback only: to listen on {self.host}, run in NVIDIA's current tritonserver container"
            )
        ports = {name: port for name, port in self._ports().items() if port is not None}
        with ExitStack() as held:
            for name, port in sorted(ports.items(), key=lambda item: not item[1]):
                try:
                    listener = held.enter_context(socket.create_server((str(self.address), port)))
                except (OSError, OverflowError) as error:
                    taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
                    reason = "is in use" if taken else f"can't be opened ({error})"
                    message = f"the {name} port {self.host}:{port} {reason}"
                    raise UnavailableError(message, Setting(f"Endpoints.{name.lower()}")) from None
                ports[name] = listener.getsockname()[1]
        return Endpoints(str(self.address), ports.get("HTTP"), ports["gRPC"], ports.get("metrics"))

    def arguments(self) -> Iterator[str]:
        """Yields the options that make Triton listen here."""
        for name, port in self._ports().items():
            yield f"--{name.lower()}-address={self.host}"
            yield f"--{name.lower()}-port={port}" if port else f"--allow-{name.lower()}=false"

    def urls(self) -> tuple[str, str | None, str | None]:
        """Returns the URLs for gRPC, HTTP and metrics, as a client on this machine writes them."""
        host = "127.0.0.1" if self.address.is_unspecified else self.host
        http = f"http://{host}:{self.http}" if self.http else None
        metrics = f"http://{host}:{self.metrics}/metrics" if self.metrics else None
        return f"{host}:{self.grpc}", http, metrics

    def _ports(self) -> dict[str, int | None]:
        return {"gRPC": self.grpc, "HTTP": self.http, "metrics": self.metrics}


PRIVATE = Endpoints(http=None, metrics=None)
"""Where a server is tried out: on a free loopback port, for gRPC only."""
