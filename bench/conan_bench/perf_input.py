"""The same templates as an input file for NVIDIA's perf_analyzer, whose own random data the model would refuse."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from conan_bench.workload import Request

_TEMPLATES = 256
_BYTES = 16 << 20


def write_perf_input(requests: Sequence[Request], widths: Sequence[int], path: Path) -> int:
    """Writes the first templates, and returns their number. They are padded to one of `widths`, if there are any."""
    templates = [(rows, int(role)) for one in requests for rows, role in zip(one.templates(), one.roles, strict=True)]
    longest = max(templates, key=lambda template: len(template[0]))[0]
    entries = []
    for rows, role in templates[: min(_TEMPLATES, max(_BYTES // longest.nbytes, 1))]:
        # perf_analyzer makes a batch of consecutive entries, which must have one shape.
        least = len(longest if len(requests[0].lengths) > 1 else rows)
        padded = np.pad(rows, [(0, next((width for width in widths if width >= least), least) - len(rows)), (0, 0)])
        embeddings = {"content": {"b64": base64.b64encode(padded.tobytes()).decode()}, "shape": padded.shape}
        entries.append({"embeddings": embeddings, "lengths": [len(rows)], "role": [role]})
    path.write_text(json.dumps({"data": entries}), encoding="ascii")
    return len(entries)
