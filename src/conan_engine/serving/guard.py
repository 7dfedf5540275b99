"""Runs a Triton server until it ends or standard input does, then removes all that it leaves behind.

    python guard.py '[GRACE_SECONDS, "SHARED_MEMORY_PREFIX", ["SCRATCH_FOLDER", ...]]' COMMAND...

It is a process of its own because its parent can't clean up after a SIGKILL, whereas the pipe between them closes
however the parent ends. It imports only the standard library, and exits with the server's code.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path


def main(settings: str, *command: str) -> int:
    grace, prefix, folders = json.loads(settings)
    woken, wake = os.pipe()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: os.write(wake, b"."))
    try:
        # SIGPIPE stays ignored, so that the server can still drain when the reader of its log has died.
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, restore_signals=False)
        ended = threading.Event()

        def watch() -> None:
            # Not reaped yet: while it is a zombie, no other process can be given the id of its group.
            os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
            ended.set()
            os.write(wake, b".")

        threading.Thread(target=watch, daemon=True).start()
        ready, _, _ = select.select([sys.stdin, woken], [], [])
        if sys.stdin not in ready or os.read(0, 1) != b"!":  # "!" is for a server with no request to finish
            os.kill(server.pid, signal.SIGTERM)
            ended.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)  # the models' processes ignore SIGTERM
        code = server.wait()
        return code if code >= 0 else 128 - code
    finally:
        for region in Path("/dev/shm").glob(f"{prefix}*"):
            region.unlink(missing_ok=True)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
