"""One server as a client knows it, and load balancing over several."""

import threading
import time
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.client.call import Call, CropsCall, fingerprint_call
from conan_engine.client.pacing import GRPC, HOST_MEMORY, HTTP, Pacing
from conan_engine.client.settings import Target
from conan_engine.client.shared_memory import SharedMemory
from conan_engine.client.transport import Request, Transport
from conan_engine.errors import (
    Cause,
    DeadlineError,
    ModelChangedError,
    OverloadedError,
    ServerError,
    Setting,
    TemplateError,
    UnknownModelError,
)
from conan_engine.protocol import RECOGNISER, SEALED, Limits, Tensors
from conan_engine.protocol.limits import versions_differ

_LARGE_BYTES = 1 << 19
"""From this size on, a request isn't sent to a server that may still hold an abandoned one."""


class Replica:
    """The connection to one server, with its cached limits and its recent load and failures."""

    def __init__(self, target: Target, is_blocking: bool, shared_memory: bool) -> None:
        self.url = target.url
        self.limits: Limits | None = None
        self.fingerprint: int | None = None  # of its latest response
        self.has_shown_limits = False  # to a user, who may make the first call much later
        self.in_flight: set[object] = set()
        self.last_used = self.cooldown_until = 0.0
        self._target, self._is_blocking, self._connecting = target, is_blocking, threading.Lock()
        self._shared_memory = SharedMemory() if shared_memory and target.is_loopback else None
        self._connected: Transport | None = None
        self._version = ""  # that of the pinned fingerprint, or else the newest
        self._is_newest = True
        self._is_backed_up = False  # a request timed out over HTTP, and none was answered since

    @cached_property
    def _transport(self) -> Transport:
        with self._connecting:
            self._connected = self._connected or _connect(self._target, self._is_blocking)
        return self._connected

    @property
    def pacing(self) -> Pacing:
        """That of the route which rows on the host now take."""
        if self._shared_memory and self._shared_memory.is_open():
            return HOST_MEMORY
        return HTTP if self._target.protocol == "http" else GRPC

    @property
    def shares_gpu(self) -> bool:
        """Whether rows on a GPU should be offered to this server in the GPU's memory."""
        return bool(self._shared_memory and self._shared_memory.shares_gpu())

    async def query(self, method: str, timeout: float) -> dict[str, Any]:
        """Asks Triton's API about the server or the model."""
        fields = {"name": self._target.model} if method.startswith("Model") else {}
        return await self._transport.query(method, timeout, **fields)

    async def fetch_limits(self, timeout: float) -> Limits:
        """Reads the limits from the server, and caches them. With a pinned fingerprint, it also finds its version."""
        config = (await self.query("ModelConfig", timeout)).get("config", {})
        if self._target.fingerprint is not None:
            self._version, self._is_newest = await self._find_version(Limits.from_config(config), timeout)
        version = self._version
        if not version and versions_differ(config):  # after a rollback, the config's highest version isn't loaded
            version = next(iter(await self._loaded_versions(timeout)), "")
        self.limits = limits = Limits.from_config(config, version)
        return limits

    async def infer(self, call: Call[Any], part: Any, timeout: float) -> Tensors:
        """Sends one request. Raises `ModelChangedError` if this server's limits aren't those of the call."""
        cached = self.limits
        if cached is not call.limits and (cached or await self.fetch_limits(timeout)) != call.limits:
            raise ModelChangedError
        self.last_used = time.monotonic()
        try:
            if self._is_backed_up and call.size(part) >= _LARGE_BYTES:
                # HTTP can't cancel a request, so Triton holds one that timed out, and this tiny one queues behind it.
                # Without the wait, each timeout would add another large request to the server's memory.
                await self._ask_fingerprint(call.limits, self._version, timeout)
            transport, shared = self._transport, self._shared_memory
            if type(call) is CropsCall:
                answer = await self._infer_crops(call.request(part), timeout)
            else:
                shared_answer = await shared.infer(transport, call, part, self._version, timeout) if shared else None
                answer = shared_answer or await transport.infer(call.request(part), self._version, timeout)
            self._is_backed_up = False
        except (ServerError, TemplateError) as error:
            if cached and may_be_stale(error) and await self.fetch_limits(timeout) != call.limits:
                raise ModelChangedError from None
            raise
        fingerprint = answer["fingerprint"].item(0)
        if self._target.fingerprint not in (None, fingerprint):  # its version number now stands for another checkpoint
            self.limits = None
            raise ModelChangedError
        # A first fingerprint can't show whether the model has changed since a user read the limits.
        if fingerprint != self.fingerprint and (self.fingerprint is not None or self.has_shown_limits):
            self.limits = None
        self.fingerprint = fingerprint
        return answer

    async def share_buffer(self, size: int, timeout: float) -> NDArray[np.uint8] | None:
        """Returns `size` bytes that this server can read in place, or None if it can't share memory."""
        return await self._shared_memory.buffer(self._transport, size, timeout) if self._shared_memory else None

    async def _ask_fingerprint(self, limits: Limits, version: str, timeout: float) -> int | None:
        """Sends a request of one row to a version of the model, and returns the fingerprint in its answer."""
        call = fingerprint_call(limits)
        try:
            answer = await self._transport.infer(call.request(call.parts[0]), version, timeout)
        except TemplateError:  # a server of version 0.1 refuses rows of another norm, and says no more
            return None
        return int(answer["fingerprint"].item(0))

    async def _infer_crops(self, request: Request, timeout: float) -> Tensors:
        """Calls the ensemble. That ends in the newest version, so for an older one this takes its two steps in turn."""
        if self._is_newest:
            return await self._transport.infer(request, "", timeout)
        first, second = (request.header._replace(signature=signature) for signature in (RECOGNISER, SEALED))
        sealed = list((await self._transport.infer(request._replace(header=first), "", timeout)).values())
        return await self._transport.infer(request._replace(header=second, rows=sealed), self._version, timeout)

    async def _loaded_versions(self, timeout: float) -> list[str]:
        """Returns the numbers of the loaded versions, the newest first."""
        listed = (await self.query("ModelMetadata", timeout)).get("versions", ())
        return sorted((one for one in listed if one.isdecimal()), key=int, reverse=True)

    async def _find_version(self, limits: Limits, timeout: float) -> tuple[str, bool]:
        """Returns the loaded version that has the pinned fingerprint, and whether it is the newest."""
        versions, others = await self._loaded_versions(timeout), []
        for version in versions:
            if (fingerprint := await self._ask_fingerprint(limits, version, timeout)) is None:
                continue
            if fingerprint == self._target.fingerprint:
                return version, version == versions[0]
            others.append(str(fingerprint))
        target, found = self._target, ", ".join(others) or "none"
        message = f"{target.url} serves no version with the fingerprint {target.fingerprint}: it has {found}"
        raise UnknownModelError(message, Setting("Client.fingerprint"))

    def record_failure(self, error: ServerError, seconds: float) -> None:
        """Starts a cooldown in which other servers are preferred. It lasts longer after a slow failure."""
        if isinstance(error, OverloadedError):
            return
        self.cooldown_until = time.monotonic() + max(1, 5 * seconds)
        if isinstance(error, DeadlineError):
            self._is_backed_up = self._target.protocol == "http"
        else:  # it may restart with other settings; a slow one needs no more work
            self.limits = None
            if self._shared_memory:
                self._shared_memory.forget_refusal()

    def serves_same_model(self, other: "Replica") -> bool:
        """Returns whether nothing that is known tells the two servers' models apart."""
        same_limits = self.limits is None or other.limits is None or self.limits == other.limits
        return same_limits and self.fingerprint in (None, other.fingerprint)

    async def close(self) -> None:
        if self._connected:
            try:
                if self._shared_memory:
                    await self._shared_memory.close(self._connected)
            finally:
                await self._connected.close()


def _connect(target: Target, is_blocking: bool) -> Transport:
    """Opens the target's transport. Each protocol's library is imported only by the programs that use it."""
    if target.protocol == "grpc":
        from conan_engine.client.grpc import GrpcTransport

        return GrpcTransport(target, blocking=is_blocking)
    if is_blocking:
        from conan_engine.client.http_blocking import BlockingHttp

        return BlockingHttp(target)
    from conan_engine.client.http_async import AsyncHttp

    return AsyncHttp(target)


def may_be_stale(error: Exception) -> bool:
    """Returns whether an error could mean that the server now has a model with other limits than those cached."""
    if isinstance(error, TemplateError):
        return error.cause in (Cause.DIMENSION, Cause.TOO_LONG)
    return type(error) is ServerError


def choose_replica(
    replicas: list[Replica], tried: Collection[object] = (), pinned: Replica | None = None
) -> Replica | None:
    """Returns the least busy replica that isn't in `tried`, preferring those that aren't cooling down.

    While a replica with the same model as `pinned` is up, only such replicas are considered.
    """
    if len(replicas) == 1:
        return None if tried else replicas[0]
    now = time.monotonic()
    alike = [one for one in replicas if pinned is None or one.serves_same_model(pinned)]
    allowed = alike if any(one.cooldown_until <= now for one in alike) else replicas
    untried = (one for one in allowed if one not in tried)
    return min(untried, key=lambda one: (max(one.cooldown_until, now), len(one.in_flight), one.last_used), default=None)
