"""Rate limiting for Triton's warnings. Out of file descriptors, it repeats one as fast as it can write."""

import logging
import re
import threading
import time
from collections import Counter

_WINDOW_SECONDS = 10
_MAX_DISTINCT_LINES = 100
_MAX_LINE_LENGTH = 1000
_MAX_DROPPED_PER_SECOND = 5000
_TIMESTAMP = re.compile(r"^[WE]\d{4} [\d:.]+ +\d+ ")  # with the id of the process or thread
_OTHERS = "other lines"
_logger = logging.getLogger(__name__)


class LogLimiter:
    """Logs each distinct line once in a time window, up to a limit, and at the window's end counts what it dropped."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    def warn(self, line: str) -> None:
        """Logs or counts a line. In a flood it also sleeps, so that the full pipe slows the writer down."""
        line = line[:_MAX_LINE_LENGTH]
        key = _TIMESTAMP.sub("", line)
        with self._lock:
            if self._timer is None:
                self._timer = threading.Timer(_WINDOW_SECONDS, self.flush)
                self._timer.daemon = True
                self._timer.start()
            if key not in self._counts:
                if len(self._counts) < _MAX_DISTINCT_LINES:
                    _logger.warning("%s", line)
                else:
                    key = _OTHERS
            count = self._counts[key] = self._counts[key] + 1
        if count % 100 == 0:
            time.sleep(100 / _MAX_DROPPED_PER_SECOND)

    def flush(self) -> None:
        """Ends the window, and logs how many lines were dropped in it."""
        with self._lock:
            if self._timer:
                self._timer.cancel()
            others = self._counts.pop(_OTHERS, 0)
            for key, count in self._counts.items():
                if count > 1 and key:
                    _logger.warning("Triton logged this %s times: %s", f"{count:,}", key)
            if others:
                _logger.warning("Triton logged %s more lines, which aren't shown", f"{others:,}")
            self._counts, self._timer = Counter(), None
