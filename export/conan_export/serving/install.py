"""Finds a Triton server: the one on PATH, or else the one inside NVIDIA's `nvidia-pytriton` wheel.

That wheel pins NumPy 1, so it is unpacked into the user's cache and never installed.
"""

import fcntl
import hashlib
import json
import logging
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import dataclass
from pathlib import Path

from conan_engine.errors import UnavailableError
from conan_engine.files import atomic

WHEEL_VARIABLE = "CONAN_TRITON_WHEEL"
REQUIREMENT = "nvidia-pytriton==0.7.0"
SHA256 = {
    "x86_64": "21f063ff93bb426d0c06b7a55e7eb9efcfe62c0dddd9a908e9877e18710128df",
    "aarch64": "f99e07ee56fe065337453956afba17d2673e02ec6a632c3de26ce6e7b32a0898",
}
_GLIBC = (2, 35)
_PYTHONS = ("3.11", "3.12", "3.13")
_SERVER_FOLDER = "pytriton/tritonserver"
_STUB = "triton_python_backend_stub"
_PATH_VARIABLE = "CONAN_PYTHON_PATH"
_PRELUDE = f"import json, os, sys; sys.path[:0] = json.loads(os.environ.get({_PATH_VARIABLE!r}, '[]'))\n"
"""The server's Python runs isolated, blind to PYTHONPATH and `pip install --user`. This gives it our own path."""
_POOL_STEP_BYTES = 64 << 20
_HEAP_SETTINGS = {
    "MALLOC_ARENA_MAX": "1",  # or each of glibc's per-thread arenas would grow to the size of its largest request
    # Or the pages of each request would be returned to the system, and faulted in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_GLIBC_TUNABLES = (
    "glibc.malloc.hugetlb=1",  # transparent huge pages, with which a burst takes far fewer faults
    # Triton may write to the state of a streamed request just after it has freed it. That does no harm while the memory
    # is in the freeing thread's cache, which by default holds only seven blocks of a size.
    "glibc.malloc.tcache_count=128",
)


@dataclass(frozen=True)
class Installation:
    """A Triton program, and what it needs in order to run."""

    program: Path
    from_wheel: bool

    @property
    def folders(self) -> dict[str, Path]:
        """Triton's options that name a folder, with their values."""
        return {"backend-directory": self.program.parents[1] / "backends"} if self.from_wheel else {}

    def arguments(self, shared_memory: bool) -> list[str]:
        """Returns the options that tune Triton, as far as this release has them."""
        if self.from_wheel:
            # Its GPU metrics rest on a DCGM library that is older than many drivers.
            return [*_memory_arguments(), "--allow-gpu-metrics=false"]
        # Newer servers cap an HTTP request at 64 MiB, which is half of the longest template, and take no shared
        # memory unless asked. Older ones lack those flags.
        wanted = [f"--http-max-input-size={1 << 30}", *(["--allow-client-shm=true"] if shared_memory else [])]
        usage = subprocess.run([self.program, "--help"], capture_output=True, text=True, check=False)
        return [
            *_memory_arguments(),
            *(flag for flag in wanted if flag.partition("=")[0] in usage.stdout + usage.stderr),
        ]

    @property
    def environment(self) -> dict[str, str]:
        """Triton's environment. Its python backend embeds the first Python on PATH, as a shared library."""
        paths = {
            "PATH": [str(Path(sys.executable).parent), os.environ.get("PATH")],
            "GLIBC_TUNABLES": [*_GLIBC_TUNABLES, os.environ.get("GLIBC_TUNABLES")],  # of which the last wins
        }
        if self.from_wheel:  # last, so that it shadows none of the user's own, such as a GPU driver's
            paths["LD_LIBRARY_PATH"] = [os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")]
            paths[_PATH_VARIABLE] = [json.dumps([str(Path(entry).absolute()) for entry in sys.path])]
        joined = {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()}
        return {**_HEAP_SETTINGS, **os.environ, **joined}


def _memory_arguments() -> list[str]:
    """Returns the options that govern the memory in which Triton holds requests.

    The python backend's pool in /dev/shm grows by 1 MiB by default, and each time Triton maps all of it again, which
    under load is slower than requests arrive. A step's memory is taken at once, so a small /dev/shm gets smaller steps.
    Each gRPC message that Triton kept for reuse would stay as large as the largest request that it has held.
    """
    step = min(max(shutil.disk_usage("/dev/shm").free // 32, 1 << 20), _POOL_STEP_BYTES)
    return [f"--backend-config=python,shm-growth-byte-size={step}", "--grpc-infer-allocation-pool-size=0"]


def server_on_path() -> Path | None:
    found = shutil.which("tritonserver")
    return Path(found) if found else None


def why_wheel_is_unusable() -> str | None:
    """Returns why the wheel's server can't run on this machine, or None if it can."""
    library, version = platform.libc_ver()
    if sys.platform != "linux" or platform.machine() not in SHA256:
        return "it runs only on Linux, on x86-64 or Arm64"
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _GLIBC:
        return f"it needs glibc {_GLIBC[0]}.{_GLIBC[1]} or newer"
    if sysconfig.get_python_version() not in _PYTHONS:
        return f"it needs Python {' or '.join(_PYTHONS)}"
    return None


def find_server() -> Installation:
    """Returns the server to run. It downloads the wheel if that is needed and isn't in the cache."""
    if program := server_on_path():
        return Installation(program, from_wheel=False)
    if reason := why_wheel_is_unusable():
        raise UnavailableError(f"no tritonserver is on PATH, and NVIDIA's wheel won't do: {reason}")
    digest = SHA256[platform.machine()]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "conan-engine").absolute()
    folder = cache / f"server-{digest[:12]}-python{sysconfig.get_python_version()}"
    if not folder.is_dir():
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "triton.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                _install(folder, digest)
    return Installation(folder / _SERVER_FOLDER / "bin" / "tritonserver", from_wheel=True)


def _install(folder: Path, digest: str) -> None:
    """Checks the wheel against its pinned hash, and unpacks its server into `folder` atomically."""
    with atomic(folder) as draft:
        given = os.environ.get(WHEEL_VARIABLE)
        if given and not Path(given).is_file():
            raise UnavailableError(f"{WHEEL_VARIABLE} names {given}, which isn't a file")
        wheel = Path(given) if given else _download(draft.parent)
        with wheel.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                raise UnavailableError(f"{wheel.name} isn't NVIDIA's {REQUIREMENT} for this machine: its hash differs")
            with zipfile.ZipFile(file) as archive:
                wanted = (f"{_SERVER_FOLDER}/", "nvidia_pytriton")
                archive.extractall(draft, [name for name in archive.namelist() if name.startswith(wanted)])
        server = draft / _SERVER_FOLDER
        stub = server / "backends" / "python" / _STUB
        (server / "python_backend_stubs" / sysconfig.get_python_version() / _STUB).rename(stub)
        for program in (stub, server / "bin" / "tritonserver"):
            program.chmod(0o755)
        first_import = stub.with_name("triton_python_backend_utils.py")
        first_import.write_text(_PRELUDE + first_import.read_text())


def _download(folder: Path) -> Path:
    """Downloads the wheel with pip, so that the user's index, proxy and certificate settings apply."""
    logging.getLogger(__name__).info("Downloading NVIDIA's Triton server, once (%s, 55 MB)", REQUIREMENT)
    options = ["--quiet", "--no-input", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
    command = [sys.executable, "-m", "pip", "download", *options, "--dest", str(folder), REQUIREMENT]
    environment = {**os.environ, "TMPDIR": str(folder)}
    pip = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if pip.returncode:
        reason = (pip.stderr.strip().splitlines() or ["no reason given"])[-1]
        raise UnavailableError(
            f"pip couldn't download {REQUIREMENT} ({reason}); without a network, set {WHEEL_VARIABLE} to a copy of it"
        )
    return next(folder.glob("*.whl"))
