"""Builds the image on a stand-in base, and runs it as the chart does, without a daemon: python3 tests/image/check.py

It needs root, Buildah, mmdebstrap and Bubblewrap, and otherwise says that it is skipped. It imports only the standard
library, so that it can run while the tests' own environment is installed. Its files are in memory, about 2 GB, and
they and its processes end with it.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from stand_in import ROOT, build, run, versions

TOOLS = ["buildah", "mmdebstrap", "bwrap", "unshare", "nsenter", "mount"]
UNSHARE = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
VOLUMES = ["/tmp", "/dev/shm", "/var/cache/conan", "/models"]


class Pod:
    """Runs the image's containers: as its user, with no capabilities, a read-only root and only a loopback network."""

    def __init__(self, root, config, folder):
        self.root, self.config = root, config
        self.volumes = {path: folder / Path(path).name for path in VOLUMES}
        user, group = config["User"].split(":")
        (root / "models").mkdir()
        for volume in self.volumes.values():
            volume.mkdir()
            os.chown(volume, int(user), int(group))
        self.as_user = ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"]
        self.as_user += ["--inh-caps=-all", "--bounding-set=-all", "env", "-i", *config["Env"]]

    def command(self, *words, options=()):
        mounts = ["--ro-bind", self.root, "/", "--proc", "/proc", "--dev", "/dev"]
        mounts += [word for path, volume in self.volumes.items() for word in ("--bind", volume, path)]
        isolation = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--as-pid-1", "--chdir", "/"]
        return ["bwrap", *mounts, *isolation, *options, *self.as_user, *words]

    def run(self, *words):
        return run(*self.command(*words))

    @contextmanager
    def serving(self):
        """Runs the image's own command until it is ready. Yields the container, and the id of its first process."""
        words = [*self.config["Entrypoint"], *self.config["Cmd"], "--host=127.0.0.1"]  # the wheel's server stays there
        with tempfile.TemporaryFile() as info:
            options = ["--remount-ro", "/models", "--info-fd", str(info.fileno())]
            line = self.command(*words, options=options)
            with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, pass_fds=[info.fileno()]) as container:
                ready = container.stdout.readline()
                pid = json.loads(os.pread(info.fileno(), 4096, 0))["child-pid"]
                try:
                    assert ready.startswith("ready: "), "the server didn't start"
                    yield container, pid
                finally:
                    if container.poll() is None:
                        os.kill(pid, signal.SIGKILL)

    def check_health(self, pid):
        _, *words = self.config["Healthcheck"]["Test"]
        return run("nsenter", f"--target={pid}", "--mount", "--pid", "--net", "--ipc", *self.as_user, *words)

    def run_files(self):
        return {path for name in ("/tmp", "/dev/shm") for path in self.volumes[name].glob("conan-*")}


def check_packages(pod):
    """The image has the tested versions, and imports its own NumPy."""
    pinned = versions((ROOT / "constraints.txt").read_text())
    installed = versions(pod.run("pip", "freeze"))
    assert {"numpy", "numba", "tritonclient"} <= installed.keys(), installed
    assert not (differing := installed.items() - pinned.items()), f"not as in constraints.txt: {sorted(differing)}"
    assert pod.run("python", "-c", "import numpy; print(numpy.__file__)").startswith("/opt/conan/venv/")


def check_confinement(pod):
    """The user isn't root, and the root folder is read-only."""
    script = "import os; print(os.getuid(), bool(os.statvfs('/').f_flag & os.ST_RDONLY))"
    assert pod.run("python", "-c", script) == "1000 True"


def check_serving(pod):
    """The server passes the health check, also after a kill, whose files it removes. SIGTERM leaves none."""
    pod.run(*pod.config["Entrypoint"], "init", "--dim=128", "-o", "/tmp/model.safetensors")
    pod.run(*pod.config["Entrypoint"], "export", "/tmp/model.safetensors", "--format=repository", "-o", "/models/new")
    (pod.volumes["/models"] / "new/conan").rename(pod.volumes["/models"] / "conan")
    with pod.serving() as (container, pid):
        assert pod.check_health(pid).startswith("ok: model conan")
    left = pod.run_files()
    assert {path.parent.name for path in left} == {"tmp", "shm"}
    with pod.serving() as (container, pid):
        assert pod.check_health(pid).startswith("ok: model conan")
        assert not left & pod.run_files(), "the killed container's files are still there"
        os.kill(pid, signal.SIGTERM)
        assert container.wait() == 0 and not pod.run_files()


def why_skipped():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it needs root on Linux"
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"it needs {', '.join(missing)}"
    try:
        run(*UNSHARE, "bwrap", "--ro-bind", "/", "/", "--unshare-pid", "--unshare-net", "--proc", "/proc", "true")
    except RuntimeError as error:
        return f"it needs namespaces and mounts: {str(error).splitlines()[-1]}"
    return None


def main():
    if len(sys.argv) == 1:
        if reason := why_skipped():
            print(f"image: skipped, as {reason}")
            return 0
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # which removes the folder
        with tempfile.TemporaryDirectory() as folder:
            return subprocess.run([*UNSHARE, sys.executable, __file__, folder], check=False, timeout=1200).returncode
    folder, started = Path(sys.argv[1]), time.monotonic()
    os.umask(0o022)
    run("mount", "-t", "tmpfs", "-o", "mode=700", "tmpfs", folder)
    pod = Pod(*build(folder), folder)
    print(f"image: built on a stand-in base in {time.monotonic() - started:.0f} s", flush=True)
    for check in (check_packages, check_confinement, check_serving):
        check(pod)
        print(f"image: {check.__doc__}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
