"""`conan-engine match`: searches a gallery for each probe."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from conan_cli.options.data import DataOptions
from conan_cli.options.groups import with_groups
from conan_cli.options.matching import Thresholding, as_vectors
from conan_cli.options.output import AsJson, check_output
from conan_cli.options.source import GalleryPooling, Model, Source
from conan_cli.output.matches import by_probe, calibration_notes, write_csv, write_json
from conan_engine.decimals import SCORE_DECIMALS
from conan_engine.errors import InputError
from conan_engine.files import atomic

if TYPE_CHECKING:
    from conan_engine.data import Dataset


@with_groups
def match(
    probes: Annotated[
        Path, typer.Argument(help="Vectors that `aggregate` wrote, or embeddings, which need --model or --url.")
    ],
    gallery: Annotated[Path | None, typer.Argument(help="The same. Default: the gallery templates in PROBES.")] = None,
    top: Annotated[int, typer.Option("--top", "-k", min=1, help="Matches for each probe.")] = 10,
    tracks: Annotated[
        bool, typer.Option("--tracks", help="Search among the tracks in GALLERY, or else the other tracks in PROBES.")
    ] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write. Default: stdout.")] = None,
    as_json: AsJson = False,
    exact_ids: Annotated[
        bool, typer.Option("--exact-ids", help="In CSV, put no apostrophe before ids that look like formulas.")
    ] = False,
    gallery_table: Annotated[Path | None, typer.Option(metavar="FILE", help="As --table, for GALLERY.")] = None,
    gallery_pooling: GalleryPooling = "flat",
    model: Model = None,
    *,
    thresholding: Thresholding,
    source: Source,
    reading: DataOptions,
) -> None:
    """List each probe's best gallery templates, or none if it is below a threshold."""
    source.is_given(model)
    by_media, threshold, fpir = gallery_pooling == "media", thresholding.threshold, thresholding.fpir
    if gallery_table and not gallery:
        raise InputError("--gallery-table goes with GALLERY")
    if tracks and by_media:
        raise InputError("--tracks aggregates both sides as probes, so --gallery-pooling doesn't apply")
    if tracks and gallery and not gallery_table and gallery.resolve() == probes.resolve():
        gallery = None
    files = {"probes": (probes, reading)}
    if gallery:
        files["gallery"] = gallery, reading.for_other(gallery_table)
    if thresholding.strangers:
        files["strangers"] = thresholding.strangers, replace(reading.for_other(thresholding.strangers_table), role=None)
    if output:
        check_output(output, model, *(file for path, options in files.values() for file in options.inputs(path)))

    from conan_engine.matching.calibration import calibrate_on, choose_strangers
    from conan_engine.matching.top_k import check_threshold, top_k

    check_threshold(threshold)
    parts, notes = _read(files, tracks, by_media)
    searched = "gallery" if "gallery" in parts else "probes"
    if fpir is not None:  # too few strangers are refused before the long work
        choose_strangers(parts["strangers"], parts[searched], fpir, parts["strangers"].lengths > 0)
    named = [(files.get(side, files["probes"])[0], part) for side, part in parts.items()]
    stored = dict(zip(parts, as_vectors(named, source, model, by_media), strict=True))

    calibration = None
    if fpir is not None:
        calibration = calibrate_on(stored["strangers"], stored[searched], fpir)
        threshold = calibration.threshold
        notes += calibration_notes(calibration, stored["strangers"])
    elif threshold is not None and threshold > 1:
        notes.append("nothing can match, as scores are cosines, which are at most 1")
    # A score that is shown as the threshold counts as reaching it.
    lowest = None if threshold is None else threshold - 0.5 / 10**SCORE_DECIMALS
    runs = top_k(stored["probes"], stored.get("gallery"), min(top, len(stored[searched])), lowest)
    first = next(runs)  # it reads the whole gallery, so a fault in that comes before any output
    found = by_probe(chain([first], runs), stored["probes"], stored[searched])

    fingerprint = stored["probes"].fingerprint
    facts = {
        "fingerprint": None if fingerprint is None else str(fingerprint),
        "gallery_size": len(stored[searched]),
        "threshold": threshold,
        "calibration": calibration and asdict(calibration),
    }
    with _opened(output) as file:
        if as_json or (output and output.suffix.lower() == ".json"):
            write_json(file, found, facts)
        elif write_csv(file, found, exact_ids):
            advice = "--exact-ids or --json gives them unchanged"
            notes.append(f"ids that a spreadsheet would run as formulas got an apostrophe; {advice}")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def _read(
    files: dict[str, tuple[Path, DataOptions]], tracks: bool, by_media: bool
) -> tuple[dict[str, "Dataset"], list[str]]:
    """Returns the templates of each side, and notes on those that were left out.

    Tracks that are searched among themselves have no gallery side.
    """
    parts, notes, is_pair = {}, [], "gallery" in files
    for side, (path, options) in files.items():
        role = "gallery" if side == "gallery" and not tracks else "probe"
        has_both = side == "probes" and not is_pair and not tracks
        default_role = None if has_both else role
        dataset = options.load(
            path, for_two_files=len(files) > 1, need_roles=False, default_role=default_role, media=by_media
        )
        if side == "gallery" and tracks and not len(dataset.with_role("probe")):
            dataset = _as_probes(dataset, path)
        parts[side] = _with_role(dataset, role, path)
        if has_both:
            parts["gallery"] = _with_role(dataset, "gallery", path)
        elif (tracks or side == "strangers") and (others := len(dataset) - len(parts[side])):
            notes.append(f"{path}: templates left out, as their role is gallery: {others:,}")
    return parts, notes


def _with_role(dataset: "Dataset", role: str, path: Path) -> "Dataset":
    if not len(indices := dataset.with_role(role)):
        raise InputError(f"{path}: it has no {role} template")
    return dataset.select(indices)


def _as_probes(dataset: "Dataset", path: Path) -> "Dataset":
    """Returns tracks that were labelled as a gallery, with the probe role. A vector's role can't be changed."""
    if dataset.fingerprint is not None:
        raise InputError(f"{path}: its vectors have the gallery role, but --tracks needs probes: give its embeddings")
    return replace(dataset, roles=0 * dataset.roles)


@contextmanager
def _opened(output: Path | None) -> Iterator[TextIO]:
    """Yields stdout, or a file that appears only once it is complete."""
    if output:
        with atomic(output) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file
    else:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")  # the same bytes as in a file, whatever the locale
        yield sys.stdout
