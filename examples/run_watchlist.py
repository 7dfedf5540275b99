"""The watchlist's command line, on data files such as an embedding matrix `X.npy` with its table `X.csv`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from qdrant_client import QdrantClient

import watchlist
from conan_engine import ConanError, Engine
from conan_engine.data import load_dataset
from conan_engine.data.extractor import require_extractor
from watchlist import Rows, Track, Watchlist, WatchlistError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Model = Annotated[Path, typer.Option(help="A checkpoint.")]
Strangers = Annotated[
    Path, typer.Option(help="A data file with the probes of at least 100 people who aren't enrolled.")
]


@app.callback()
def choose_store(
    context: typer.Context, store: Annotated[str, typer.Option(help="A folder, or a Qdrant server's URL.")] = "store"
) -> None:
    context.obj = store


def connect(context: typer.Context, create: bool = False) -> QdrantClient:
    store = context.obj
    if "://" not in store and not create and not Path(store).is_dir():
        raise WatchlistError(f"there is no folder {store!r}: enrol somebody first")
    return context.with_resource(closing(QdrantClient(url=store) if "://" in store else QdrantClient(path=store)))


@app.command()
def enrol(context: typer.Context, data: Path, model: Model, strangers: Strangers) -> None:
    """Enrol the subjects of DATA's gallery templates."""
    engine, people = Engine.load(model), dict[str, Rows]()
    for subject, rows in read(data, "gallery", engine, need_subjects=True).values():
        people[subject] = np.concatenate([people.get(subject, rows[:0]), rows])
    if faceless := [subject for subject, rows in people.items() if not len(rows)]:
        raise WatchlistError(f"{data} has no usable face of {faceless[0]!r}")
    threshold = Watchlist(connect(context, create=True), engine).enrol(people, read_strangers(strangers, engine))
    print(f"enrolled {len(people)} people; the threshold is {threshold:.2f}")


@app.command()
def identify(context: typer.Context, data: Path, track: str, model: Model) -> None:
    """Play the probe template TRACK of DATA frame by frame, and print each answer."""
    engine = Engine.load(model)
    if (found := read(data, "probe", engine).get(track)) is None or not len(found.rows):
        raise typer.BadParameter(f"{data} has no probe {track!r} with a usable face")
    for subject in Watchlist(connect(context), engine).identify(found.rows):
        print(subject or "unknown")


@app.command()
def remove(context: typer.Context, subject: str) -> None:
    """Delete a person's vector and embeddings."""
    if not watchlist.remove(connect(context), subject):
        raise typer.BadParameter(f"{subject!r} isn't enrolled")
    print(f"removed {subject}")


@app.command()
def upgrade(context: typer.Context, model: Model, strangers: Strangers) -> None:
    """Compute every vector and the threshold again, with another checkpoint."""
    engine = Engine.load(model)
    threshold = Watchlist(connect(context), engine).upgrade(read_strangers(strangers, engine))
    print(f"upgraded; the threshold is {threshold:.2f}")


def read(path: Path, role: str, engine: Engine, need_subjects: bool = False) -> dict[str, Track]:
    """Returns the templates of one role by id, without the rows that show no face. A file with no roles gets `role`."""
    data = load_dataset(path, default_role=role, need_subjects=need_subjects, media=False)
    if data.fingerprint is not None or data.dim != engine.config.dim:
        raise WatchlistError(f"{path} doesn't hold an extractor's embeddings of dimension {engine.config.dim}")
    if not len(data := data.select(data.with_role(role))):
        raise WatchlistError(f"{path} has no {role} templates")
    data = data.with_faces()
    require_extractor(data, engine.config, f"the rows of {path}")
    subjects = [""] * len(data) if data.subject_ids is None else data.subject_ids.tolist()
    tracks = map(Track, subjects, np.split(data.rows(), data.offsets[1:-1]))
    return dict(zip(data.template_ids.tolist(), tracks, strict=True))


def read_strangers(path: Path, engine: Engine) -> list[Track]:
    return [track for track in read(path, "probe", engine).values() if len(track.rows)]


if __name__ == "__main__":
    try:
        app()
    except ConanError as error:
        sys.exit(f"error: {error.message}")  # without the library's settings, for which this program has no options
    except (WatchlistError, OSError) as error:
        sys.exit(f"error: {error}")
