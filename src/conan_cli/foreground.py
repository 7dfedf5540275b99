"""Signal handling for the commands that run a server."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.2


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes Ctrl-C, SIGTERM and SIGHUP raise `KeyboardInterrupt` in the block. A second one can't abort the cleanup."""
    asked = False

    def interrupt(*_: object) -> None:
        nonlocal asked
        asked = True
        # Compilers and imports run callbacks that swallow exceptions, so it is raised until it gets through.
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        error = sys.exception()
        while error and not isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if error is None:
            raise KeyboardInterrupt

    numbers = [signal.SIGALRM, signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, interrupt) for number in numbers}
    hook = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if lost.exc_type is KeyboardInterrupt else hook(lost)
    try:
        yield
    except Exception:
        if asked:  # an import that is interrupted fails in a way of its own
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.unraisablehook = hook
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if asked else handler)
