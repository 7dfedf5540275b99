"""The address and the ports of a server."""

from __future__ import annotations

import errno
import ipaddress
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from conan_engine.errors import InputError, UnavailableError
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

    def claim(self) -> Endpoints:
        """The same with every port chosen, after checking that the host is allowed and each port free."""
        if not self.address.is_loopback and not server_on_path():
            raise InputError(
                "the server in NVIDIA's wheel has published remote-code-execution faults, so it listens on loopback "
                f"only: to listen on {self.host}, run in NVIDIA's current tritonserver container"
            )
        asked = {"HTTP": self.http, "gRPC": self.grpc, "metrics": self.metrics}
        ports = {name: port for name, port in asked.items() if port is not None}
        with ExitStack() as held:
            for name, port in sorted(ports.items(), key=lambda item: not item[1]):
                try:
                    listener = held.enter_context(socket.create_server((str(self.address), port)))
                except (OSError, OverflowError) as error:
                    taken = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
                    reason = "is in use" if taken else f"can't be opened ({error})"
                    raise UnavailableError(
                        f"the {name} port {self.host}:{port} {reason}: choose another with --{name.lower()}-port"
                    ) from None
                ports[name] = listener.getsockname()[1]
        return Endpoints(str(self.address), ports.get("HTTP"), ports["gRPC"], ports.get("metrics"))
