"""What a served model takes, as its Triton config says."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from conan_engine.errors import ServerError
from conan_engine.protocol.grouping import fixed_widths
from conan_engine.protocol.signature import PADDED, SIGNATURES
from conan_engine.tails import NonMatedTails

MAX_SERVED_ROWS = 65_536
ROWS_PREFIX = "expected_rows_of_version_"  # and its number
TAILS_PREFIX = "non_mated_tails_"  # and a fingerprint


@dataclass(frozen=True)
class Limits:
    """The sizes and the kind of rows that a served model accepts."""

    dim: int
    max_batch: int  # templates in a request
    max_rows: int  # rows in a template
    ragged: bool  # whether the server batches requests of different N together
    row_norm: tuple[float, float] | None  # the mean row norm that the checkpoint expects
    row_sketch: str | None = field(default=None, repr=False)  # the checkpoint's, for checking a whole file
    packed: bool = False  # whether the server has the packed signature too
    extractor_hash: str | None = None  # the checkpoint's
    max_crops: int = 0  # in a template; 0 if the server has no recogniser
    # By fingerprint. They aren't compared, as two servers of one model may hold different older versions.
    non_mated_tails: Mapping[int, NonMatedTails] = field(default_factory=dict, compare=False)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], version: str = "") -> Self:
        """Reads the JSON form of a `config.pbtxt`, whose model must have the padded signature.

        The expected rows are those of `version`. If the config has none for it, they are in the plain parameters.
        """
        try:
            tensors = {tensor["name"]: tensor for tensor in (*config["input"], *config["output"])}
            embeddings, *_ = [tensors[spec.name] for spec in PADDED.inputs + PADDED.outputs]
            settings = {key: value.get("string_value") for key, value in config.get("parameters", {}).items()}
            settings |= json.loads(settings.get(f"{ROWS_PREFIX}{version}") or "{}")
            low, _, high = (settings.get("row_norm") or "").partition(",")
            tails = {
                int(key.removeprefix(TAILS_PREFIX)): NonMatedTails.parse((text or "").split(","))
                for key, text in settings.items()
                if key.startswith(TAILS_PREFIX)
            }
            limits = cls(
                dim=int(embeddings["dims"][1]),
                max_batch=int(config["max_batch_size"]),
                max_rows=int(settings.get("max_rows") or MAX_SERVED_ROWS),
                ragged=bool(embeddings.get("allow_ragged_batch")),
                row_norm=(float(low), float(high)) if low else None,
                row_sketch=settings.get("row_sketch") or None,
                extractor_hash=settings.get("extractor_hash") or None,
                max_crops=int(settings.get("max_crops") or 0),
                non_mated_tails=tails,
                packed=all(spec.name in tensors for one in SIGNATURES for spec in one.inputs + one.outputs),
            )
        except (LookupError, TypeError, ValueError):
            limits = None
        if limits is None or min(limits.dim, limits.max_batch, limits.max_rows) < 1:
            raise ServerError("the served model doesn't have CoNAN's inputs and outputs")
        return limits

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The sizes to pad to, or none if any size will do."""
        return () if self.ragged else fixed_widths(self.max_rows)


def versions_differ(config: Mapping[str, Any]) -> bool:
    """Returns whether the versions in the JSON form of a `config.pbtxt` expect different rows."""
    return any(key.startswith(ROWS_PREFIX) for key in config.get("parameters", {}))
