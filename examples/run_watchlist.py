"""The watchlist's command line, on data files: an embedding matrix `X.npy` with its table `X.csv`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer
from qdrant_client import QdrantClient

import watchlist
from conan_engine import ConanError, Engine
from watchlist import Rows, Track, Watchlist, WatchlistError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Model = Annotated[Path, typer.Option(help="A checkpoint.")]
Strangers = Annotated[
    Path, typer.Option(help="A data file with the probes of at least 100 people who aren't enrolled.")
]


@app.callback()
def connect(
    context: typer.Context, store: Annotated[str, typer.Option(help="A folder, or a Qdrant server's URL.")] = "store"
) -> None:
    client = QdrantClient(url=store) if "://" in store else QdrantClient(path=store)
    context.obj = context.with_resource(closing(client))


@app.command()
def enrol(context: typer.Context, data: Path, model: Model, strangers: Strangers) -> None:
    """Enrol the subjects of DATA's gallery templates."""
    people = {subject: rows for (subject,), rows in read(data, "gallery", "subject_id").items()}
    threshold = Watchlist(context.obj, Engine.load(model)).enrol(people, read_tracks(strangers))
    print(f"enrolled {len(people)} people; the threshold is {threshold:.2f}")


@app.command()
def identify(context: typer.Context, data: Path, track: str, model: Model) -> None:
    """Play the probe template TRACK of DATA frame by frame, and print each answer."""
    if (frames := read(data, "probe", "template_id").get((track,))) is None:
        raise typer.BadParameter(f"{data} has no probe {track!r}")
    for subject in Watchlist(context.obj, Engine.load(model)).identify(frames):
        print(subject or "unknown")


@app.command()
def remove(context: typer.Context, subject: str) -> None:
    """Delete a person's vector and embeddings."""
    if not watchlist.remove(context.obj, subject):
        raise typer.BadParameter(f"{subject!r} isn't enrolled")
    print(f"removed {subject}")


@app.command()
def upgrade(context: typer.Context, model: Model, strangers: Strangers) -> None:
    """Compute every vector and the threshold again, with another checkpoint."""
    threshold = Watchlist(context.obj, Engine.load(model)).upgrade(read_tracks(strangers))
    print(f"upgraded; the threshold is {threshold:.2f}")


def read(data: Path, role: str, *columns: str) -> dict[tuple[str, ...], Rows]:
    """Returns the rows of one role, grouped by these columns of the table."""
    rows, table = np.load(data), pd.read_csv(data.with_suffix(".csv"), dtype=str, keep_default_na=False)
    return {key: rows[lines.index] for key, lines in table[table["role"] == role].groupby(list(columns))}


def read_tracks(data: Path) -> list[Track]:
    return [Track(subject, rows) for (subject, _), rows in read(data, "probe", "subject_id", "template_id").items()]


if __name__ == "__main__":
    try:
        app()
    except (ConanError, WatchlistError, OSError) as error:
        sys.exit(f"error: {error}")
