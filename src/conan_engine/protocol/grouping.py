"""Splits the templates of a call into requests of similar length, so that little padding is sent."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conan_engine.arguments import Integers, row_mask
from conan_engine.protocol.signature import Tensors
from conan_engine.result import Outputs
from conan_engine.templates import Templates


@dataclass(frozen=True, eq=False)
class Group:
    """The templates at `indices` (ascending), sent together, padded to `width` rows."""

    indices: Integers
    width: int

    def inputs(self, templates: Templates) -> dict[str, NDArray[Any]]:
        """Returns the input tensors of the group's request."""
        return {
            "embeddings": templates.padded(self.indices, self.width),
            "lengths": templates.lengths[self.indices, None].astype(np.int32),
            "role": templates.roles[self.indices, None],
        }

    def collect(self, answer: Tensors, templates: Templates, outputs: Outputs) -> None:
        """Copies the response to `inputs` into the call's outputs, in the caller's order."""
        if len(self.indices) == len(templates) and len(outputs.weights) == answer["weights"].size:
            # The whole call, with no padding: a lone template, usually, for which the indexing below is the main cost.
            outputs.vectors[:], outputs.status[:] = answer["vectors"], answer["status"][:, 0]
            outputs.weights[:] = answer["weights"].reshape(-1)
            return
        outputs.vectors[self.indices] = answer["vectors"]
        outputs.status[self.indices] = answer["status"][:, 0]
        mask = row_mask(templates.lengths[self.indices], self.width)
        row_indices = templates.offsets[self.indices, None] + np.arange(self.width)
        outputs.weights[row_indices[mask]] = answer["weights"][mask]


def groups(lengths: Integers, max_templates: int, max_rows: int, widths: Sequence[int] = ()) -> Iterator[Group]:
    """Yields groups of similar length, of at most `max_templates` templates and `max_rows` rows with their padding.

    A template that is longer than `max_rows` is a group by itself.
    With `widths` (ascending, covering every length) a group has one of those sizes, so that a server which batches
    only equal shapes can join it with other requests. Otherwise it is as wide as its longest template, and at most a
    fifth of it is padding, beyond the first few rows.
    """
    order = np.argsort(lengths, kind="stable")
    ascending = lengths[order]
    first = 0
    while first < len(order):
        shortest = int(ascending[first])
        max_width = widths[int(np.searchsorted(widths, shortest))] if len(widths) else shortest + max(shortest // 4, 3)
        capacity = min(max_templates, max(max_rows // max_width, 1))
        stop = min(int(np.searchsorted(ascending, max_width, "right")), first + capacity)
        yield Group(np.sort(order[first:stop]), max_width if len(widths) else int(ascending[stop - 1]))
        first = stop


def fixed_widths(max_rows: int) -> tuple[int, ...]:
    """Returns 8, 16, 32 and so on, then `max_rows`: the sizes sent to a server that batches only equal shapes."""
    return (*(1 << power for power in range(3, (max_rows - 1).bit_length())), max_rows)
