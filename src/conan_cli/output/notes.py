"""Notes, which tell the user something beside a command's result."""

import sys


def note(text: str) -> None:
    """Prints a note on stderr."""
    print(f"note: {text}", file=sys.stderr)
