"""Which rows the CPU kernels read in place, and that no layout in memory changes a result."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conan_engine import Engine
from conan_engine.backends import cpu
from conan_engine.templates import Templates
from conan_kernels.cpu.rows import locate_rows
from helpers import cases
from helpers.support import faces

DIM = 32


def shifted(offset):
    """Stores rows read-only, `offset` bytes past an aligned address."""
    return lambda rows: np.frombuffer(bytes(offset) + rows.tobytes(), rows.dtype, offset=offset).reshape(rows.shape)


IN_PLACE = {
    "plain": np.copy,
    "unpickled": lambda rows: pickle.loads(pickle.dumps(rows)),  # its dtype is another object
    **{f"shifted by {offset}": shifted(offset) for offset in range(5)},
}
COPIED = {
    "float64": lambda rows: rows.astype(np.float64),
    "swapped bytes": lambda rows: rows.astype(rows.dtype.newbyteorder()),
    "Fortran order": np.asfortranarray,
    "strided columns": lambda rows: np.repeat(rows, 2, -1)[..., ::2],
    "strided rows": lambda rows: np.repeat(rows, 2, -2)[..., ::2, :],
    "reversed rows": lambda rows: np.flip(np.flip(rows, -2).copy(), -2),
}
STORAGES = IN_PLACE | COPIED | {"reversed first axis": lambda rows: rows[::-1].copy()[::-1]}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("storage", IN_PLACE | COPIED)
def test_addresses_are_those_that_numpy_reports(storage, dtype):
    packed, padded = (STORAGES[storage](np.ones(shape, dtype)) for shape in ((5, DIM), (4, 3, DIM)))
    templates = [packed[:2], packed[2:], padded[3, :2], padded[1], packed]
    table, missing = locate_rows([packed, padded[::-2], packed], np.cumsum([0, *map(len, templates)]), DIM)
    if storage in IN_PLACE:
        assert not missing and table.tolist() == [[rows.ctypes.data, dtype is np.float16] for rows in templates]
    else:
        assert missing == len(templates) and not table.any()


@pytest.mark.parametrize(
    "array",
    [
        *(np.ones(shape, np.float32) for shape in ((), (DIM,), (1, DIM), (2, DIM - 1), (2, 1, DIM), (2, 2, 2, DIM))),
        np.ones((2, DIM), np.int32),
        [[1.0] * DIM] * 2,
        None,
    ],
)
def test_what_doesnt_hold_the_rows_gets_no_address(array):
    table, missing = locate_rows([array], np.array([0, 2]), DIM)
    assert missing == 1 and not table.any()


lengths_and_types = st.tuples(st.sampled_from([1, 2, 7, 33, 129, 300]), st.sampled_from([np.float16, np.float32]))
requests = st.tuples(
    st.sampled_from(["list", "packed", "padded"]),
    st.lists(st.tuples(lengths_and_types, st.sampled_from(list(STORAGES))), min_size=1, max_size=5),
)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.lists(requests, min_size=1, max_size=4), st.sampled_from([DIM, DIM - 2]), st.sampled_from([1, 3, 1000]))
def test_every_layout_gives_the_bits_of_packed_float32(model_file, requests, dim, chunk_templates):
    engine, rng = Engine.load(model_file(dim=dim, heads=2, hidden=[16])[0], "cpu"), np.random.default_rng(0)
    parts, everything = [], []
    for form, entries in requests:
        templates = [faces(rng, length, dim).astype(dtype) for (length, dtype), _ in entries]
        packed, (padded, lengths) = np.concatenate(templates), cases.pad(templates)
        if form == "list":
            source = [STORAGES[storage](rows) for rows, (_, storage) in zip(templates, entries, strict=True)]
        else:
            source = STORAGES[entries[0][1]](packed if form == "packed" else padded.astype(packed.dtype))
        parts.append(Templates.read(source, None if form == "list" else lengths, lengths % 2, dim))
        everything += templates
    lengths = np.array([len(rows) for rows in everything])
    expected = engine.aggregate(np.concatenate(everything, dtype=np.float32), lengths=lengths, role=lengths % 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "_CHUNK_TEMPLATES", chunk_templates)
        found = engine.run(Templates.join(parts))
    np.testing.assert_array_equal(found.vectors, expected.vectors)
    np.testing.assert_array_equal(found.weights, expected.weights.packed)
