"""A client with no extra loses nothing to real faults. CONAN_BARE_PYTHON may name a Python that really has none."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest

from conan_engine import Engine
from conan_export.repository import write_repository
from conan_export.serving import serve
from helpers.clients import several_requests
from helpers.servers import SMALL, eventually, stubs_of, triton_of
from helpers.support import HELPERS

pytestmark = pytest.mark.server


def test_a_new_version_a_lost_server_and_a_restart_lose_no_call(model_file, tmp_path):
    (old_path, old), (new_path, new) = model_file(**SMALL), model_file(seed=1, **SMALL)
    templates = several_requests()
    results = [Engine.load(path, "cpu").aggregate(templates, role="probe") for path in (old_path, new_path)]
    expected = {str(result.fingerprint): result.vectors for result in results}
    np.savez(tmp_path / "x.npz", rows=np.concatenate(templates), lengths=list(map(len, templates)), **expected)
    write_repository(old, tmp_path / "repository", backend="cpu")

    with ExitStack() as lasting, ExitStack() as passing:
        first = lasting.enter_context(serve(tmp_path / "repository", shared_memory=True))
        second = passing.enter_context(serve(old_path, backend="cpu"))
        line = [os.environ.get("CONAN_BARE_PYTHON", sys.executable), HELPERS / "bare_client.py"]
        line += [tmp_path / "x.npz", first.grpc_url, first.http_url, second.grpc_url, second.http_url]
        client = lasting.enter_context(subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        lasting.callback(client.kill)

        def fingerprints():
            print(file=client.stdin, flush=True)
            said = client.stdout.readline()
            assert said, "the client failed"
            return set(map(int, said.split()))

        assert fingerprints() == {old.fingerprint}

        draft = shutil.copytree(tmp_path / "repository/conan/1", tmp_path / "draft")
        shutil.copy(new_path, draft / "model.safetensors")
        draft.rename(tmp_path / "repository/conan/2")
        eventually(lambda: new.fingerprint in fingerprints(), 300)

        triton_of(second).kill()
        passing.close()
        assert fingerprints() == {new.fingerprint}

        for stub in stubs_of(first):  # with no other server left, only retries can carry the calls over the restart
            with suppress(psutil.NoSuchProcess):
                stub.kill()
        assert fingerprints() == {new.fingerprint}

        client.stdin.close()
        assert client.wait() == 0
