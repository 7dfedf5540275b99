"""The records that kernels read. Addresses are held as integers; other places count float32 values.

Each template has one row of *state*, which holds all that is computed for it. Probes get the first rows, so that the
probe layer runs on them alone.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from conan_kernels.cpu.compiler import primitive

SUMMARISE, QUANTISE, DENSE, WEIGH, FINISH = range(5)
"""The kinds of step. A step's tasks run in any order, once all earlier steps are done."""


def _record(integers: str, *others: tuple[object, ...]) -> np.dtype[np.void]:
    return np.dtype([*((name, np.int64) for name in integers.split()), *others], align=True)


STEP = _record(
    "kind"
    " source target"  # places in the state
    " weights bias"  # addresses: packed weights, and [2, panels * PANEL] by role
    " panels group_panels"  # each group of panels reads its own inputs, as attention heads do
    " words block_words"  # one group's inputs, and one block of them; QUANTISE counts them before it packs them
    " is_int8 probes_only",
    ("slope", np.float64),
)

MODEL = _record(
    "dim"  # a multiple of LANES
    " steps step_count"
    " stride"  # between rows of state
    " heads tokens queries token_logits"  # 0 without attention; addresses of [2, dim], [2, heads, dim], [2, heads]
    " pooled places"  # where attention puts [heads, dim]; the address of where each statistic goes
    " pool_unit_rows"
    " partial_size",  # one piece's partials
    ("temperature", np.float64),
    ("least_peak", np.float64),
    ("least_norm", np.float64),
    ("most_norm", np.float64),
)

JOB = _record(
    "taken done"  # counters of tasks; they come first, as they are found by their address
    " count probes pieces"
    " rows is_half starts offsets roles"  # the input; two float16 values count as one place
    " state vectors weights status"  # the output
    " slots first_pieces arrivals"  # for each template: its row of state, its first piece, a counter of pieces done
    " owners"  # each piece's template
    " partials"  # one for each thread, and then one for each piece
    " model workers workspaces workspace_size"
)


def _reader(record: np.dtype[np.void]) -> Any:
    def at_address(builder: Any, address: Any) -> Any:
        return builder.inttoptr(address, ir.ArrayType(ir.IntType(8), record.itemsize).as_pointer())

    return primitive(numba.from_dtype(record)(numba.int64))(at_address)


step_at, model_at, job_at = map(_reader, (STEP, MODEL, JOB))
"""The record at an address. Python passes addresses, as Numba is slow to recognise an array of records."""
