"""Makes requests from a data file, with its own lengths, roles and number type."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from conan_bench.workload import Request, Workload, check_request_bytes
from conan_engine.data import Dataset
from conan_engine.errors import InputError, Setting

MAX_TEMPLATES = 4096
MAX_VALUES = 32 << 20
"""They bound the sample of a file that each process of the generator holds in memory."""


@dataclass(frozen=True)
class Replay(Workload):
    """Requests of `batch` templates each, from a sample of the data file `name`. `rows` is the range of its lengths."""

    name: str = field(kw_only=True)
    sample: Dataset = field(kw_only=True, repr=False)

    @classmethod
    def of(cls, dataset: Dataset, name: str, batch: int = 1, seed: int = 0) -> Self:
        """Reads a random sample of the templates, in random order, and leaves out the rows that show no face."""
        if dataset.fingerprint is not None:
            raise InputError(f"{name} holds vectors that are aggregated already, not rows", Setting("data"))
        order = np.random.default_rng(seed).permutation(np.flatnonzero(dataset.lengths))[:MAX_TEMPLATES]
        fitting = np.count_nonzero(dataset.lengths[order].cumsum() * dataset.dim <= MAX_VALUES)
        chosen = dataset.select(order[: max(fitting, 1)])
        if len(chosen):
            rows = chosen.rows()
            chosen = Dataset(rows, np.arange(len(rows)), chosen.lengths, chosen.template_ids, chosen.roles)
            chosen = chosen.with_faces().without_empty()
        if not len(chosen):
            raise InputError(f"{name} has no template with a usable face", Setting("data"))
        lengths = sorted({chosen.lengths.min(), chosen.lengths.max()})
        return cls("-".join(map(str, lengths)), batch, seed, name=name, sample=chosen)

    def requests(self, dim: int, max_rows: int, row_norm: tuple[float, float] | None) -> list[Request]:
        """Returns requests that hold every template of the sample. The last is filled up with the first templates."""
        sample = self.sample
        check_request_bytes(self.batch * sample.lengths.mean() * sample.dim * sample.matrix.dtype.itemsize)
        indices = np.resize(np.arange(len(sample)), (-(-len(sample) // self.batch), self.batch))
        parts = map(sample.select, indices)
        return [Request(np.array(part.rows()), part.lengths, part.roles, part.template_ids) for part in parts]

    def describe(self) -> dict[str, Any]:
        facts = {"templates": len(self.sample), "mean_rows": float(self.sample.lengths.mean())}
        return super().describe() | {"data": self.name, "dtype": self.sample.matrix.dtype.name, **facts}
