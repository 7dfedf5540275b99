"""The bounded queue in a real server, the metrics, and the short form of the soak."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from conan_engine import DeadlineError, OverloadedError, ServerError, TemplateError
from conan_engine.client.http import HttpTransport
from conan_export.repository import Layout
from conan_export.serving.server import Timeouts, run_server
from helpers.servers import CRASH, HELD, PROTOCOLS, SMALL, Fleet, add_model, eventually, holding, metric
from helpers.soak import megabytes, soak
from helpers.support import assert_matches_oracle, faces, random_checkpoint


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Unsupervised, so that no probe is counted."""
    repository, checkpoint = tmp_path_factory.mktemp("repository"), random_checkpoint(**SMALL)
    add_model(repository, "narrow", checkpoint, code="faulty.py", layout=Layout(max_batch=1, max_queue=3))
    add_model(repository, "counted", checkpoint, code="faulty.py", layout=Layout(instances=2))
    add_model(repository, "abandoned", checkpoint, code="faulty.py", layout=Layout(max_batch=1))
    add_model(repository, "backlog", checkpoint, code="faulty.py")
    add_model(repository, "repeated", checkpoint)
    with run_server(repository, timeouts=Timeouts(hang=600)) as server:
        yield Fleet(server, repository, checkpoint)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_full_queue_refuses_while_the_model_is_busy_and_the_rest_are_right(pair, protocol):
    rng, folder, url = np.random.default_rng(0), pair.repository / "narrow", pair.server.metrics_url
    templates = [faces(rng, length, 128) for length in range(1, 17)]
    templates[0][0, 0] = HELD
    for note in (".busy", ".go"):
        (folder / note).unlink(missing_ok=True)
    with pair.client(protocol, "narrow", retry_for=0, batching=False) as client, ThreadPoolExecutor(16) as pool:
        try:
            calls = [pool.submit(client.aggregate, templates[:1], role="probe")]
            eventually((folder / ".busy").exists)
            calls += [pool.submit(client.aggregate, [rows], role="probe") for rows in templates[1:]]
            eventually(lambda: sum(call.done() for call in calls) == 12)
            assert all(isinstance(call.exception(), OverloadedError) for call in calls if call.done())
            eventually(lambda: metric(url, "conan_queued_requests", model="narrow") == 3)
        finally:
            (folder / ".go").touch()
        wait(calls)
        accepted = [(call, rows) for call, rows in zip(calls, templates, strict=True) if not call.exception()]
        assert len(accepted) == 4
        for call, rows in accepted:
            assert_matches_oracle(call.result(), pair.checkpoints, [rows], "probe")
        assert_matches_oracle(client.aggregate(templates[1:2], role=0), pair.checkpoints, templates[1:2], "probe")
    eventually(lambda: metric(url, "conan_refusals_total", cause="OVERLOADED") >= 12)
    eventually(lambda: metric(url, "conan_queue_duration_us", model="narrow") > 0)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_clients_that_give_up_on_queued_requests_harm_no_other(pair, protocol):
    rng, folder = np.random.default_rng(0), pair.repository / "narrow"
    held, rows = faces(rng, 3, 128), faces(rng, 5, 128)
    held[0, 0] = HELD
    (folder / ".go").unlink(missing_ok=True)
    with pair.client(protocol, "narrow", timeout=0.3, retry_for=0) as hasty:
        try:
            for _ in range(4):
                with pytest.raises((DeadlineError, OverloadedError)):
                    hasty.aggregate([held], role="probe")
        finally:
            (folder / ".go").touch()
    with pair.client(protocol, "narrow", retry_for=60) as client:
        assert_matches_oracle(client.aggregate([rows], role="probe"), pair.checkpoints, [rows], "probe")


def test_metrics_count_templates_rows_sizes_and_refusals(pair):
    rng = np.random.default_rng(0)
    with pair.client("grpc", "counted") as client:
        client.aggregate([faces(rng, length, 128) for length in (1, 2, 8, 9, 300)], role="probe")
        client.aggregate([faces(rng, 1, 128)] * 600, role="probe")  # through the model's own queue
        with pytest.raises(TemplateError):
            client.aggregate([np.zeros((2, 128))], role="probe")
    for value, lengths in ((1, [5]), (1, [0]), (CRASH, [1])):
        with pytest.raises(InferenceServerException):
            pair.infer("http", "counted", np.full((1, 4, 128), value, np.float32), lengths, [0])

    def counts():
        def read(name, **labels):
            return metric(pair.server.metrics_url, f"conan_{name}", model="counted", **labels)

        sizes = [read("template_rows_bucket", le=bound) for bound in (1, 2, 8, 16, 256, "+Inf")]
        causes = [read("refusals_total", cause=cause) for cause in ("VANISHING", "LENGTH", "FAILED", "ROLE")]
        return read("templates_total"), read("rows_total"), sizes, causes

    eventually(lambda: counts() == (605, 920, [601, 602, 603, 604, 604, 605], [1, 2, 1, 0]))


def test_requests_that_nobody_awaits_are_not_computed(pair, protocol):
    rng, url = np.random.default_rng(0), pair.server.metrics_url
    held, rows = faces(rng, 3, 128), faces(rng, 5, 128)
    held[0, 0] = HELD

    def counted(name, **labels):
        return metric(url, f"conan_{name}", model="abandoned", **labels)

    def give_up():
        with pair.client(protocol, "abandoned", timeout=0.3, retry_for=0) as hasty, pytest.raises(ServerError):
            hasty.aggregate([rows], role="probe")
        return counted("queued_requests")

    computed, abandoned = counted("rows_total"), counted("refusals_total", cause="ABANDONED")
    with pair.client(protocol, "abandoned") as client, ThreadPoolExecutor(1) as pool:
        with holding(pair, "abandoned") as await_busy:
            call = pool.submit(client.aggregate, [held], role="probe")
            await_busy()
            eventually(give_up)
            time.sleep(0.3)  # the model's clock started later than the client's
        call.result()
    eventually(lambda: counted("refusals_total", cause="ABANDONED") > abandoned and not counted("queued_requests"))
    eventually(lambda: counted("rows_total") > computed)


def test_after_a_timeout_over_http_no_more_large_requests_are_sent_until_the_server_answers(pair, monkeypatch):
    rng, sizes, infer = np.random.default_rng(0), [], HttpTransport.infer
    held, rows = faces(rng, 3, 128), faces(rng, 2048, 128)
    held[0, 0] = HELD

    async def noting_size(transport, request, *arguments):
        sizes.append(sum(map(len, request.rows)) // len(rows))
        return await infer(transport, request, *arguments)

    monkeypatch.setattr(HttpTransport, "infer", noting_size)
    options = {"timeout": 0.3, "retry_for": 0, "shared_memory": False}
    with pair.client("grpc", "backlog") as other, pair.client("http", "backlog", **options) as client:
        with ThreadPoolExecutor(1) as pool, holding(pair, "backlog") as await_busy:
            pool.submit(other.aggregate, [held], role="probe")
            await_busy()
            for _ in range(3):
                with pytest.raises(DeadlineError, match=r"within 0\.3 s"):
                    client.aggregate([rows], role="probe")
        assert sizes == [1, 0, 0]

        def is_answered():
            with suppress(ServerError):
                assert_matches_oracle(client.aggregate([rows], role="probe"), pair.checkpoints, [rows], "probe")
                return True

        eventually(is_answered)
        sizes.clear()
        is_answered()
        assert sizes == [1]


@pytest.mark.server
def test_a_short_soak(model_file):
    report = soak(model_file(**SMALL, row_norm=[0.1, 50.0])[0], seconds=6, clients=16, pause=0.05)
    calls = report["calls"]
    assert calls.pop("right") and all(outcome.startswith("refused ") for outcome in calls), report
    assert "refused TOO_LONG" in calls and not report["restarted"]


def test_repeating_a_workload_takes_no_more_memory(pair):
    """Each measured window sends 2,400 requests with 250 MB of rows, so a leak of 2 kB for each request shows.

    A leak grows in every window. A heap with no leak also grows now and then, by huge pages of 2 MiB, when no free
    block happens to fit a request. So private memory is judged by the median window.
    """
    rng, triton = np.random.default_rng(0), psutil.Process(pair.server.process.pid)
    small, queued = [faces(rng, 50, 128)], [faces(rng, 1, 128)] * 600

    def run(rounds):
        for client in clients * rounds:
            client.aggregate(small, role="probe")
            client.aggregate(queued, role="gallery")
            client.aggregate([small[0] * 0, *small], role="probe", strict=False)
            with pytest.raises(TemplateError):
                client.aggregate([small[0] * np.nan], role="probe")
        return megabytes(triton)

    with pair.client("grpc", "repeated") as grpc, pair.client("http", "repeated") as http:
        clients = [grpc, http]
        # The first sample comes once glibc's thread caches have filled, which takes a few hundred rounds.
        private, shared = np.transpose([run(rounds) for rounds in (400, 300, 300, 300)])
    assert np.median(np.diff(private)) < 4 and shared[-1] - shared[0] < 4, (private, shared)
