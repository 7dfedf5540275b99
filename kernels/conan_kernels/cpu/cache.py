"""The disk cache of compiled kernels. A damaged file is compiled again, and a failed write is ignored.

Numba's own cache trusts its files, so a damaged one crashes every later process.
"""

import hashlib
import pickle
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

_DIGEST_SIZE = hashlib.sha256().digest_size


class CheckedCache(caching.FunctionCache):  # type: ignore[misc]
    """A checksummed cache for a function with one signature. `build_id` identifies its source and its target."""

    def __init__(self, function: Any, build_id: str) -> None:
        super().__init__(function)
        versions = f"{sys.implementation.cache_tag}-{numba.__version__}-{llvmlite.__version__}"
        self._cache_file = _CheckedFile(Path(self.cache_path, f"{function.__name__}-{build_id}-{versions}.kernel"))

    def _guard_against_spurious_io_errors(self) -> suppress:
        """Ignores I/O errors. Numba loads and saves within this context."""
        return suppress(OSError)


class _CheckedFile:
    """A file that holds a SHA-256 and then the pickled kernel. It replaces Numba's index and data files."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self, _key: object) -> Any:
        stored = self._path.read_bytes()
        digest, pickled = stored[:_DIGEST_SIZE], stored[_DIGEST_SIZE:]
        return pickle.loads(pickled) if hashlib.sha256(pickled).digest() == digest else None

    def save(self, _key: object, kernel: Any) -> None:
        pickled = serialize.dumps(kernel)
        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            temporary = Path(folder, "kernel")
            temporary.write_bytes(hashlib.sha256(pickled).digest() + pickled)
            temporary.replace(self._path)
