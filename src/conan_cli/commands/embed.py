"""`conan-engine embed`: turns photos and video into a data file."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.options.faces import Detection
from conan_cli.options.groups import panel, with_groups
from conan_cli.options.output import AsJson, ExactIds, check_output
from conan_cli.output.embedding import embed_with_notes
from conan_engine.errors import InputError

_photos, _simulation = panel("Photos"), panel("Making training data")


@with_groups
def embed(
    path: Annotated[Path, typer.Argument(help="A video, or a folder with videos or with a folder for each person.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write. Its .csv goes beside it.")],
    role: Annotated[str, _photos("The role of their templates.", "--role", metavar="probe|gallery")] = "gallery",
    landmarks: Annotated[Path | None, _photos("A table of another detector's landmarks.", metavar="FILE")] = None,
    aligned: Annotated[bool, _photos("They are aligned crops of 112 x 112.", "--aligned")] = False,
    simulate_range: Annotated[
        bool, _simulation("Give each person tracks that are degraded as at long range.", "--simulate-range")
    ] = False,
    tracks_per_person: Annotated[int | None, _simulation("Default: 4.", min=1)] = None,
    seed: Annotated[int | None, _simulation("Default: 0.", min=0)] = None,
    exact_ids: ExactIds = False,
    as_json: AsJson = False,
    *,
    detection: Detection,
) -> None:
    """Find, align and embed the faces in photos and video."""
    given = {name: n for name, n in (("tracks_per_person", tracks_per_person), ("seed", seed)) if n is not None}
    if given and not simulate_range:
        raise InputError("--tracks-per-person and --seed go with --simulate-range")
    check_output(output, path, landmarks)

    settings = {"role": role, "landmarks": landmarks, "aligned": aligned, "simulate_range": simulate_range}
    summary = embed_with_notes(
        path, output, detection.load(), stride=detection.stride, exact_ids=exact_ids, **settings, **given
    )
    counts = {name: getattr(summary, name) for name in ("photos", "people", "videos", "tracks", "rows")}
    if as_json:
        problems = [problem._asdict() for problem in summary.problems]
        print(json.dumps({"output": str(output)} | asdict(summary) | {"problems": problems}))
    else:
        print(f"wrote {output} and its table ({', '.join(f'{name}: {n:,}' for name, n in counts.items() if n)})")
