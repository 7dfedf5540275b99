"""The rate limit on Triton's warnings."""

from conan_export.serving import log_limiter
from conan_export.serving.log_limiter import LogLimiter
from helpers.servers import eventually


def test_a_flood_is_counted_and_slowed_and_hides_no_other_line(caplog, monkeypatch):
    monkeypatch.setattr(log_limiter, "_WINDOW_SECONDS", 600)
    monkeypatch.setattr(log_limiter.time, "sleep", (sleeps := []).append)
    limiter, lines = LogLimiter(), [f"E0102 15:28:14.{n} 7528 a.cc:358] no descriptors" for n in range(1000)]
    for line in [*lines, "something else"]:
        limiter.warn(line)
    limiter.flush()
    assert caplog.messages == [lines[0], "something else", "Triton logged this 1,000 times: a.cc:358] no descriptors"]
    assert sleeps


def test_distinct_and_long_lines_are_bounded(caplog, monkeypatch):
    monkeypatch.setattr(log_limiter, "_WINDOW_SECONDS", 600)
    limiter = LogLimiter()
    for number in range(150):
        limiter.warn(f"{number} {'x' * 5000}")
    limiter.flush()
    assert caplog.messages[100:] == ["Triton logged 50 more lines, which aren't shown"]
    assert max(map(len, caplog.messages)) == 1000


def test_a_window_ends_by_itself(caplog, monkeypatch):
    monkeypatch.setattr(log_limiter, "_WINDOW_SECONDS", 0.01)
    limiter = LogLimiter()
    eventually(lambda: limiter.warn("again") or caplog.messages.count("again") > 2)
    limiter.flush()
