"""Each template's role and subject: from its rows' table, or joined by id from lists."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import ROLES
from conan_engine.data.dataset import NO_ROLE, Dataset
from conan_engine.data.ids import Ids, canonical, id_array, index_of, spelled_alike
from conan_engine.data.reading import Reading
from conan_engine.data.table import Layout, Table
from conan_engine.data.table_files import read_table
from conan_engine.errors import InputError

_ROLE_CODES = {spelling: code for code, role in enumerate(ROLES) for spelling in (role, f"{code}", f"{code}.0")}


@dataclass(frozen=True, eq=False)
class Labels:
    """[T] each, in the order in which a table first names its templates."""

    template_ids: Ids
    roles: NDArray[np.int32]
    subject_ids: Ids

    @classmethod
    def of(cls, table: Table, need_subjects: bool, role: int = NO_ROLE) -> Labels:
        """A template may have many lines, if they agree."""
        ids, templates = table.ids("template_id"), table.columns["template_id"]
        firsts = np.unique(templates.codes, return_index=True)[1]

        def only(what: str, name: str, codes: NDArray[Any]) -> NDArray[Any]:
            if (differs := codes != codes[firsts][templates.codes]).any():
                row = int(differs.argmax())
                found = (
                    f"{table.columns[name][at]!r} on {table.where(at)}" for at in (firsts[templates.codes[row]], row)
                )
                raise InputError(f"{table.source}: template {templates[row]!r} has two {what}: {' and '.join(found)}")
            return codes[firsts]

        roles, subjects = np.full(len(ids), role, np.int32), np.full(len(ids), "")
        if "role" in table.columns:
            codes = table.decode("role", lambda cell: _ROLE_CODES[cell.casefold()], "must be probe or gallery")
            roles = only("roles", "role", codes)
        if "subject_id" in table.columns:
            known = table.ids("subject_id", may_be_empty=not need_subjects)
            codes = only("subjects", "subject_id", table.columns["subject_id"].codes)
            subjects = id_array([known[code] for code in codes.tolist()])
        return cls(id_array(ids), roles, subjects)


def join_lists(dataset: Dataset, lists: Sequence[tuple[Path, int]], reading: Reading, need_subjects: bool) -> Dataset:
    """Takes roles and subjects from tables, each with the role of its templates or NO_ROLE.

    A listed template that the dataset lacks is added with no rows: the extractor found no face in it.
    """
    assert dataset.subject_ids is not None
    index, ids, galleries = index_of(dataset.template_ids), dataset.template_ids.tolist(), {}
    roles, subjects, listed = dataset.roles.tolist(), dataset.subject_ids.tolist(), set()
    for path, list_role in lists:
        optional = ["subject_id", "role"] if list_role == NO_ROLE else ["subject_id"]
        layout = Layout(["template_id"], optional, reading.columns, elsewhere=optional)
        labels = Labels.of(read_table(path, layout), need_subjects, list_role)
        if not any(canonical(name) in index for name in labels.template_ids.tolist()):
            raise InputError(f"{path}: it names none of the data's templates, such as {next(iter(index))!r}")
        lines = zip(labels.template_ids.tolist(), labels.roles.tolist(), labels.subject_ids.tolist(), strict=True)
        for name, role, subject in lines:
            place = index.setdefault(canonical(name), len(index))
            if place == len(roles):
                ids.append(name)
                roles.append(role)
                subjects.append(subject)
            if role != NO_ROLE and roles[place] not in (NO_ROLE, role):
                raise InputError(f"{path}: template {name!r} has two roles: {ROLES[role]} here, and the other before")
            if subject and canonical(subjects[place]) not in ("", canonical(subject)):
                fault = f"{subject!r} here, and {subjects[place]!r} before"
                raise InputError(f"{path}: template {name!r} has two subjects: {fault}")
            roles[place], subjects[place] = max(role, roles[place]), subjects[place] or subject
            listed.add(place)
        if list_role == ROLES.index("gallery"):
            galleries[path] = frozenset(ids[index[canonical(name)]] for name in labels.template_ids.tolist())
    joined = replace(
        dataset,
        lengths=np.pad(dataset.lengths, (0, len(index) - len(dataset))),
        template_ids=id_array(ids),
        roles=np.array(roles, np.int32),
        subject_ids=spelled_alike(subjects),
        galleries=_named(galleries) if len(galleries) > 1 else {},
    )
    return joined.select(np.array(sorted(listed))) if reading.only_listed else joined


def _named(galleries: dict[Path, frozenset[str]]) -> dict[str, frozenset[str]]:
    """`ijbc_1N_gallery_G1.csv` is G1. Files of one name keep their whole paths."""
    short = {path.stem.rpartition("_1N_gallery_")[2]: members for path, members in galleries.items()}
    return short if len(short) == len(galleries) else {str(path): members for path, members in galleries.items()}


def complete(
    dataset: Dataset, source: Path, role: str | None, default_role: str | None, need_roles: bool, need_subjects: bool
) -> Dataset:
    """Fills in missing roles, and refuses data that lacks the roles or subjects that are needed."""
    assert dataset.subject_ids is not None
    roles, has_none = dataset.roles, dataset.roles == NO_ROLE
    if role and not has_none.any() and (roles != ROLES.index(role)).any():
        raise InputError(f"{source}: --role is for templates that have none, but these have their own")
    if given := role or (default_role if has_none.all() else None):
        roles = np.where(has_none, np.int32(ROLES.index(given)), roles)
    elif has_none.any() and (need_roles or not has_none.all()):
        name = str(dataset.template_ids[has_none.argmax()])
        fix = (
            "a role column (see --column), or give --role"
            if has_none.all()
            else "it to a list, or give --role or --only-listed"
        )
        raise InputError(f"{source}: template {name!r} has no role: add {fix}")
    is_unknown = dataset.subject_ids == ""
    if need_subjects and is_unknown.all():
        if source.is_dir():
            advice = "if each subject has a folder, give --column subject_id=folder; or else add a table"
            raise InputError(f"{source}: its templates have no subjects: {advice}")
        raise InputError(f"{source}: no column is named subject_id (--column gives another name)")
    if need_subjects and is_unknown.any():
        raise InputError(f"{source}: template {str(dataset.template_ids[is_unknown.argmax()])!r} has no subject")
    return replace(dataset, roles=roles, subject_ids=None if is_unknown.all() else dataset.subject_ids)
