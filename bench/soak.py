"""Serves a checkpoint under mixed traffic, checks every answer, and watches memory. It exits with 1 on any fault.

python bench/soak.py MODEL [--seconds 600] [--clients 16] [--pause 0.1]
"""

import json
import sys
from pathlib import Path

import typer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.soak import soak


def main(model: Path, seconds: float = 600, clients: int = 16, pause: float = 0.1, backend: str = "cpu"):
    """PAUSE is the mean time, in seconds, that a client waits between calls."""
    report = soak(model, seconds, clients, pause, backend)
    print(json.dumps(report, indent=2))
    raise typer.Exit(not report["passed"])


if __name__ == "__main__":
    typer.run(main)
