import os
import stat

import pytest

from conan_engine import InputError
from conan_engine.files import atomic


def test_a_replaced_file_keeps_its_permissions(tmp_path):
    path = tmp_path / "vectors"
    path.touch(0o600)
    with atomic(path) as draft:
        draft.write_text("new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_a_pipe_is_never_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(InputError, match="device or a pipe"), atomic(path):
        pass
    assert path.is_fifo()
