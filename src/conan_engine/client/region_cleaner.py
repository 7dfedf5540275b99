"""Empties a region of shared memory once its client ends, however it ends, or writes to standard input.

    python region_cleaner.py CLIENT_PID DESCRIPTOR PATH

It imports only a little of the standard library, so as to start at once.
"""

import mmap
import os
import select
import signal
import sys


def main(client: str, descriptor: str, path: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    # The pipe stays open while a forked child of the client lives, so the client is watched too.
    while os.getppid() == int(client) and not select.select([0], [], [], 1)[0]:
        pass
    # Truncating it would kill a server that is still reading, with SIGBUS.
    mmap.mmap(int(descriptor), 0).madvise(mmap.MADV_REMOVE)
    if os.access(path, os.F_OK):
        os.unlink(path)  # noqa: PTH108


if __name__ == "__main__":
    main(*sys.argv[1:])
