"""The logic of both clients: pipelining, retries, failover, and the rule that a result comes from one checkpoint."""

import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeVar

from conan_engine.arguments import Role
from conan_engine.client.call import Call
from conan_engine.client.replica import Replica, choose_replica, may_be_stale
from conan_engine.client.retry import RetryPolicy, RetryState
from conan_engine.client.runtime import Runtime, Task
from conan_engine.client.settings import Target, seconds
from conan_engine.errors import DeadlineError, InputError, ModelChangedError, TemplateError, UnreachableError, restarts
from conan_engine.protocol import Group, Limits, Tensors, self_test_rows
from conan_engine.result import Outputs, Result
from conan_engine.templates import Templates

T = TypeVar("T")

_WINDOW_REQUESTS = 6
_WINDOW_BYTES = 32 << 20
"""What one call keeps in flight, for each server. A larger template goes alone."""
_POLL_SECONDS = 0.1


class Core:
    """Carries out a client's calls.

    Each call is pinned to one replica: it is planned for that server's limits, and its requests go to the servers
    that have the same model.
    """

    def __init__(self, targets: list[Target], runtime: Runtime, policy: RetryPolicy, shared_memory: bool) -> None:
        self.runtime, self._policy = runtime, policy
        self.replicas = [Replica(target, runtime.is_blocking, shared_memory) for target in targets]
        self._owner: object = None
        self._had_contact = self._closed = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client holds connections, so it can't be pickled or deep-copied: make one in each process")

    async def limits(self) -> Limits:
        return (await self._pin_replica(self._policy))[1]

    async def aggregate(
        self, templates: Any, role: Role, lengths: Any, strict: bool = True, policy: RetryPolicy | None = None
    ) -> Result:
        if isinstance(templates, Iterator):
            templates = list(templates)  # a restart reads them again
        attempts = restarts()
        while True:
            with next(attempts):
                return await self._aggregate(templates, role, lengths, strict, policy or self._policy)

    async def wait_until_ready(self, timeout: float) -> None:
        end = time.monotonic() + seconds("the timeout", timeout, may_be_zero=True)
        while True:
            # Triton's health endpoints say yes even when the model's process is dead, so this is an inference.
            once = RetryPolicy(min(self._policy.timeout, max(end - time.monotonic(), 1)), retry_for=0)
            try:
                await self.aggregate([], "gallery", None, policy=once)
                return
            except (UnreachableError, DeadlineError):
                if time.monotonic() >= end:
                    raise
            await self.runtime.sleep(_POLL_SECONDS)

    async def query(self, method: str) -> list[dict[str, Any]]:
        self.check_usable()
        return [await replica.query(method, self._policy.timeout) for replica in self.replicas]

    async def statistics(self) -> list[dict[str, Any]]:
        return [stats for reply in await self.query("ModelStatistics") for stats in reply.get("model_stats", ())]

    async def close(self) -> None:
        was_closed, self._closed = self._closed, True
        if not was_closed and self._owner == self.runtime.owner():
            for replica in self.replicas:
                await replica.close()
            self.runtime.close()

    def check_usable(self) -> None:
        """Refuses a client that is closed, or that belongs to another process or event loop."""
        if self._closed:
            raise InputError("the client is closed")
        owner = self.runtime.owner()
        self._owner = self._owner or owner
        if self._owner != owner:  # two processes on one connection would get each other's answers
            raise InputError("the client was first used in another process or event loop: make one for each")

    async def _pin_replica(self, policy: RetryPolicy) -> tuple[Replica, Limits, bool]:
        """Returns the replica for a new call, its limits, and whether those came from the cache."""
        self.check_usable()
        if (pinned := choose_replica(self.replicas)) and (limits := pinned.limits):
            return pinned, limits, True

        async def fetch(replica: Replica) -> tuple[Replica, Limits, bool]:
            return replica, await replica.fetch_limits(policy.timeout), False

        return await self._with_retries(fetch, policy)

    async def _aggregate(self, templates: Any, role: Role, lengths: Any, strict: bool, policy: RetryPolicy) -> Result:
        pinned, limits, is_cached = await self._pin_replica(policy)

        async def confirm_limits(refusals: Iterable[TemplateError]) -> None:
            """Restarts the call if cached limits that refused a template are out of date."""
            if is_cached and any(map(may_be_stale, refusals)):
                fresh = await self._with_retries(lambda replica: replica.fetch_limits(policy.timeout), policy, pinned)
                if fresh != limits:
                    pinned.limits = None
                    raise ModelChangedError from None

        try:
            checked = Templates.read(templates, lengths, role, limits.dim, limits.max_rows, strict=strict).on_host()
        except TemplateError as refusal:
            await confirm_limits([refusal])
            raise
        if checked.malformed:
            await confirm_limits(checked.malformed.errors.values())
        if not len(checked):
            return Outputs.empty(checked).result(checked, await self._fingerprint(pinned, limits, policy))
        call = Call(checked, limits, strict)
        if len(call.groups) == 1:
            await self._complete(call, call.groups[0], pinned, policy)
        else:
            await self._pipeline(call, pinned, policy)
        if call.fingerprint is None and not strict:  # every request was refused
            call.fingerprint = await self._fingerprint(pinned, limits, policy)
        return call.result()

    async def _fingerprint(self, pinned: Replica, limits: Limits, policy: RetryPolicy) -> int:
        """Returns the model's fingerprint, which the server reports only in an inference response."""
        rows = self_test_rows(1, limits.dim, limits.row_norm)
        call = Call(Templates.read([rows], None, "gallery", limits.dim), limits)
        await self._complete(call, call.groups[0], pinned, policy)
        if call.fingerprint is None and await pinned.fetch_limits(policy.timeout) != limits:
            raise ModelChangedError
        return call.result().fingerprint

    async def _complete(self, call: Call, group: Group | None, pinned: Replica, policy: RetryPolicy) -> None:
        """Sends a group, and then whatever part of it the server left unanswered."""
        while group:
            group = call.accept(group, await self._send(call, group, pinned, policy))

    async def _pipeline(self, call: Call, pinned: Replica, policy: RetryPolicy) -> None:
        """Sends a call's groups with a bounded number in flight, and collects the responses in order."""
        window: deque[tuple[Group, Task]] = deque()

        def has_room(group: Group) -> bool:
            size = call.size(group) + sum(call.size(sent) for sent, _ in window)
            return len(window) < _WINDOW_REQUESTS * len(self.replicas) and size <= _WINDOW_BYTES * len(self.replicas)

        async def take_oldest() -> None:
            rest = call.accept(window[0][0], await self.runtime.result(window[0][1]))
            window.popleft()
            await self._complete(call, rest, pinned, policy)

        try:
            for group in call.pending():
                while window and not has_room(group):
                    await take_oldest()
                self.check_usable()
                window.append((group, self.runtime.start(partial(self._send, call, group, pinned, policy))))
            while window:
                await take_oldest()
        finally:
            call.is_finished = True
            for _, task in window:
                task.cancel()

    async def _send(self, call: Call, group: Group, pinned: Replica, policy: RetryPolicy) -> Tensors | TemplateError:
        try:
            return await self._with_retries(lambda one: one.infer(call, group, policy.timeout), policy, pinned, call)
        except TemplateError as refusal:
            return refusal

    async def _with_retries(
        self,
        attempt: Callable[[Replica], Awaitable[T]],
        policy: RetryPolicy,
        pinned: Replica | None = None,
        call: Call | None = None,
    ) -> T:
        """Makes `attempt` on one server after another, in rounds, for as long as the policy allows."""
        retry, replica = None, choose_replica(self.replicas, (), pinned)
        while True:
            assert replica is not None
            began = time.monotonic()
            replica.in_flight.add(attempt)
            try:
                answer = await attempt(replica)
                self._had_contact = True
                return answer
            except (UnreachableError, DeadlineError) as error:
                failure = error.with_traceback(None)  # its frames hold the request
            finally:
                replica.in_flight.discard(attempt)
            now = time.monotonic()
            replica.record_failure(failure, now - began)
            retry = retry or RetryState(policy, self._had_contact, now)
            retry.record_failure(replica, failure)
            self.check_usable()
            while not (replica := choose_replica(self.replicas, retry.tried, pinned)):
                if (pause := retry.next_round(time.monotonic())) is None:
                    raise failure
                await self.runtime.sleep(pause)
                self.check_usable()
            if call and call.is_finished:
                raise failure
