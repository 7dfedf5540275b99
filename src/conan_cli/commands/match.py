"""`conan-engine match`: searches a gallery for each probe."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from conan_cli.options.aggregator import AggregatorOptions, Model
from conan_cli.options.data import DataOptions
from conan_cli.options.faces import Detection, import_faces
from conan_cli.options.groups import panel, with_groups
from conan_cli.options.media import find_media, origins_of
from conan_cli.options.output import AsJson, ExactIds, check_output
from conan_cli.options.sides import Input, Sides
from conan_cli.output.matches import ORIGIN_KEYS, Found, by_probe, opened, write_csv, write_json
from conan_cli.output.stderr import note
from conan_engine.errors import InputError, needs_extra

_option = panel("Answering 'no match'")


@dataclass(frozen=True)
class Thresholding:
    """A threshold, or the rate and the strangers from which to set one."""

    threshold: Annotated[
        float | None,
        _option(
            "List only matches with at least this score. Default for photos and video: the model's.", metavar="COSINE"
        ),
    ] = None
    fpir: Annotated[
        float | None, _option("Set the threshold that gives this share of strangers a match.", metavar="RATE")
    ] = None
    strangers: Annotated[
        Path | None,
        _option("For --fpir: probes of people who aren't enrolled, in the form of PROBES.", metavar="DATA"),
    ] = None
    strangers_table: Annotated[Path | None, _option("As --table, for --strangers.", metavar="FILE")] = None

    def __post_init__(self) -> None:
        from conan_engine.matching.calibration import check_fpir
        from conan_engine.matching.top_k import check_threshold

        if self.threshold is not None and self.fpir is not None:
            raise InputError("give either --threshold or --fpir, not both")
        if (self.fpir is None) != (self.strangers is None):
            raise InputError("--fpir and --strangers go together: the threshold is set from people who aren't enrolled")
        if self.strangers_table and not self.strangers:
            raise InputError("--strangers-table goes with --strangers")
        check_threshold(self.threshold)
        if self.fpir is not None:
            check_fpir(self.fpir)


@with_groups
def match(
    probes: Annotated[
        Path, typer.Argument(help="Vectors that `aggregate` wrote; or with a model, embeddings, a video or photos.")
    ],
    gallery: Annotated[Path | None, typer.Argument(help="The same. Default: the gallery templates in PROBES.")] = None,
    top: Annotated[
        int | None,
        typer.Option("--top", "-k", min=1, help="Matches for each probe. Default: 10, or 1 for photos and video."),
    ] = None,
    tracks: Annotated[
        bool, typer.Option("--tracks", help="Search among the tracks in GALLERY, or else the other tracks in PROBES.")
    ] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The file to write. Default: stdout.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An HTML page to write, with the crops of each match.")
    ] = None,
    as_json: AsJson = False,
    exact_ids: ExactIds = False,
    gallery_table: Annotated[Path | None, typer.Option(metavar="FILE", help="As --table, for GALLERY.")] = None,
    model: Model = None,
    *,
    thresholding: Thresholding,
    aggregator: AggregatorOptions,
    reading: DataOptions,
    detection: Detection,
) -> None:
    """List each probe's best gallery templates, or none if it is below a threshold."""
    aggregator = aggregator.with_model(model)
    if gallery_table and not gallery:
        raise InputError("--gallery-table goes with GALLERY")
    if tracks and aggregator.by_media:
        raise InputError("--tracks aggregates both sides as probes, so --gallery-pooling doesn't apply")
    if tracks and gallery and not gallery_table and gallery.resolve() == probes.resolve():
        gallery = None
    inputs = {"probes": Input(probes, reading)}
    if gallery:
        inputs["gallery"] = Input(gallery, reading.for_other(gallery_table))
    if strangers := thresholding.strangers:
        inputs["strangers"] = Input(strangers, replace(reading.for_other(thresholding.strangers_table), role=None))
    media = find_media([one.path for one in inputs.values()], detection, model)
    for written in filter(None, (output, report)):
        read = (media.get(one.path) or one.reading.inputs(one.path) for one in inputs.values())
        check_output(written, model, *chain.from_iterable(read))
    if output and report and output.resolve() == report.resolve():
        raise InputError("--output and --report must be different files")
    if report:
        if probes not in media and not origins_of(probes, reading):
            raise InputError("--report shows crops, so PROBES must be photos, a video, or a file that `embed` wrote")
        import_faces()
        with needs_extra("faces"):
            from conan_faces.report import Side, write_report

    with ExitStack() as stack:
        sides = Sides(inputs, media, aggregator, tracks, thresholding.threshold, thresholding.fpir, bool(report))
        sides.load(detection, stack)
        entries, facts = _search(sides, top)
        kept = list(entries) if report else None  # otherwise they are written as they are found
        with opened(output) as file:
            if as_json or (output and output.suffix.lower() == ".json"):
                write_json(file, kept or entries, facts)
            elif write_csv(file, kept or entries, exact_ids, ORIGIN_KEYS if sides.origins["probes"] else []):
                advice = "--exact-ids or --json gives them unchanged"
                note(f"ids that a spreadsheet would run as formulas got an apostrophe; {advice}")
        if report and kept:
            left, right = (Side(sides.templates[side], sides.origins[side]) for side in ("probes", sides.searched))
            shown = {"Probes": probes, "Gallery": gallery or probes, "Gallery templates": facts["gallery_size"]}
            shown |= {"Threshold": facts["threshold"], "Model's fingerprint": facts["fingerprint"]}
            shown["Damaged videos"] = "; ".join(sides.damaged) or None
            write_report(report, kept, left, right, sides.weights, shown)


def _search(sides: Sides, top: int | None) -> tuple[Iterator[Found], dict[str, Any]]:
    """Returns each probe's entry, and the facts that head the JSON output."""
    from conan_engine.matching.top_k import top_k

    probes, searched = sides.vectors["probes"], sides.vectors[sides.searched]
    threshold = sides.threshold
    if sides.calibration:
        threshold = sides.calibration.threshold
    elif sides.needs_default_threshold:
        threshold = sides.default_threshold()
        note(f"the threshold is the model's default, {threshold}; --fpir sets one from your own strangers")
    elif threshold is not None and threshold > 1:
        note("nothing can match, as scores are cosines, which are at most 1")
    runs = top_k(probes, sides.vectors.get("gallery"), min(top or (1 if sides.has_face_probes else 10), len(searched)))
    first = next(runs)  # it reads the whole gallery, so a fault in that comes before any output
    facts = {
        "fingerprint": None if probes.fingerprint is None else str(probes.fingerprint),
        "gallery_size": len(searched),
        "threshold": threshold,
        "calibration": sides.calibration and asdict(sides.calibration),
    }
    found = by_probe(chain([first], runs), sides.templates["probes"], searched, threshold, sides.origins["probes"])
    return found, facts
