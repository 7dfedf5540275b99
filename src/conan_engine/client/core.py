"""What both clients do: pipelining, retries, failover and the rule that a result comes from one checkpoint."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

from conan_engine.arguments import Role
from conan_engine.client.call import Call, ModelChangedError
from conan_engine.client.replica import Replica, choose, may_be_stale
from conan_engine.client.retry import Patience, Retry
from conan_engine.client.runtime import Runtime, Task
from conan_engine.client.settings import Target, seconds
from conan_engine.errors import DeadlineError, InputError, ServerError, TemplateError, UnreachableError
from conan_engine.protocol import Group, Limits, Tensors, self_test_rows
from conan_engine.result import Outputs, Result
from conan_engine.templates import Templates

T = TypeVar("T")

_WINDOW_REQUESTS = 6
_WINDOW_BYTES = 32 << 20
"""What one call keeps in flight, for each server. A larger template goes alone."""
_STARTS = 5
_POLL_SECONDS = 0.1


class Core:
    def __init__(self, targets: list[Target], runtime: Runtime, patience: Patience, shared_memory: bool) -> None:
        self.runtime, self._patience = runtime, patience
        self.replicas = [Replica(target, runtime, shared_memory) for target in targets]
        self._owner: object = None
        self._had_contact = self._closed = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client holds connections, so it can't be pickled or deep-copied: make one in each process")

    async def limits(self) -> Limits:
        return (await self._home(self._patience))[1]

    async def aggregate(
        self, templates: Any, role: Role, lengths: Any, strict: bool = True, patience: Patience | None = None
    ) -> Result:
        if isinstance(templates, Iterator):
            templates = list(templates)  # a second start reads them again
        for _ in range(_STARTS):
            try:
                return await self._aggregate(templates, role, lengths, strict, patience or self._patience)
            except ModelChangedError:
                continue
        raise ServerError("the answers keep coming from different checkpoints, whose vectors can't be compared")

    async def wait_until_ready(self, timeout: float) -> None:
        end = time.monotonic() + seconds("the timeout", timeout, may_be_zero=True)
        while True:
            # Triton's health endpoints say yes even when the model's process is dead, so this is an inference.
            once = Patience(min(self._patience.timeout, max(end - time.monotonic(), 1)), retry_for=0)
            try:
                await self.aggregate([], "gallery", None, patience=once)
                return
            except (UnreachableError, DeadlineError):
                if time.monotonic() >= end:
                    raise
            await self.runtime.sleep(_POLL_SECONDS)

    async def statistics(self) -> list[dict[str, Any]]:
        self.check_usable()
        return [one for replica in self.replicas for one in await replica.statistics(self._patience.timeout)]

    async def close(self) -> None:
        was_closed, self._closed = self._closed, True
        if not was_closed and self._owner == self.runtime.owner():
            for replica in self.replicas:
                await replica.close()
            self.runtime.close()

    def check_usable(self) -> None:
        if self._closed:
            raise InputError("the client is closed")
        owner = self.runtime.owner()
        self._owner = self._owner or owner
        if self._owner != owner:  # two processes on one connection would get each other's answers
            raise InputError("the client was first used in another process or event loop: make one for each")

    async def _home(self, patience: Patience) -> tuple[Replica, Limits, bool]:
        """The server whose model a call is planned for, its limits, and whether they were only remembered."""
        self.check_usable()
        if (home := choose(self.replicas)) and (limits := home.limits):
            return home, limits, True

        async def describe(replica: Replica) -> tuple[Replica, Limits, bool]:
            return replica, await replica.describe(patience.timeout), False

        return await self._persist(describe, patience)

    async def _aggregate(self, templates: Any, role: Role, lengths: Any, strict: bool, patience: Patience) -> Result:
        home, limits, is_remembered = await self._home(patience)

        async def confirm_limits(refusals: Iterable[TemplateError]) -> None:
            if is_remembered and any(map(may_be_stale, refusals)):
                fresh = await self._persist(lambda replica: replica.describe(patience.timeout), patience, home)
                if fresh != limits:
                    home.limits = None
                    raise ModelChangedError from None

        try:
            read = Templates.read(templates, lengths, role, limits.dim, limits.max_rows, strict=strict).on_host()
        except TemplateError as refusal:
            await confirm_limits([refusal])
            raise
        if read.malformed:
            await confirm_limits(read.malformed.errors.values())
        if not len(read):
            return Outputs.empty(read).result(read, await self._fingerprint(home, limits, patience))
        call = Call(read, limits, strict)
        if len(call.groups) == 1:
            await self._complete(call, call.groups[0], home, patience)
        else:
            await self._pipeline(call, home, patience)
        if call.fingerprint is None and not strict:  # every request was refused
            call.fingerprint = await self._fingerprint(home, limits, patience)
        return call.result()

    async def _fingerprint(self, home: Replica, limits: Limits, patience: Patience) -> int:
        """Returns the model's fingerprint, which the server reports only in an inference response."""
        call = Call(
            Templates.read([self_test_rows(1, limits.dim, limits.row_norm)], None, "gallery", limits.dim), limits
        )
        await self._complete(call, call.groups[0], home, patience)
        if call.fingerprint is None and await home.describe(patience.timeout) != limits:
            raise ModelChangedError
        return call.result().fingerprint

    async def _complete(self, call: Call, group: Group | None, home: Replica, patience: Patience) -> None:
        while group:
            group = call.accept(group, await self._send(call, group, home, patience))

    async def _pipeline(self, call: Call, home: Replica, patience: Patience) -> None:
        window: deque[tuple[Group, Task]] = deque()
        most_requests, most_bytes = _WINDOW_REQUESTS * len(self.replicas), _WINDOW_BYTES * len(self.replicas)

        async def take_oldest() -> None:
            rest = call.accept(window[0][0], await self.runtime.finish(window[0][1]))
            window.popleft()
            await self._complete(call, rest, home, patience)

        try:
            for group in call.pending():
                while window and (
                    len(window) == most_requests
                    or call.size(group) + sum(call.size(sent) for sent, _ in window) > most_bytes
                ):
                    await take_oldest()
                self.check_usable()
                window.append((group, self.runtime.start(partial(self._send, call, group, home, patience))))
            while window:
                await take_oldest()
        finally:
            call.is_over = True
            for _, task in window:
                task.cancel()

    async def _send(self, call: Call, group: Group, home: Replica, patience: Patience) -> Tensors | TemplateError:
        try:
            return await self._persist(lambda one: one.infer(call, group, patience.timeout), patience, home, call)
        except TemplateError as refusal:
            return refusal

    async def _persist(
        self,
        attempt: Callable[[Replica], Awaitable[T]],
        patience: Patience,
        home: Replica | None = None,
        call: Call | None = None,
    ) -> T:
        """Tries one server after another, and then again, for as long as `Retry` allows."""
        retry, replica = None, choose(self.replicas, (), home)
        while True:
            assert replica is not None
            began = time.monotonic()
            replica.running.add(attempt)
            try:
                answer = await attempt(replica)
                self._had_contact = True
                return answer
            except (UnreachableError, DeadlineError) as error:
                failure = error.with_traceback(None)  # its frames hold the request
            finally:
                replica.running.discard(attempt)
            now = time.monotonic()
            replica.note_failure(failure, now - began)
            retry = retry or Retry(patience, self._had_contact, now)
            retry.note(replica, failure)
            self.check_usable()
            while not (replica := choose(self.replicas, retry.tried, home)):
                if (pause := retry.next_round(time.monotonic())) is None:
                    raise failure
                await self.runtime.sleep(pause)
                self.check_usable()
            if call and call.is_over:
                raise failure
