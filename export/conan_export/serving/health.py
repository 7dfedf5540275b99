"""Whether a served model works, by real inference. Triton's health endpoints say yes for a model that has died."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import grpc
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from conan_engine import protocol
from conan_engine.errors import InputError, UnavailableError
from conan_engine.files import atomic
from conan_engine.protocol import Limits, check_self_test, self_test_request
from conan_engine.result import Outputs, Result
from conan_engine.templates import Templates


class SilenceError(UnavailableError):
    """No answer came in time, or the queue was full."""


@dataclass(frozen=True, repr=False)
class Access:
    """How to call a model over gRPC. `ca`, `certificate` and `key` are PEM text."""

    url: str = "127.0.0.1:8001"
    model: str = protocol.MODEL_NAME
    tls: bool = False
    ca: str | None = None
    certificate: str | None = None
    key: str | None = None
    server_name: str | None = None
    token: str | None = None

    def save(self, path: Path) -> None:
        with atomic(path, private=True) as draft:
            draft.write_text(json.dumps(asdict(self)), encoding="ascii")

    @classmethod
    def load(cls, path: Path) -> Access:
        try:
            return cls(**json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise UnavailableError(f"the server isn't ready: it hasn't written {path}") from None
        except (TypeError, ValueError):
            raise InputError(f"{path} isn't a file that `serve --ready-file` wrote") from None


@dataclass
class Monitor:
    """`timeout` is in seconds, for each of a check's few calls."""

    access: Access
    timeout: float
    _batches: int | None = field(default=None, init=False)

    def check(self) -> int | None:
        """The fingerprint after a right answer, or None for a model that is too busy to answer but finishes batches."""
        before = self._batches
        self._batches = self._count_batches()
        try:
            return self.ask()[2].fingerprint
        except SilenceError:
            before, self._batches = self._batches if before is None else before, self._count_batches()
            if self._batches == before:
                raise
            return None

    def ask(self) -> tuple[list[Any], list[str], Result]:
        """The known request and its answer, which has been checked."""
        with self._connection() as (client, call):
            limits = Limits.from_config(client.get_model_config(**call, as_json=True)["config"])
            # Newer servers know when one instance of several has died.
            if not client.is_model_ready(**call):
                raise UnavailableError(f"the model {self.access.model} isn't ready")
            templates, roles = self_test_request(limits.dim, limits.row_norm, limits.max_rows)
            read = Templates.read(templates, None, roles, limits.dim)
            outputs, widths = Outputs.empty(read), protocol.fixed_widths(limits.max_rows)
            for group in protocol.groups(read.lengths, limits.max_batch, protocol.MAX_SERVED_ROWS, widths):
                reply = client.infer(**call, inputs=_inputs(group.inputs(read)))
                answer = {port.name: reply.as_numpy(port.name) for port in protocol.PADDED.outputs}
                shape = len(group.indices), group.width, limits.dim
                if any(
                    getattr(answer[port.name], "shape", None) != port.full_shape(*shape)
                    for port in protocol.PADDED.outputs
                ):
                    raise UnavailableError("the server's answer to a known request has the wrong shape")
                group.collect(answer, read, outputs)
        if outputs.status.any():
            raise UnavailableError("the server refused a known request, which is valid")
        result = outputs.result(read, int(answer["fingerprint"][0, 0]))
        check_self_test(templates, roles, result)
        return templates, roles, result

    def _count_batches(self) -> int:
        with self._connection() as (client, call):
            return sum(version.execution_count for version in client.get_inference_statistics(**call).model_stats)

    @contextmanager
    def _connection(self) -> Iterator[tuple[Any, dict[str, Any]]]:
        """A new one, so that a server which accepts no more fails. With it come the keywords of each call."""
        access, credentials = self.access, None
        options: list[tuple[str, Any]] = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if access.tls:
            pems = [text.encode() if text else None for text in (access.ca, access.key, access.certificate)]
            credentials = grpc.ssl_channel_credentials(*pems)
        if access.server_name:
            options.append(("grpc.ssl_target_name_override", access.server_name))
        headers = {"triton-grpc-protocol-token": access.token} if access.token else None
        try:
            with triton.InferenceServerClient(f"dns:///{access.url}", creds=credentials, channel_args=options) as one:
                yield one, {"model_name": access.model, "headers": headers, "client_timeout": self.timeout}
        except InferenceServerException as error:
            message = " ".join(error.message().split())[:300]
            if error.status() == str(grpc.StatusCode.DEADLINE_EXCEEDED):
                raise SilenceError(f"{access.url} gave no answer within {self.timeout:g} s") from None
            kind = SilenceError if "maximum queue size" in message else UnavailableError
            raise kind(f"{access.url} failed a known request: {message}") from None


def _inputs(tensors: protocol.Tensors) -> list[Any]:
    return [
        triton.InferInput(port.name, tensors[port.name].shape, port.datatype).set_data_from_numpy(tensors[port.name])
        for port in protocol.PADDED.inputs
    ]
