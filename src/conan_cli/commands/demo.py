"""`conan-engine demo`."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from conan_cli.foreground import interruptible
from conan_cli.options.output import AsJson
from conan_engine.errors import needs_extra
from conan_engine.files import temporary_folder

_DIM = 128
_SUBJECTS = {"train": 400, "test": 200}
_EPOCHS = 8
_FAR = 1e-2


def demo(
    seed: Annotated[int, typer.Option(min=0, help="For the data and the training.")] = 0,
    as_json: AsJson = False,
) -> None:
    """On generated data: train, export, serve on Triton, call, report and shut down."""
    with interruptible(), temporary_folder() as folder:
        report = _run_demo(folder, seed)
    if as_json:
        print(json.dumps(report))
        return
    print(f"{report['templates']} templates of {report['people']} people who weren't in the training data:")
    print(f"  {'':<16}{'TAR@FAR=1e-2':>14}{'rank-1':>10}")
    for label, key in (("CoNAN, served", "conan"), ("mean pooling", "mean_pooling")):
        print(f"  {label:<16}{report[key]['tar']:>14.1%}{report[key]['rank_1']:>10.1%}")
    print(f"Served in {report['call_seconds'] * 1000:.0f} ms, within {report['onnx_distance']:.0e} of the ONNX file.")


def _run_demo(folder: Path, seed: int) -> dict[str, Any]:
    """Runs every stage, with its files in `folder`, and returns the figures."""
    _stage("Finding a Triton server")
    with needs_extra("all"):
        import numpy as np
        import torch

        from conan_engine import Client, Engine
        from conan_engine.data import aggregate_dataset, load_dataset
        from conan_engine.evaluation import AllPairs, mean_pooling
        from conan_engine.synthetic import write_dataset
        from conan_engine.training import train
        from conan_export.onnx import export_onnx
        from conan_export.repository import write_repository
        from conan_export.serving import serve
        from conan_export.serving.install import find_server
    find_server()

    _stage("Generating embeddings")
    for number, (split, people) in enumerate(_SUBJECTS.items()):
        write_dataset(folder / f"{split}.npy", people=people, dim=_DIM, seed=2 * seed + number)
    data, test = (load_dataset(folder / f"{split}.npy", need_subjects=True) for split in _SUBJECTS)

    _stage("Training")
    torch.set_num_threads(1)  # more don't help a model this small, and wait for each other on a busy machine
    checkpoint = train(data, preset="compact", seed=seed, epochs=_EPOCHS, device="cpu")

    _stage("Exporting an ONNX file and a Triton repository (the first run compiles the CPU kernels)")
    export_onnx(checkpoint, folder / "model.onnx")
    write_repository(checkpoint, folder / "repository", backend="cpu")
    from_onnx, _, _ = aggregate_dataset(Engine.load(folder / "model.onnx"), test)

    _stage("Starting Triton")
    with serve(folder / "repository") as server, Client(server.grpc_url) as client:
        _stage(f"Calling {server.grpc_url}")
        started = time.perf_counter()
        vectors, _, fingerprint = aggregate_dataset(client, test)
        seconds = time.perf_counter() - started
        _stage("Shutting down")

    pairs = AllPairs(test)
    scores = {"conan": pairs.score(vectors, [_FAR]), "mean_pooling": pairs.score(mean_pooling(test), [_FAR])}
    return {
        "people": _SUBJECTS["test"],
        "templates": len(test),
        "fingerprint": str(fingerprint),
        "far": _FAR,
        **{name: {"tar": metrics.tar[_FAR].value, "rank_1": metrics.rank[1].value} for name, metrics in scores.items()},
        "call_seconds": seconds,
        "onnx_distance": float(np.linalg.norm(vectors - from_onnx, axis=1).max()),
    }


def _stage(text: str) -> None:
    print(f"{text}...", file=sys.stderr, flush=True)
