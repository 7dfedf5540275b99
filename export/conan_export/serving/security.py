"""Access control: TLS, mutual TLS and a token for gRPC, and the parts of Triton that no client may use."""

import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from conan_engine.errors import InputError, Setting, needs_extra
from conan_engine.files import PathLike
from conan_export.serving.endpoints import Endpoints


@dataclass(frozen=True)
class Security:
    """How a server protects gRPC.

    The files are PEM, and `client_ca` asks for mutual TLS. `plain_metrics` keeps the metrics port open, unprotected.
    """

    certificate: PathLike | None = None
    key: PathLike | None = None
    client_ca: PathLike | None = None
    token: str | None = field(default=None, repr=False)
    plain_metrics: bool = False

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.key is None) or (self.client_ca is not None and self.key is None):
            raise InputError("TLS needs both the server's certificate and its key")
        if self.token is not None and not re.fullmatch(r"[!-~]{8,4096}", self.token):
            raise InputError("a token must be 8 to 4,096 printable ASCII characters, without spaces")

    @property
    def is_on(self) -> bool:
        return self.certificate is not None or self.token is not None

    def restrict(self, endpoints: Endpoints, shared_memory: bool) -> Endpoints:
        """Returns the endpoints with each port closed that can't be protected, and refuses one that was asked for."""
        if shared_memory and not endpoints.address.is_loopback:
            raise InputError("shared memory is for loopback only, as it opens this machine's /dev/shm to clients")
        if not self.is_on:
            return endpoints
        if endpoints.http:
            raise InputError("TLS and the token protect gRPC only, so the HTTP port stays closed: leave it out")
        if endpoints.metrics and not self.plain_metrics:
            raise InputError(
                "the metrics port has no TLS or token, so it stays closed", Setting("Security.plain_metrics", True)
            )
        return replace(endpoints, http=None, metrics=endpoints.metrics if self.plain_metrics else None)

    def prepare(self, folder: Path, shared_memory: bool) -> tuple[list[str], dict[str, Any]]:
        """Returns Triton's options, and the `Client` arguments of the health checks. It writes keys into `folder`."""
        closed = "model-repository,trace,logging" + ("" if shared_memory else ",shared-memory")
        # Triton closes an API only by asking for a header. No header can hold a line break, so not even a user who
        # reads the process list can send this one.
        lock = f"{closed}:closed={secrets.token_hex(8)}\n."
        arguments = [f"--http-restricted-api={lock}", f"--grpc-restricted-protocol={lock}"]
        if self.token:
            guarded = "inference,metadata,model-config,statistics" + (",shared-memory" if shared_memory else "")
            arguments.append(f"--grpc-restricted-protocol={guarded}:token={self.token}")
        credentials: dict[str, Any] = {"token": self.token}
        if self.certificate is None or self.key is None:
            return arguments, credentials

        with needs_extra("serve"):
            from conan_export.serving import certificates
        chain, key, name = certificates.read_identity(Path(self.certificate), Path(self.key))
        # The health checks get a client identity of their own, which only this run of the server trusts.
        own_chain, own_key = certificates.new_identity()
        trusted = certificates.read_authorities(Path(self.client_ca)) if self.client_ca is not None else ""
        # Triton gets copies, so that a restart has the files that were checked.
        server_files = {"server-cert": chain, "server-key": key, "root-cert": trusted + own_chain}
        client_files = {"tls_ca": chain, "tls_cert": own_chain, "tls_key": own_key}
        for file, text in (server_files | client_files).items():
            (folder / file).write_text(text, encoding="ascii")
        arguments += [f"--grpc-{option}={folder / option}" for option in server_files]
        arguments.append("--grpc-use-ssl=true" if self.client_ca is None else "--grpc-use-ssl-mutual=true")
        return arguments, credentials | {"tls_server_name": name} | {file: folder / file for file in client_files}
