"""Who may do what: TLS, mutual TLS and a token for gRPC, and the parts of Triton that no client may use."""

from __future__ import annotations

import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path

from conan_engine.errors import InputError, needs_extra
from conan_engine.files import PathLike
from conan_export.serving.endpoints import Endpoints
from conan_export.serving.health import Access


@dataclass(frozen=True)
class Security:
    """The files are PEM. `client_ca` asks for mutual TLS. `plain_metrics` keeps that port open, without protection."""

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

    def allowed(self, endpoints: Endpoints, shared_memory: bool) -> Endpoints:
        """The same, with each port closed that can't be protected as asked."""
        if shared_memory and not endpoints.address.is_loopback:
            raise InputError("shared memory is for loopback only, as it opens this machine's /dev/shm to clients")
        if not self.is_on:
            return endpoints
        if endpoints.http:
            raise InputError("TLS and the token protect gRPC only, so the HTTP port stays closed: leave it out")
        if endpoints.metrics and not self.plain_metrics:
            raise InputError("the metrics port has no TLS or token: to open it all the same, add --plain-metrics")
        return replace(endpoints, http=None, metrics=endpoints.metrics if self.plain_metrics else None)

    def prepare(self, folder: Path, shared_memory: bool) -> tuple[list[str], Access]:
        """Triton's arguments, and the credentials with which this machine checks it. `folder` must be private."""
        closed = "model-repository,trace,logging" + ("" if shared_memory else ",shared-memory")
        # Triton closes an API only by asking for a header. No header can hold a line break, so not even a user who
        # reads the process list can send this one.
        lock = f"{closed}:closed={secrets.token_hex(8)}\n."
        arguments = [f"--http-restricted-api={lock}", f"--grpc-restricted-protocol={lock}"]
        if self.token:
            guarded = "inference,metadata,model-config,statistics" + (",shared-memory" if shared_memory else "")
            arguments.append(f"--grpc-restricted-protocol={guarded}:token={self.token}")
        if self.certificate is None or self.key is None:
            return arguments, Access(token=self.token)

        with needs_extra("serve"):
            from conan_export.serving import certificates
        chain, key, name = certificates.read_identity(Path(self.certificate), Path(self.key))
        # A client identity for the checks, which this run of the server alone trusts.
        own_certificate, own_key = certificates.new_identity()
        trusted = certificates.read_authorities(Path(self.client_ca)) if self.client_ca is not None else ""
        # Copies, so that a restart has the files that were checked.
        for option, text in {"server-cert": chain, "server-key": key, "root-cert": trusted + own_certificate}.items():
            (folder / option).write_text(text, encoding="ascii")
            arguments.append(f"--grpc-{option}={folder / option}")
        arguments.append("--grpc-use-ssl=true" if self.client_ca is None else "--grpc-use-ssl-mutual=true")
        access = Access(
            tls=True, ca=chain, certificate=own_certificate, key=own_key, server_name=name, token=self.token
        )
        return arguments, access
