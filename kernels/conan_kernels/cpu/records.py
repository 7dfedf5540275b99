"""The structs through which Python describes the work to the kernels.

Each is a NumPy structured dtype, which a kernel reads and writes through its address, like a C struct. A MODEL and its
STEPs are filled once by `Program`, and a JOB for each call by `jobs.prepare_job`. Pointers are stored as integer
addresses, while offsets, strides and sizes count float32 values, unless their name says bytes.

The *state* is a float32 matrix with one row for each template, which holds all of its activations. Steps name their
inputs and outputs by offset in that row. Probes get the first rows, so that the probe layer runs on them alone.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from conan_kernels.cpu.emit import INT8
from conan_kernels.cpu.simd import address_cast

SUMMARISE, QUANTISE, DENSE, WEIGH, FINISH = range(5)
"""The kinds of step. A step's tasks run in any order, once all earlier steps are done."""


def _record(int_fields: str, float_fields: str = "") -> np.dtype[np.void]:
    integers = [(name, np.int64) for name in int_fields.split()]
    return np.dtype(integers + [(name, np.float64) for name in float_fields.split()], align=True)


def record_cast(record: np.dtype[np.void]) -> Any:
    """Returns an intrinsic that casts an address to this struct."""
    return address_cast(numba.from_dtype(record), ir.ArrayType(INT8, record.itemsize))


STEP = _record(
    "kind"
    " source target"  # offsets in a row of the state
    " weights bias"  # addresses of the packed weights, and of the bias [2, panels * PANEL] by role
    " panels group_panels"  # each group of panels reads its own inputs, as attention heads do
    " words block_words"  # 32-bit words in one group's inputs and in one block; for QUANTISE, before quantising
    " is_int8 probes_only",
    "slope",  # of the LeakyReLU
)

MODEL = _record(
    "dim"  # a multiple of LANES
    " steps step_count"
    " stride"  # between rows of the state
    " heads tokens queries token_logits"  # 0 without attention; addresses of [2, dim], [2, heads, dim], [2, heads]
    " pooled statistic_offsets"  # the offset of attention's output [heads, dim]; the address of six more offsets
    " pool_unit_rows"
    " template_cost"  # the dense layers' work for one template, counted in rows; 0 if jobs may have no shards
    " partial_size",  # of one segment's partial results: see `pooling`
    "temperature min_magnitude min_norm max_norm",
)

JOB = _record(
    "next_task tasks_done"  # atomic counters, which `schedule` expects at bytes 0 and 8
    " count probes segments"  # the numbers of templates, of probes among them, and of their segments
    " row_table offsets roles"  # the input: see `rows`
    " state vectors output_width weights status"  # the output
    " shards shard_bytes"  # their number, and the room in `workspaces` for each worker's record and scratch memory
    " state_rows first_segments segments_done"  # int64 arrays by template; the last holds atomic counters
    " segment_templates"  # an int64 array of each segment's template
    " partials"  # one for each worker, for templates of one segment, and then one for each segment
    " model workers workspaces workspace_size"
)

# Python passes addresses, not arrays, as Numba is slow to recognise the type of an array of records.
step_at, model_at, job_at = map(record_cast, (STEP, MODEL, JOB))
