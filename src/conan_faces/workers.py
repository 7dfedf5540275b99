"""Runs tasks on all cores, in bounded memory, and keeps their results so that an interrupted run can resume."""

import hashlib
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from conan_engine.errors import InputError
from conan_faces.faces import FACE, Embedded
from conan_kernels.cores import usable_cores

T = TypeVar("T")

MAX_BYTES_AHEAD = 2**30
"""The most memory that the inputs of the tasks in flight may hold."""

_COMMIT_SECONDS = 2  # the longest that finished work waits to be saved in the journal


class Task(NamedTuple, Generic[T]):
    """A piece of work for one thread."""

    context: T  # what the caller needs to use the result, with which it is returned
    key: str  # equal for tasks that have the same result
    run: Callable[[], Embedded]
    nbytes: int = 0  # the memory that its input holds until it has run


class Workers:
    """A pool of threads with a journal. ONNX Runtime, OpenCV, Pillow and PyAV all release the GIL."""

    def __init__(self, pool: ThreadPoolExecutor, ahead: int, journal: sqlite3.Connection, key: str, dim: int) -> None:
        self._pool, self._ahead, self._journal, self._key, self._dim = pool, ahead, journal, key, dim
        self._committed = time.monotonic()
        self.resumed = 0  # the number of rows that came from the journal

    def map(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[T, Embedded]]:
        """Yields each task's context and result, in order. At most `ahead` + 1 tasks are in flight.

        Their inputs hold at most `MAX_BYTES_AHEAD`, beside that of the newest.
        """
        pending: deque[tuple[T, bytes, Embedded | Future[Embedded]]] = deque()
        sizes: deque[int] = deque()
        for task in tasks:
            key = hashlib.sha256(f"{self._key} {task.key}".encode()).digest()
            pending.append((task.context, key, self._stored(key) or self._pool.submit(task.run)))
            sizes.append(task.nbytes)
            while len(pending) > self._ahead or sum(sizes) > MAX_BYTES_AHEAD:
                sizes.popleft()
                yield self._finished(*pending.popleft())
        while pending:
            yield self._finished(*pending.popleft())

    def _stored(self, key: bytes) -> Embedded | None:
        if not (found := self._journal.execute("SELECT faces, rows FROM results WHERE key = ?", [key]).fetchone()):
            return None
        result = Embedded(np.frombuffer(found[0], FACE), np.frombuffer(found[1], np.float32).reshape(-1, self._dim))
        self.resumed += len(result.rows)
        return result

    def _finished(self, context: T, key: bytes, pending: Embedded | Future[Embedded]) -> tuple[T, Embedded]:
        if isinstance(pending, Embedded):
            return context, pending
        result = pending.result()
        if not result.faults:  # a file that couldn't be read gets another try
            stored = [key, result.faces.tobytes(), result.rows.tobytes()]
            self._journal.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", stored)
        if time.monotonic() > self._committed + _COMMIT_SECONDS:
            self._journal.commit()
            self._committed = time.monotonic()
        return context, result


@contextmanager
def start_workers(journal: Path, key: str, dim: int) -> Iterator[Workers]:
    """Yields the workers. The file `journal` stays if the block fails after some work, and is otherwise removed.

    Results are reused only if they were stored under the same `key`.
    """
    threads = usable_cores() + 1  # the extra one runs while another waits for the GIL or a file
    pool = ThreadPoolExecutor(threads, "embed")
    journal.touch(0o600)  # it holds biometric data
    keep_journal = True
    try:
        with closing(sqlite3.connect(journal, timeout=0)) as database:
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE;"
                "CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, faces BLOB, rows BLOB); COMMIT"
            )
            try:
                yield Workers(pool, 2 * threads, database, key, dim)
                keep_journal = False
            finally:
                database.commit()
                has_rows = database.execute("SELECT 1 FROM results WHERE length(rows)").fetchone() is not None
                keep_journal = keep_journal and has_rows
    except sqlite3.Error as error:
        is_busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        raise InputError(f"{journal}: {'another run is writing the same output' if is_busy else error}") from None
    finally:
        pool.shutdown(cancel_futures=True)
        if not keep_journal:
            journal.unlink(missing_ok=True)
