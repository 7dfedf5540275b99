"""`stream` of both clients against the real server, and what is particular to asyncio."""

import asyncio
import itertools
import queue
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from conan_engine import AsyncClient, Cause, InputError, TemplateError
from helpers.clients import several_requests, some_templates
from helpers.servers import eventually
from helpers.support import alternating_roles, assert_matches_oracle


def test_results_come_in_order_with_their_roles(fleet, protocol, connect):
    templates = some_templates(*np.random.default_rng(0).integers(1, 30, 1500), 5000)
    roles, client = alternating_roles(len(templates)), connect(fleet.url(protocol))
    expected = client.aggregate(templates, role=roles)
    results = list(client.stream(zip(templates, roles, strict=True)))
    assert [one.index for one in results] == list(range(len(templates)))
    assert {one.fingerprint for one in results} == {fleet.checkpoints["d128"].fingerprint}
    np.testing.assert_allclose([one.vector for one in results], expected.vectors, atol=1e-5)
    np.testing.assert_allclose(np.concatenate([one.weights for one in results]), expected.weights.packed, atol=1e-5)
    assert list(client.stream([], role="probe")) == []


@pytest.mark.parametrize("length", [1, 1024])
def test_an_endless_source_is_read_only_a_little_ahead(fleet, connect, length):
    (rows,), read = some_templates(length), itertools.count()
    results = connect(fleet.url("grpc")).stream((rows for _ in read), role="probe")
    tracemalloc.start()
    taken = sum(1 for _ in itertools.islice(results, 400))  # up to 200 MiB
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    results.close()
    eventually(lambda: "conan stream" not in [thread.name for thread in threading.enumerate()])
    assert peak < 100 << 20 and next(read) <= taken + 2048


def test_a_source_may_fill_one_buffer_again(fleet, connect):
    templates, buffer = some_templates(*[4] * 200), np.empty((4, 128), np.float32)

    def source():
        for buffer[:] in templates:
            yield buffer

    client = connect(fleet.url("grpc"))
    vectors = [one.vector for one in client.stream(source(), role="gallery")]
    np.testing.assert_allclose(vectors, client.aggregate(templates, role="gallery").vectors, atol=1e-5)


def spoiled():
    templates = some_templates(*[3] * 60)
    templates[7][0, 0], templates[8][:], templates[59][1, 1] = np.nan, 0, np.inf
    templates[20], templates[31] = np.ones((0, 128)), np.ones((3, 64))
    return templates, {
        7: Cause.MAGNITUDE,
        8: Cause.VANISHING,
        20: Cause.NO_ROWS,
        31: Cause.DIMENSION,
        59: Cause.MAGNITUDE,
    }


def test_a_refusal_is_raised_in_its_turn(fleet, connect):
    seen = []
    with pytest.raises(TemplateError) as caught:
        seen.extend(one.index for one in connect(fleet.url("grpc")).stream(spoiled()[0], role="probe"))
    assert (seen, caught.value.template, caught.value.cause) == (list(range(7)), 7, Cause.MAGNITUDE)


def test_refusals_can_be_reported_and_skipped(fleet, connect):
    (templates, causes), refusals, client = spoiled(), [], connect(fleet.url("grpc"))
    results = list(client.stream(templates, role="probe", on_refusal=refusals.append))
    assert [(one.template, one.cause) for one in refusals] == list(causes.items())
    assert [one.index for one in results] == [i for i in range(60) if i not in causes]
    expected = client.aggregate([templates[one.index] for one in results], role="probe")
    np.testing.assert_allclose([one.vector for one in results], expected.vectors, atol=1e-5)


def test_a_failing_source_ends_the_stream_after_its_results(fleet, connect):
    def source():
        yield from some_templates(2, 3)
        raise OSError("the camera is gone")

    seen = []
    with pytest.raises(OSError, match="camera"):
        seen.extend(one.index for one in connect(fleet.url("grpc")).stream(source(), role="probe"))
    assert seen == [0, 1]


@pytest.mark.parametrize(
    ("items", "role", "words"),
    [
        (some_templates(2), None, "pair"),
        (some_templates(2), ["probe"], "one role"),
        (some_templates(2), "prob", "template 0 has an unknown role"),
        ([*some_templates(2), np.ones((2, 128), int)], "probe", "template 1 is int64"),
    ],
)
def test_a_misused_stream(fleet, connect, items, role, words):
    with pytest.raises(InputError, match=words):
        list(connect(fleet.url("grpc")).stream(items, role=role))


def test_a_result_does_not_wait_for_the_next_template(fleet):
    source, (rows,) = queue.Queue(), some_templates(2)
    with fleet.client("grpc", "d128") as client:
        results = client.stream((rows for _ in iter(source.get, None)), role="probe")
        for index in range(3):
            source.put(True)
            assert next(results).index == index
        source.put(None)
        assert not list(results)


def test_an_asynchronous_source_may_wait_for_results(fleet):
    async def main():
        wanted = asyncio.Semaphore(1)

        async def source():
            for rows in some_templates(2, 3, 4):
                await wanted.acquire()
                yield rows

        async with AsyncClient(fleet.url("grpc"), model="d128") as client:
            return [wanted.release() or len(one.weights) async for one in client.stream(source(), role="probe")]

    assert asyncio.run(main()) == [2, 3, 4]


def test_many_tasks_share_a_client(fleet, protocol):
    calls = [several_requests(), some_templates(3000), *(some_templates(n, 2, seed=n) for n in range(1, 50))]

    async def main():
        async with AsyncClient(fleet.url(protocol), model="d128") as client:
            return await asyncio.gather(*(client.aggregate(templates, role="gallery") for templates in calls))

    for templates, result in zip(calls, asyncio.run(main()), strict=True):
        assert_matches_oracle(result, fleet.checkpoints["d128"], templates, "gallery")


def test_a_cancelled_call_leaves_no_task_and_a_sound_client(fleet, protocol, wire):
    line, templates = wire(fleet.url(protocol)), several_requests()

    async def main():
        async with AsyncClient(line.url, model="d128") as client:
            await client.wait_until_ready()
            line.is_deaf = True
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.aggregate(templates, role="probe"), 0.2)
            line.cut()
            line.is_deaf = line.is_cut = False
            result = await client.aggregate(templates, role="probe")
        await asyncio.wait_for(asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}), 30)
        return result

    assert_matches_oracle(asyncio.run(main()), fleet.checkpoints["d128"], templates, "probe")


def test_another_event_loop_is_refused(fleet):
    client = AsyncClient(fleet.url("http"), model="d128")
    with asyncio.Runner() as first:
        assert first.run(client.limits()).dim == 128
        with pytest.raises(InputError, match="event loop"):
            asyncio.run(client.limits())
        first.run(client.close())


def test_the_blocking_client_works_inside_an_event_loop(fleet):
    async def main():  # as in a notebook
        with fleet.client("grpc", "d128") as client:
            return [one.index for one in client.stream(several_requests(), role="probe")]

    assert asyncio.run(main()) == list(range(8))


def test_a_thread_that_outlives_the_main_one_can_stream_and_make_large_calls(fleet, protocol):
    script = f"""if True:
        import threading, numpy as np
        from conan_engine import Client
        client, rows = Client({fleet.url(protocol)!r}, model="d128"), np.random.rand(100, 300, 128)

        def work():
            threading.main_thread().join()
            streamed = [one.vector for one in client.stream(rows, role="probe")]
            print(np.array_equal(streamed, client.aggregate(rows, role="probe").vectors))

        threading.Thread(target=work).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
