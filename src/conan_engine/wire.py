"""The one signature of the ONNX file, the TensorRT plan and every Triton model, and how templates are cut to fit it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.errors import Cause, TemplateError
from conan_engine.result import Outputs
from conan_engine.templates import Integers, Templates, present

MODEL_NAME = "conan"
MAX_SERVED_ROWS = 65_536
STRICT = "strict"
"""A request's parameter. If it is false, the python backend answers a bad template with a status, as a graph does."""

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Port:
    name: str
    dtype: type[np.generic]
    wire_type: str
    shape: tuple[str | int, ...]  # after the batch axis; "N" is the template size and "D" the dimension

    def sized(self, batch: int, rows: int, dim: int) -> tuple[int, ...]:
        """The whole shape, for B = `batch`, N = `rows` and D = `dim`."""
        return (batch, *[rows if size == "N" else dim if size == "D" else int(size) for size in self.shape])


INPUTS = (
    Port("embeddings", np.float32, "FP32", ("N", "D")),
    Port("lengths", np.int32, "INT32", (1,)),
    Port("role", np.int32, "INT32", (1,)),
)
OUTPUTS = (
    Port("vectors", np.float32, "FP32", ("D",)),
    Port("weights", np.float32, "FP32", ("N",)),
    Port("status", np.int32, "INT32", (1,)),
    Port("fingerprint", np.int64, "INT64", (1,)),
)


@dataclass(frozen=True, eq=False)
class Group:
    """The templates at `indices` (ascending), sent together, padded to `width` rows."""

    indices: Integers
    width: int

    def inputs(self, templates: Templates) -> dict[str, NDArray[Any]]:
        return {
            "embeddings": templates.padded(self.indices, self.width),
            "lengths": templates.lengths[self.indices, None].astype(np.int32),
            "role": templates.roles[self.indices, None],
        }

    def collect(self, answer: Tensors, templates: Templates, outputs: Outputs) -> None:
        """Puts the answer to `inputs` in the caller's order."""
        if len(self.indices) == len(templates) and len(outputs.weights) == answer["weights"].size:
            # The whole call, with no padding: a lone template, usually, for which the indexing below is the main cost.
            outputs.vectors[:], outputs.status[:] = answer["vectors"], answer["status"][:, 0]
            outputs.weights[:] = answer["weights"].reshape(-1)
            return
        outputs.vectors[self.indices] = answer["vectors"]
        outputs.status[self.indices] = answer["status"][:, 0]
        mask = present(templates.lengths[self.indices], self.width)
        places = templates.offsets[self.indices, None] + np.arange(self.width)
        outputs.weights[places[mask]] = answer["weights"][mask]


def groups(lengths: Integers, max_templates: int, max_rows: int, widths: Sequence[int] = ()) -> Iterator[Group]:
    """Groups of like length, each within `max_templates`, and `max_rows` with padding (a longer template goes alone).

    With `widths` (ascending, covering every length) a group has one of those sizes, so that a server which batches
    only equal shapes can join it with other requests. Otherwise it is as wide as its longest template, and at most a
    fifth of it is padding, beyond the first few rows.
    """
    order = np.argsort(lengths, kind="stable")
    ascending = lengths[order]
    first = 0
    while first < len(order):
        shortest = int(ascending[first])
        reach = widths[int(np.searchsorted(widths, shortest))] if len(widths) else shortest + max(shortest // 4, 3)
        room = min(max_templates, max(max_rows // reach, 1))
        stop = min(int(np.searchsorted(ascending, reach, "right")), first + room)
        yield Group(np.sort(order[first:stop]), reach if len(widths) else int(ascending[stop - 1]))
        first = stop


def fixed_widths(max_rows: int) -> tuple[int, ...]:
    """8, 16, 32 and so on, then `max_rows`: the sizes sent to a server that batches only equal shapes."""
    return (*(1 << power for power in range(3, (max_rows - 1).bit_length())), max_rows)


def refusal_text(error: TemplateError) -> str:
    """The message of a refused request: the cause's name, for programs, and then the sentence, for people."""
    return f"{error.cause.name}: {error}"


def read_refusal(text: str) -> TemplateError | None:
    """The inverse of `refusal_text`, or None for any other message. A server may have put a prefix before it."""
    found = re.search(rf"\b({'|'.join(cause.name for cause in Cause if cause)}): template (\d+) ", text)
    if not found:
        return None
    index, cause = int(found[2]), Cause[found[1]]
    detail = text.partition(f"{TemplateError(index, cause)}: ")[2]
    return TemplateError(index, cause, detail)
