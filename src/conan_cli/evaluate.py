"""`conan-engine evaluate`."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from conan_engine.errors import InputError, needs_extra

_LOCAL, _REMOTE = "With MODEL", "With --url"


def evaluate(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="[MODEL] DATA",
            help="A checkpoint, .onnx or .plan file; then X.npy, with its table X.csv beside it.",
        ),
    ],
    url: Annotated[
        str | None, typer.Option(help="A server in place of MODEL: host:port for gRPC, or http://host:port.")
    ] = None,
    table: Annotated[Path | None, typer.Option(help="The table, if it isn't beside the matrix.")] = None,
    backend: Annotated[str, typer.Option(help="auto, cpu or cuda.", rich_help_panel=_LOCAL)] = "auto",
    precision: Annotated[str | None, typer.Option(help="Of the MLP. Default: fp32.", rich_help_panel=_LOCAL)] = None,
    check_row_norm: Annotated[
        bool, typer.Option(help="Refuse rows that aren't scaled as in training.", rich_help_panel=_LOCAL)
    ] = True,
    name: Annotated[str, typer.Option(help="The served model's name.", rich_help_panel=_REMOTE)] = "conan",
    timeout: Annotated[float, typer.Option(help="Seconds for each request.", rich_help_panel=_REMOTE)] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score every probe against every gallery template: TAR@FAR and rank-1, beside mean pooling."""
    if len(paths) != (2 if url is None else 1):
        raise InputError("give either MODEL and DATA, or --url and DATA")
    if url is not None and (backend, precision, check_row_norm) != ("auto", None, True):
        raise InputError("--backend, --precision and --no-check-row-norm go with MODEL: a server has its own")

    from rich.console import Console
    from rich.progress import Progress
    from rich.table import Column, Table

    from conan_engine.data import Aggregator, aggregate_dataset, load_dataset
    from conan_engine.evaluation import FARS, AllPairs, mean_pooling

    dataset = load_dataset(paths[-1], table, need_subjects=True)
    pairs, console = AllPairs(dataset), Console(stderr=True)
    with ExitStack() as stack:
        aggregator: Aggregator
        if url is None:
            with needs_extra("serve"):
                from conan_engine import Engine

            aggregator = Engine.load(paths[0], backend, precision, check_row_norm=check_row_norm)
        else:
            from conan_engine import Client

            aggregator = stack.enter_context(Client(url, model=name, timeout=timeout))
        bar = stack.enter_context(Progress(console=console, transient=True, disable=not console.is_terminal))
        task = bar.add_task("Aggregating", total=len(dataset))
        vectors, _, fingerprint = aggregate_dataset(aggregator, dataset, lambda done: bar.update(task, completed=done))
        bar.add_task("Scoring", total=None)
        methods = {"conan": pairs.score(vectors), "mean_pooling": pairs.score(mean_pooling(dataset))}

    labels = {far: f"1e{round(math.log10(far))}" for far in FARS}
    if as_json:
        counts = {"probes": len(pairs.probes), "mated_probes": pairs.mated_probes, "gallery": len(pairs.gallery)}
        counts |= {"mated_pairs": pairs.mated_pairs, "non_mated_pairs": pairs.non_mated_pairs}
        figures = {
            method: {"tar_at_far": {labels[far]: tar for far, tar in found.tar_at_far.items()}, "rank_1": found.rank_1}
            for method, found in methods.items()
        }
        print(json.dumps({"fingerprint": fingerprint, **counts, **figures}))
        return
    headers = [*(f"TAR@{label}" for label in labels.values()), "rank-1"]
    shown = Table("%", *(Column(header, justify="right") for header in headers), box=None, pad_edge=False)
    for method, found in zip(("CoNAN", "mean pooling"), methods.values(), strict=True):
        shares = (*found.tar_at_far.values(), found.rank_1)
        shown.add_row(method, *("-" if share is None else f"{100 * share:.1f}" for share in shares))
    Console().print(shown)
    print(f"{pairs.mated_pairs:,} mated and {pairs.non_mated_pairs:,} non-mated pairs; fingerprint {fingerprint}")
    if None in methods["conan"].tar_at_far.values():
        print("-: too few non-mated pairs to measure this FAR")
