"""One server as a client knows it, and the choice among several."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection
from functools import cached_property
from typing import Any

from conan_engine.client.call import Call, ModelChangedError
from conan_engine.client.runtime import Runtime
from conan_engine.client.settings import Target
from conan_engine.client.sharing import Sharing
from conan_engine.client.transport import Transport
from conan_engine.errors import Cause, OverloadedError, ServerError, TemplateError
from conan_engine.protocol import Group, Limits, Tensors


class Replica:
    def __init__(self, target: Target, runtime: Runtime, shared_memory: bool) -> None:
        self.limits: Limits | None = None
        self.fingerprint: int | None = None  # of its latest answer
        self.running: set[object] = set()
        self.last_used = self.rests_until = 0.0
        self._target, self._runtime, self._connecting = target, runtime, threading.Lock()
        self._sharing = Sharing() if shared_memory and target.is_loopback else None
        self._connected: Transport | None = None

    @cached_property
    def _transport(self) -> Transport:
        with self._connecting:
            self._connected = self._connected or self._runtime.connect(self._target)
        return self._connected

    async def describe(self, timeout: float) -> Limits:
        """Reads the limits anew."""
        limits = self.limits = Limits.from_config(await self._transport.config(timeout))
        return limits

    async def statistics(self, timeout: float) -> list[dict[str, Any]]:
        return await self._transport.statistics(timeout)

    async def infer(self, call: Call, group: Group, timeout: float) -> Tensors:
        remembered = self.limits
        if remembered is not call.limits and (remembered or await self.describe(timeout)) != call.limits:
            raise ModelChangedError
        self.last_used = time.monotonic()
        try:
            answer = await self._sharing.infer(self._transport, call, group, timeout) if self._sharing else None
            answer = answer or await self._transport.infer(call.request(group), timeout)
        except (ServerError, TemplateError) as error:
            if remembered and may_be_stale(error) and await self.describe(timeout) != call.limits:
                raise ModelChangedError from None
            raise
        fingerprint = answer["fingerprint"].item(0)
        if self.fingerprint not in (None, fingerprint):
            self.limits = None
        self.fingerprint = fingerprint
        return answer

    def note_failure(self, error: ServerError, seconds: float) -> None:
        """Puts it behind the others, for longer the more time its failure cost."""
        if not isinstance(error, OverloadedError):
            self.limits, self.rests_until = None, time.monotonic() + max(1, 5 * seconds)
            if self._sharing:
                self._sharing.forget_refusal()

    def is_like(self, other: Replica) -> bool:
        """Whether, for all that is known, they serve the same model."""
        same_limits = self.limits is None or other.limits is None or self.limits == other.limits
        return same_limits and self.fingerprint in (None, other.fingerprint)

    async def close(self) -> None:
        if self._connected:
            try:
                if self._sharing:
                    await self._sharing.close(self._connected)
            finally:
                await self._connected.close()


def may_be_stale(error: Exception) -> bool:
    """Whether the cause could be that a model with other limits has taken the place of the one remembered."""
    if isinstance(error, TemplateError):
        return error.cause in (Cause.DIMENSION, Cause.TOO_LONG)
    return type(error) is ServerError


def choose(replicas: list[Replica], tried: Collection[object] = (), home: Replica | None = None) -> Replica | None:
    """The least busy one that isn't resting or `tried`. While any that is like `home` is up, only those count."""
    if len(replicas) == 1:
        return None if tried else replicas[0]
    now = time.monotonic()
    alike = [one for one in replicas if home is None or one.is_like(home)]
    allowed = alike if any(one.rests_until <= now for one in alike) else replicas
    untried = (one for one in allowed if one not in tried)
    return min(untried, key=lambda one: (max(one.rests_until, now), len(one.running), one.last_used), default=None)
