"""Whatever is passed or saved, the answer is the oracle's or a `ConanError`: never another answer or exception."""

import csv
import io
import json
import unicodedata
from functools import partial

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from conan_engine import ConanError, Engine
from conan_engine.data import Reading, aggregate_dataset, load_dataset
from helpers import cases
from helpers.support import faces

pytestmark = pytest.mark.slow

DIM = 8
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 2**70) | st.floats() | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)

SAME_ROWS = {
    "array": lambda rows: rows,
    "float16": lambda rows: rows.astype(np.float16),
    "big-endian": lambda rows: rows.astype(">f8"),
    "long double": lambda rows: rows.astype(np.longdouble),
    "Fortran": np.asfortranarray,
    "reversed strides": lambda rows: np.flip(np.flip(rows).copy()),
    "unaligned": lambda rows: np.frombuffer(b"." + rows.tobytes(), rows.dtype, offset=1).reshape(rows.shape),
    "unmasked": np.ma.masked_array,
    "tensor": torch.tensor,
    "with grad": lambda rows: torch.tensor(rows, requires_grad=True),
}
SAME_TEMPLATE = SAME_ROWS | {
    "lists": np.ndarray.tolist,
    "frame": pandas.DataFrame,
    "tensors": lambda r: [*torch.tensor(r)],
}
REFUSED_VALUES = [
    *(lambda rows, value=value: np.vstack([rows, np.full_like(rows[:1], value)]) for value in (0, np.nan, np.inf)),
    lambda rows: rows * 0,
]
REFUSED_TEMPLATE = [
    *REFUSED_VALUES,
    lambda rows: rows[:0],
    lambda rows: rows[0],
    lambda rows: rows[None],
    lambda rows: rows[:, 1:],
    lambda rows: [*rows.tolist(), [1.0]],
    lambda rows: np.ma.masked_greater(rows, rows.mean()),
    *(lambda rows, kind=kind: rows.astype(kind) for kind in (np.int8, bool, complex, str, object)),
    lambda rows: torch.tensor(rows).bfloat16(),
]


@pytest.fixture(scope="module")
def model(model_file):
    path, checkpoint = model_file(dim=DIM, heads=2, hidden=[16])
    return Engine.load(path, "cpu"), checkpoint


def some_rows(rng, length):
    """Values that every float type holds exactly, and that are far from cancelling."""
    return (faces(rng, length, DIM) + 1).astype(np.float16).astype(np.float32)


@st.composite
def calls(draw):
    """The arguments of `aggregate`, and for each template its rows and role, or None if it must be refused."""
    rng, form = draw(seeds), draw(st.sampled_from(["list", "padded", "packed"]))
    faults = REFUSED_TEMPLATE if form == "list" else REFUSED_VALUES
    templates, roles, meant = [], [], []
    for length in draw(st.lists(st.integers(1, 40), min_size=1, max_size=5)):
        rows, role = some_rows(rng, length), draw(st.sampled_from(["probe", "gallery"] * 6 + ["", None, 2]))
        fault = draw(st.sampled_from(faults)) if draw(st.integers(0, 3)) == 3 else None
        keep = SAME_TEMPLATE[draw(st.sampled_from(list(SAME_TEMPLATE)))] if form == "list" else np.asarray
        templates.append((fault or keep)(rows))
        roles.append(role)
        meant.append((rows, role) if not fault and role in ("probe", "gallery") else None)
    if form == "list":
        return {"templates": draw(st.sampled_from([list, tuple]))(templates), "role": roles}, meant
    padded, lengths = cases.pad(templates, draw(st.sampled_from([0, np.nan, 7])))
    array = SAME_ROWS[draw(st.sampled_from(list(SAME_ROWS)))](padded if form == "padded" else np.vstack(templates))
    lengths = draw(st.sampled_from([np.ndarray.tolist, torch.tensor, np.uint8, pandas.Series]))(lengths)
    return {"templates": array, "lengths": lengths, "role": roles}, meant


@settings(max_examples=300)
@given(calls())
def test_any_call_gives_the_oracles_answer_or_a_refusal(model, call):
    (engine, checkpoint), (arguments, meant) = model, call
    result = engine.aggregate(**arguments, strict=False)
    assert (result.status == 0).tolist() == [one is not None for one in meant]
    for one, vector, weights in zip(meant, result.vectors, result.weights, strict=True):
        [expected] = cases.oracle_answers(checkpoint, [one[0]], [one[1]]) if one else [(0, 0)]
        assert np.linalg.norm(vector - expected[0]) <= 1e-5 and np.abs(weights - expected[1]).max(initial=0) <= 1e-5
    if None in meant:
        with pytest.raises(ConanError) as raised:
            engine.aggregate(**arguments)
        assert result.status[raised.value.template] == raised.value.cause
    else:
        np.testing.assert_array_equal(engine.aggregate(**arguments).vectors, result.vectors)


@settings(max_examples=300)
@given(junk, st.sampled_from(["templates", "one template", "lengths", "role"]), st.booleans())
def test_junk_in_any_argument_raises_nothing_but_a_conan_error(model, value, argument, strict):
    arguments = {"templates": np.ones((1, 1, DIM)), "role": "probe"}
    arguments |= {"templates": [value]} if argument == "one template" else {argument: value}
    try:
        result = model[0].aggregate(**arguments, strict=strict)
    except ConanError:
        return
    # What is left is junk that happens to be valid, such as [] or the length [1], or that got a status.
    assert np.allclose(np.linalg.norm(result.vectors, axis=1), result.status == 0)
    assert argument in ("lengths", "role") or result.status.all()


ids = st.text('aé\u0301e07.-+E ,;|"\t\n\r#\\\u200b', max_size=4) | st.sampled_from(["NA", "null", "007", "7", "1e5"])


def write_text(path, records, data):
    text = io.StringIO()
    options = {
        "delimiter": data.draw(st.sampled_from(",;\t|")),
        "quoting": data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    }
    text.write(data.draw(st.sampled_from(["", "\ufeff", "Faces of May\n\n"])))
    writer = csv.writer(text, **options)
    writer.writerow(map(data.draw(st.sampled_from([str, str.upper])), records[0]))
    for record in records:
        writer.writerows([record.values(), *[[]] * data.draw(st.integers(0, 1))])
    path.write_bytes(text.getvalue().encode())


WRITERS = {
    ".csv": write_text,
    ".parquet": lambda path, records, _: pandas.DataFrame(records).to_parquet(path),
    ".json": lambda path, records, _: path.write_text(json.dumps(records)),
    ".jsonl": lambda path, records, _: path.write_text("\n".join(map(json.dumps, records))),
}


@settings(max_examples=200)
@given(st.lists(ids, min_size=1, max_size=4), seeds, st.sampled_from(list(WRITERS)), st.booleans(), st.data())
def test_any_table_gives_the_oracles_answer_or_a_refusal(model, tmp_path_factory, names, rng, suffix, inside, data):
    (engine, checkpoint), folder = model, tmp_path_factory.mktemp("table")
    names = [names[i] for i in rng.integers(len(names), size=9)]
    keys = [unicodedata.normalize("NFC", name.strip()) for name in names]
    roles = {key: rng.choice(["probe", "gallery"]).item() for key in keys}
    rows = some_rows(rng, 9) * rng.choice(np.float32([1, 1, 1, 0, np.nan]), (9, 1))
    records = [{"template_id": name, "role": roles[key]} for name, key in zip(names, keys, strict=True)]
    np.save(folder / "X.npy", rows)
    if inside:
        records = [record | {"embedding": row} for record, row in zip(records, rows.tolist(), strict=True)]
    WRITERS[suffix](table := folder / f"T{suffix}", records, data)

    is_face = np.nan_to_num(rows).any(1)
    try:
        dataset = load_dataset(table) if inside else load_dataset(folder / "X.npy", table)
        vectors, weights, _ = aggregate_dataset(engine, dataset, keep_misses=True)
    except ConanError:
        assert "" in keys or "\u200b" in "".join(keys) or not is_face.any()
        return
    assert [unicodedata.normalize("NFC", name) for name in dataset.template_ids.tolist()] == list(roles)
    assert not weights[~is_face].any()
    for (key, role), vector in zip(roles.items(), vectors, strict=True):
        own = is_face & [other == key for other in keys]
        [expected] = cases.oracle_answers(checkpoint, [rows[own]], [role]) if own.any() else [(0, 0)]
        assert np.linalg.norm(vector - expected[0]) <= 1e-5 and np.allclose(weights[own], expected[1], atol=1e-5)


FRAGMENTS = ["template_id", "role", "embedding", "e0", "0", "1", "2", "1.5", "nan", *',,,;\t \n\n\r"[]{}:\0é']
json_records = st.lists(st.dictionaries(st.sampled_from(FRAGMENTS[:4]), junk | st.just([1.0, 2.0])))


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
    | json_records.map(partial(json.dumps, default=repr)),
    st.sampled_from(["", "template_id,embedding\n", 'template_id,embedding\na,"[1,2]"\n', "template_id 0 1 2\n"]),
    st.sampled_from(list(WRITERS)),
    st.booleans(),
)
def test_junk_in_a_file_raises_nothing_but_a_conan_error(tmp_path_factory, text, start, suffix, inside):
    folder = tmp_path_factory.getbasetemp()
    np.save(folder / "junk.npy", np.ones((2, 2)))
    (table := folder / f"junk{suffix}").write_bytes((start * (suffix == ".csv") + text).encode())
    try:
        dataset = load_dataset(*([table, None] if inside else [folder / "junk.npy", table]), Reading(role="probe"))
    except ConanError:
        return
    assert len(dataset.rows()) == dataset.lengths.sum() == len(dataset.matrix) and all(dataset.template_ids.tolist())
