"""The model's queue by itself, on a clock that the tests move."""

import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conan_engine import OverloadedError
from conan_engine.protocol import PACKED, PADDED
from conan_engine.serving import request_queue
from conan_engine.serving.model import Request
from conan_engine.serving.request_queue import AbandonedError, Caller, RequestQueue, Sizes
from helpers.servers import eventually

MIB = 1 << 20


def request(size, templates=1, signature=PACKED):
    return Request(signature, np.broadcast_to(np.uint8(0), size), np.ones(templates, np.int32), None)


def caller(reply, timeout=math.inf, is_cancelled=bool, drop_rows=bool):
    return Caller(reply, is_cancelled, timeout, drop_rows)


@pytest.fixture(scope="module")
def clock():
    now = SimpleNamespace(seconds=0.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(request_queue, "time", SimpleNamespace(monotonic=lambda: now.seconds))
        yield now


def test_batches_keep_to_the_row_budget_and_the_queue_to_its_bounds(monkeypatch, clock):
    for name, value in {"MIN_BATCH_BYTES": 100, "MAX_BATCH_BYTES": 100, "QUEUE_BYTES": 400}.items():
        monkeypatch.setattr(request_queue, name, value)
    monkeypatch.setattr(request_queue, "QUEUE_TEMPLATES", 12)
    batches, replies = [], {}

    def answer(requests):
        batches.append((threading.current_thread().name, [one.rows.nbytes for one in requests]))
        if len(batches) == 4:
            raise MemoryError
        return requests

    queue = RequestQueue(answer, Sizes(100, 8, 8), math.inf, lambda: None)
    short = [request(30), request(60, 2)]
    assert queue.submit(short, None) is short
    long = [request(60), request(40), request(1), request(250), request(50), request(8, 8)]
    at_once = queue.submit([*long, request(1)], lambda index: caller(lambda answer: replies.update({index: answer})))
    queue.close()
    assert [type(one) for one in at_once] == [type(None)] * 4 + [OverloadedError, type(None), OverloadedError]
    assert batches == [("MainThread", [30, 60]), *(("request queue", rows) for rows in ([60, 40], [1], [250], [8]))]
    assert isinstance(replies.pop(3), MemoryError)
    assert len(replies) == 4 and all(answer is long[index] for index, answer in replies.items())


def test_a_batch_that_another_signature_cut_short_goes_to_the_queue(clock):
    """Computed at once, such batches would leave a mix of old and new clients waiting in Triton's unbounded queue."""
    queue = RequestQueue(list, Sizes(100, 8, 8), math.inf, lambda: None)
    assert queue.submit([request(1)], None) != [None]
    assert queue.submit([request(1, signature=PADDED)], lambda _: caller(id)) == [None]
    queue.close()


def test_full_batches_bypass_the_queue_only_until_a_backlog_could_have_grown(clock):
    may_end, full = threading.Event(), [request(1)] * 4

    def answer(requests):
        if threading.current_thread() is not threading.main_thread():
            may_end.wait()
        return requests

    def outcome(requests):
        return {type(one) for one in queue.submit(requests, lambda _: caller(id))}

    queue = RequestQueue(answer, Sizes(8, 16, 4), math.inf, lambda: None)
    assert [outcome(full) for _ in range(3)] == [{Request}] * 3
    assert outcome(full[:1]) == {Request}  # which shows that nothing had gathered
    outcomes = [outcome(full) for _ in range(8)]
    assert outcomes[:4] == [{Request}] * 3 + [{type(None)}] and outcomes[-1] == {OverloadedError}
    may_end.set()
    eventually(lambda: not queue._working)
    assert outcome(full) == {Request}
    queue.close()


def test_a_stuck_worker_stops_the_hand_offs_that_triton_counts_as_batches(clock):
    began, may_end = threading.Event(), threading.Event()

    def answer(requests):
        began.set()
        may_end.wait()
        return requests

    queue = RequestQueue(answer, Sizes(100, 1, 1), 3, lambda: None)
    submit = threading.Thread(target=queue.submit, args=[[request(1)], lambda _: caller(id)])
    queue.submit([request(1)], lambda _: caller(id))
    began.wait()
    clock.seconds += 2
    assert queue.submit([request(1)], lambda _: caller(id)) == [None]
    clock.seconds += 2
    submit.start()
    submit.join(0.1)
    assert submit.is_alive() and len(queue) == 1
    may_end.set()
    submit.join()
    queue.close()


def simulate(clock, clients, cost, seconds):
    """Runs clients that send again as soon as they have an answer or give up. Returns each one's timely answers.

    A client is its timeout, and whether its requests state that. A request takes `cost` seconds to compute.
    """
    start, answered, sent, finished = clock.seconds, [0] * len(clients), {}, []

    def send(index):
        (timeout, is_stated), deadline = clients[index], clock.seconds + clients[index][0]
        sent[index] = deadline

        def reply(answer):
            if sent.get(index) == deadline:
                answered[index] += clock.seconds <= deadline and not isinstance(answer, Exception)
                del sent[index]

        return caller(reply, timeout if is_stated else math.inf, lambda: not is_stated and clock.seconds > deadline)

    def send_all():
        idle = [index for index in range(len(clients)) if sent.get(index, -1) < clock.seconds]
        queue.submit([request(4 * MIB) for _ in idle], lambda position: send(idle[position])) if idle else None

    def answer(requests):
        for _ in requests:
            clock.seconds += cost
            if clock.seconds < start + seconds:
                send_all()
            else:
                finished.append(True)
        return requests

    queue = RequestQueue(answer, Sizes(10_000, 1024, 1024), math.inf, lambda: None)
    send_all()
    eventually(lambda: finished)
    queue.close()
    return answered


@given(count=st.integers(8, 64), cost=st.floats(0.01, 0.05), is_stated=st.booleans())
def test_impatient_clients_still_get_most_of_the_capacity(clock, count, cost, is_stated):
    answered = simulate(clock, [(0.5, is_stated)] * count, cost, 10)
    assert sum(answered) >= 0.8 * 10 / cost


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_patient_client_among_impatient_ones_is_not_starved(clock, is_stated):
    *impatient, patient = simulate(clock, [*[(0.5, is_stated)] * 48, (60, is_stated)], 0.02, 10)
    assert patient >= 10 and sum(impatient) >= 380


def test_a_late_request_waits_for_those_that_are_in_time(clock):
    replies = []

    def answer(requests):
        if not replies:  # the first batch, during which all the others grow late
            clock.seconds += 0.8
        return requests

    queue = RequestQueue(answer, Sizes(100, 1, 1), math.inf, lambda: None)
    timeouts = [1, 0.5, 1, 60]

    def caller_of(index):
        return caller(lambda answer: replies.append((index, type(answer))), timeouts[index])

    queue.submit([request(1)] * 4, caller_of)
    queue.close()
    assert replies == [(0, Request), (1, AbandonedError), (3, Request), (2, Request)]


def test_a_large_request_that_was_cancelled_before_its_handover_is_not_computed(clock):
    replies = []
    queue = RequestQueue(list, Sizes(100, 1, 1), math.inf, lambda: None)
    queue.submit([request(MIB), request(1)], lambda _: caller(replies.append, is_cancelled=lambda: True))
    queue.close()
    assert list(map(type, replies)) == [AbandonedError, Request]  # the small one costs less than asking about it


def burst(clock, requests, timeouts, cost):
    """Submits requests at once, after one of 4 MiB and 128 templates. Returns those shed, and those answered."""
    shed, answers, warmed = [], {}, []

    def answer(requests):
        clock.seconds += sum(map(cost, requests))
        return requests

    def caller_of(index):
        return caller(
            lambda answer: answers.update({index: answer}), timeouts[index], drop_rows=lambda: shed.append(index)
        )

    queue = RequestQueue(answer, Sizes(200, 128, 1), math.inf, lambda: None)
    queue.submit([request(4 * MIB, 128, PADDED)], lambda _: caller(warmed.append))
    eventually(lambda: warmed)
    queue.submit(requests, caller_of)
    queue.close()
    assert (len(answers), queue._bytes, queue._templates) == (len(requests), 0, 0)
    return shed, [index for index, answer in answers.items() if not isinstance(answer, AbandonedError)]


def test_a_burst_holds_only_the_rows_that_can_be_computed_in_time(clock):
    shed, answered = burst(clock, [request(4 * MIB, 128)] * 30, [0.95] * 29 + [60], lambda _: 0.1)
    assert shed == list(range(10, 29)) and set(answered).isdisjoint(shed) and 29 in answered


@pytest.mark.parametrize("timeout", [math.inf, 0.2])
def test_requests_that_may_be_given_up_sooner_shed_no_other(clock, timeout):
    shed, _ = burst(
        clock, [*[request(MIB // 2, 16)] * 100, request(4 * MIB, 128)], [timeout] * 100 + [1], lambda _: 0.1
    )
    assert not shed


def test_shed_requests_leave_room_for_others_and_are_all_refused(clock):
    shed, answered = burst(clock, [*[request(4 * MIB, 128)] * 205, request(1)], [0.95] * 205 + [60], lambda _: 0.1)
    assert len(shed) == 195 and 205 in answered


@given(
    shapes=st.lists(st.tuples(st.integers(1, 8), st.integers(1, 128)), min_size=2, max_size=40),
    per_mib=st.floats(0, 0.01),
    per_template=st.floats(0, 0.001),
)
def test_a_request_that_would_be_in_time_is_never_shed(clock, shapes, per_mib, per_template):
    def cost(one):
        return per_mib * one.rows.nbytes / MIB + per_template * len(one.lengths)

    requests = [request(size * MIB, templates) for size, templates in shapes]
    shed, _ = burst(clock, requests, [sum(map(cost, requests)) + 1e-3] * len(requests), cost)
    assert not shed
