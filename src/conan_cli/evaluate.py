"""`conan-engine evaluate`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer

from conan_cli.aggregation import Backend, CheckRowNorm, Name, Precision, Source, TablePath, Timeout, Url
from conan_engine.errors import InputError


def evaluate(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="[MODEL] DATA",
            help="A checkpoint, .onnx or .plan file; then X.npy, with its table X.csv beside it.",
        ),
    ],
    url: Url = None,
    table: TablePath = None,
    backend: Backend = "auto",
    precision: Precision = None,
    check_row_norm: CheckRowNorm = True,
    name: Name = "conan",
    timeout: Timeout = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Score every probe against every gallery template: TAR@FAR and rank-1, beside mean pooling."""
    if len(paths) != (2 if url is None else 1):
        raise InputError("give either MODEL and DATA, or --url and DATA")
    source = Source(paths[0] if url is None else None, url, backend, precision, check_row_norm, name, timeout)

    from rich.console import Console
    from rich.table import Column, Table

    from conan_engine.data import load_dataset
    from conan_engine.evaluation import FARS, AllPairs, mean_pooling

    dataset = load_dataset(paths[-1], table, need_subjects=True)
    pairs = AllPairs(dataset)
    vectors, _, fingerprint = source.aggregate(dataset)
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
