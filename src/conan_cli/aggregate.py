"""`conan-engine aggregate`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from conan_engine.errors import InputError, needs_extra
from conan_engine.files import atomic

_LOCAL, _REMOTE = "With --model", "With --url"


def aggregate(
    data: Annotated[Path, typer.Argument(help="X.npy, with its table X.csv beside it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    model: Annotated[Path | None, typer.Option(help="A checkpoint, .onnx or .plan file to run here.")] = None,
    url: Annotated[str | None, typer.Option(help="A server: host:port for gRPC, or http://host:port.")] = None,
    table: Annotated[Path | None, typer.Option(help="The table, if it isn't beside the matrix.")] = None,
    backend: Annotated[str, typer.Option(help="auto, cpu or cuda.", rich_help_panel=_LOCAL)] = "auto",
    precision: Annotated[str | None, typer.Option(help="fp32, fp16 or int8.", rich_help_panel=_LOCAL)] = None,
    check_row_norm: Annotated[
        bool, typer.Option(help="Refuse rows that aren't scaled as in training.", rich_help_panel=_LOCAL)
    ] = True,
    name: Annotated[str, typer.Option(help="The served model's name.", rich_help_panel=_REMOTE)] = "conan",
    timeout: Annotated[float, typer.Option(help="Seconds for each request.", rich_help_panel=_REMOTE)] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Write one vector per template of a file, and one weight per row."""
    if (model is None) == (url is None):
        raise InputError("give either --model or --url")
    if url is not None and (backend, precision, check_row_norm) != ("auto", None, True):
        raise InputError("--backend, --precision and --no-check-row-norm go with --model: a server has its own")
    for source in (data, table or data.with_suffix(".csv"), model):
        if source and source.exists() and output.exists() and output.samefile(source):
            raise InputError(f"the output would overwrite {source}")

    import numpy as np
    from rich.console import Console
    from rich.progress import Progress

    with needs_extra("serve"):
        from conan_engine import Client, Engine
        from conan_engine.data import Aggregator, aggregate_dataset, load_dataset

        dataset = load_dataset(data, table)

    with ExitStack() as stack:
        draft = stack.enter_context(atomic(output))
        aggregator: Aggregator
        if model is not None:
            aggregator = Engine.load(model, backend, precision, check_row_norm=check_row_norm)
        else:
            aggregator = stack.enter_context(Client(str(url), model=name, timeout=timeout))
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Aggregating", total=len(dataset))
            vectors, weights, fingerprint = aggregate_dataset(
                aggregator, dataset, lambda done: bar.update(task, completed=done)
            )
        with draft.open("wb") as file:  # given a name, NumPy would add a suffix to it
            ids = dataset.template_ids
            np.savez(file, template_id=ids, vectors=vectors, fingerprint=np.int64(fingerprint), weights=weights)

    facts = {"output": str(output), "templates": len(vectors), "rows": len(weights), "fingerprint": fingerprint}
    line = f"wrote {output}: {len(vectors):,} templates, {len(weights):,} rows, fingerprint {fingerprint}"
    print(json.dumps(facts) if as_json else line)
