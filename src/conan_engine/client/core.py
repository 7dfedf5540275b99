"""The logic of both clients: pipelining, retries, failover, and the rule that a result comes from one checkpoint."""

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from numbers import Integral
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from conan_engine.arguments import Role
from conan_engine.client.batching import SMALL_BYTES, Answer, Batcher
from conan_engine.client.call import Call, Wanted, fingerprint_call, plan_call
from conan_engine.client.cuda_region import CudaCall
from conan_engine.client.pacing import CROPS, CUDA_MEMORY, Pacing
from conan_engine.client.replica import Replica, choose_replica, may_be_stale
from conan_engine.client.retry import RetryPolicy, RetryState
from conan_engine.client.runtime import Runtime, Task
from conan_engine.client.settings import Target, seconds
from conan_engine.errors import (
    Cause,
    DeadlineError,
    InputError,
    ModelChangedError,
    OverloadedError,
    ServerError,
    SharedMemoryError,
    TemplateError,
    TooLargeError,
    UnreachableError,
    restarts,
)
from conan_engine.protocol import Limits, Tensors, read_crops
from conan_engine.result import Outputs, Result
from conan_engine.templates import Templates

T = TypeVar("T")
_Plan = Callable[[Templates, Limits, Wanted, int], Call[Any]]

_WINDOW_REQUESTS = 6
"""The most requests that one call keeps in flight for each server. Its `Pacing` bounds their bytes."""
_POLL_SECONDS = 0.1


class _SplitError(Exception):
    """A request was too large, so its call must be planned again with smaller ones."""


class Core:
    """Carries out a client's calls.

    Each call is pinned to one replica: it is planned for that server's limits, and its requests go to the servers
    that have the same model.
    """

    def __init__(
        self, targets: list[Target], runtime: Runtime, policy: RetryPolicy, shared_memory: bool, batching: bool
    ) -> None:
        self.runtime, self._policy = runtime, policy
        self.replicas = [Replica(target, runtime.is_blocking, shared_memory) for target in targets]
        self._batcher = Batcher(runtime, len(targets)) if batching else None
        self._accepted_bytes = sys.maxsize  # of rows in a request; lowered each time that one is refused as too large
        self._owner: object = None
        self._had_contact = self._closed = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client holds connections, so it can't be pickled or deep-copied: make one in each process")

    async def limits(self) -> Limits:
        replica, limits, _ = await self._pin_replica(self._policy)
        replica.has_shown_limits = True
        return limits

    async def refresh_limits(self, fingerprint: int | None) -> Limits:
        self.check_usable()

        async def fetch(replica: Replica) -> Limits:
            replica.has_shown_limits = True
            return await replica.fetch_limits(self._policy.timeout)

        answered = [one for one in self.replicas if fingerprint is not None and one.fingerprint == fingerprint]
        return await self._with_retries(fetch, self._policy, among=answered)

    async def aggregate(
        self, templates: Any, role: Role, lengths: Any, wanted: Wanted, policy: RetryPolicy | None = None
    ) -> Result:
        if not isinstance(wanted.weights, (bool, np.bool_)):
            raise InputError("weights says whether to return the rows' weights, so it must be True or False")
        if type(templates) is not list and isinstance(templates, Iterator):
            templates = list(templates)  # a restart reads them again
        attempts = restarts()
        while True:
            with next(attempts):
                return await self._aggregate(templates, role, lengths, wanted, policy or self._policy)

    async def buffer(self, rows: int, dtype: DTypeLike) -> NDArray[Any]:
        if isinstance(rows, bool) or not isinstance(rows, Integral) or rows < 1:
            raise InputError(f"a buffer must have a positive whole number of rows, not {rows!r}")
        if dtype not in (np.float16, np.float32, "float16", "float32", "f2", "f4"):
            raise InputError(f"a buffer must be float16 or float32, not {dtype!r}")
        shape = int(rows), (await self.limits()).dim
        size = math.prod(shape) * np.dtype(dtype).itemsize
        for replica in self.replicas:
            if (memory := await replica.share_buffer(size, self._policy.timeout)) is not None:
                return memory.view(dtype).reshape(shape)
        return np.zeros(shape, dtype)

    async def wait_until_ready(self, timeout: float) -> None:
        end = time.monotonic() + seconds("the timeout", timeout, may_be_zero=True)
        while True:
            # Triton's health endpoints say yes even when the model's process is dead, so this is an inference.
            once = RetryPolicy(min(self._policy.timeout, max(end - time.monotonic(), 1)), retry_for=0)
            try:
                await self.aggregate([], "gallery", None, Wanted(), once)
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

    async def _fetch_limits(self, pinned: Replica, policy: RetryPolicy) -> Limits:
        return await self._with_retries(lambda replica: replica.fetch_limits(policy.timeout), policy, pinned)

    async def _aggregate(self, templates: Any, role: Role, lengths: Any, wanted: Wanted, policy: RetryPolicy) -> Result:
        pinned, limits, is_cached = await self._pin_replica(policy)
        if wanted.crops and not limits.max_crops:
            if is_cached:  # it may have been given one since
                pinned.limits = None
                raise ModelChangedError
            raise ServerError(
                f"{pinned.url} takes no crops, as its model has no recogniser: give the face models to "
                "`conan-engine export` or `conan-engine serve`, as docs/guides/serving-crops.md shows"
            )
        try:
            if wanted.crops:
                checked = read_crops(templates, role, limits.dim, limits.max_crops, strict=wanted.strict)
            else:
                checked = Templates.read(templates, lengths, role, limits.dim, limits.max_rows, strict=wanted.strict)
        except TemplateError as refusal:
            if is_cached:
                await self._confirm_limits([refusal], pinned, limits, policy)
            raise
        if checked.malformed and is_cached:
            await self._confirm_limits(checked.malformed.errors.values(), pinned, limits, policy)
        size = checked.offsets.item(-1) * limits.dim * 4
        if not size:
            outputs, fingerprint = Outputs.empty(checked), await self._fingerprint(pinned, limits, policy)
        elif self._batcher and size <= SMALL_BYTES and not wanted.crops:
            outputs, fingerprint = await self._batcher.submit(self._compute, checked.on_host(), pinned, limits, wanted)
        else:
            outputs, fingerprint = await self._compute(checked, pinned, limits, wanted)
        if pinned.limits is not limits and Cause.ROW_NORM in outputs.status:  # the message gives the new model's range
            limits = pinned.limits or await self._fetch_limits(pinned, policy)
        result = outputs.result(checked, fingerprint, limits.row_norm, wanted.strict)
        if not wanted.weights:
            result.weights.packed = None
        return result

    async def _confirm_limits(
        self, refusals: Iterable[TemplateError], pinned: Replica, limits: Limits, policy: RetryPolicy
    ) -> None:
        """Restarts the call if cached limits that refused a template are out of date."""
        if any(map(may_be_stale, refusals)) and await self._fetch_limits(pinned, policy) != limits:
            pinned.limits = None
            raise ModelChangedError from None

    async def _compute(self, templates: Templates, pinned: Replica, limits: Limits, wanted: Wanted) -> Answer:
        """Sends checked templates by the best route that every server has, as any of them may get a request."""
        if templates.device is not None and limits.packed and all(one.shares_gpu for one in self.replicas):
            try:
                return await self._compute_as(CudaCall, CUDA_MEMORY, templates, pinned, limits, wanted)
            except SharedMemoryError as error:
                logging.getLogger(__name__).info("CUDA tensors go through the host: %s", error)
        pacing = CROPS if wanted.crops else min(one.pacing for one in self.replicas)
        return await self._compute_as(plan_call, pacing, templates.on_host(), pinned, limits, wanted)

    async def _compute_as(
        self, plan: _Plan, pacing: Pacing, templates: Templates, pinned: Replica, limits: Limits, wanted: Wanted
    ) -> Answer:
        """Sends templates by one route, again in smaller requests for as long as one is refused for its size."""
        policy, request_bytes = self._policy, pacing.request_bytes(templates.offsets.item(-1) * limits.dim * 4)
        while True:
            call = plan(templates, limits, wanted, min(request_bytes, self._accepted_bytes))
            try:
                if len(call.parts) == 1:
                    await self._complete(call, call.parts[0], pinned, policy)
                else:
                    await self._pipeline(call, request_bytes * pacing.window, pinned, policy)
                break
            except _SplitError:
                continue
        if call.fingerprint is None and not wanted.strict:  # every request was refused
            call.fingerprint = await self._fingerprint(pinned, limits, policy)
        return call.finish(), call.fingerprint or 0

    async def _fingerprint(self, pinned: Replica, limits: Limits, policy: RetryPolicy) -> int:
        """Returns the model's fingerprint, which the server reports only in an inference response."""
        call = fingerprint_call(limits)
        await self._complete(call, call.parts[0], pinned, policy)
        if call.fingerprint is None and await pinned.fetch_limits(policy.timeout) != limits:
            raise ModelChangedError
        return call.fingerprint or call.outputs.result(call.templates, 0, limits.row_norm).fingerprint

    async def _complete(self, call: Call[Any], part: Any, pinned: Replica, policy: RetryPolicy) -> None:
        """Sends a part of a call, and then whatever of it the server left unanswered."""
        while part:
            part = call.accept(part, await self._send(call, part, pinned, policy))

    async def _pipeline(self, call: Call[Any], window_bytes: int, pinned: Replica, policy: RetryPolicy) -> None:
        """Sends a call's parts with a bounded number in flight, and collects the responses in order."""
        window: deque[tuple[Any, Task]] = deque()

        def has_room(part: Any) -> bool:
            size = call.size(part) + sum(call.size(sent) for sent, _ in window)
            return len(window) < _WINDOW_REQUESTS * len(self.replicas) and size <= window_bytes * len(self.replicas)

        async def take_oldest() -> None:
            rest = call.accept(window[0][0], await self.runtime.result(window[0][1]))
            window.popleft()
            await self._complete(call, rest, pinned, policy)

        try:
            for part in call.pending():
                while window and not has_room(part):
                    await take_oldest()
                self.check_usable()
                window.append((part, self.runtime.start(partial(self._send, call, part, pinned, policy))))
            while window:
                await take_oldest()
        finally:
            call.is_finished = True
            for _, task in window:
                task.cancel()

    async def _send(self, call: Call[Any], part: Any, pinned: Replica, policy: RetryPolicy) -> Tensors | TemplateError:
        try:
            return await self._with_retries(lambda one: one.infer(call, part, policy.timeout), policy, pinned, call)
        except TemplateError as refusal:
            return refusal
        except TooLargeError:
            if len(call.indices(part)) == 1:
                raise
            self._accepted_bytes = min(self._accepted_bytes, call.size(part) // 2)
            raise _SplitError from None

    async def _with_retries(
        self,
        attempt: Callable[[Replica], Awaitable[T]],
        policy: RetryPolicy,
        pinned: Replica | None = None,
        call: Call[Any] | None = None,
        among: list[Replica] | None = None,
    ) -> T:
        """Makes `attempt` on one server after another, in rounds, for as long as the policy allows.

        It uses the servers of `among`, or all if that has none.
        """
        replicas = among or self.replicas
        retry, replica = None, choose_replica(replicas, (), pinned)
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
            self._had_contact |= isinstance(failure, OverloadedError)  # so the address is right
            replica.record_failure(failure, now - began)
            retry = retry or RetryState(policy, self._had_contact, now)
            retry.record_failure(replica, failure)
            self.check_usable()
            while not (replica := choose_replica(replicas, retry.tried, pinned)):
                if (pause := retry.next_round(time.monotonic())) is None:
                    raise failure
                await self.runtime.sleep(pause)
                self.check_usable()
            if call and call.is_finished:
                raise failure
