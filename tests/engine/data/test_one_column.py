"""Tables that hold nothing but template ids."""

import numpy as np
import pytest

from conan_engine import InputError
from conan_engine.data import Reading, load_dataset


def load(folder, text, **columns):
    np.save(folder / "X.npy", np.ones((3, 4), np.float32))
    (folder / "X.csv").write_text(text)
    return load_dataset(folder / "X.npy", reading=Reading(columns=columns, role="probe"))


@pytest.mark.parametrize("ids", ["012", "123", "715", "789", "abc"])
def test_one_with_no_header_is_read_by_position(tmp_path, ids):
    assert load(tmp_path, "\n".join(ids), template_id="1").template_ids.tolist() == list(ids)


def test_pandas_name_for_an_unnamed_column_is_a_header(tmp_path):
    assert load(tmp_path, "0\n1\n2\n3\n", template_id="0").template_ids.tolist() == list("123")


def test_an_empty_id_is_named_by_its_line_but_blank_lines_are_skipped(tmp_path):
    assert len(load(tmp_path, "template_id\na\n\nb\nc\n\n")) == 3
    with pytest.raises(InputError, match="line 4: template_id is empty"):
        load(tmp_path, 'template_id\na\n\n""\nc\n')
