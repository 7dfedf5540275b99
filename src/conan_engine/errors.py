"""The exception tree. No message holds a value from a row, as embeddings are biometric data."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from conan_kernels.status import Cause

__all__ = ["Cause", "CheckpointError", "ConanError", "InputError", "TemplateError", "UnavailableError", "needs_extra"]

_REASONS = {
    Cause.NO_ROWS: "has no rows",
    Cause.TYPE: "isn't a plain array of floats",
    Cause.DIMENSION: "has the wrong dimension",
    Cause.LENGTH: "has a length outside 1..N",
    Cause.TOO_LONG: "has more rows than the limit",
    Cause.ROLE: "has an unknown role (use 'probe' or 0, 'gallery' or 1)",
    Cause.MAGNITUDE: "holds NaN, infinity or a magnitude above 1e6",
    Cause.VANISHING: "holds no magnitude above 1e-6",
    Cause.ZERO_ROW: "has an all-zero row: leave out frames with no face, and pass lengths with a zero-padded batch",
    Cause.ROW_NORM: "has a mean row norm outside the checkpoint's row_norm: its rows are not scaled as in training",
    Cause.OVERFLOW: "overflows the model's precision",
    Cause.CANCELLED: "has rows that cancel to nothing",
}


class ConanError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(ConanError, ValueError):
    """An argument or a file that can't be used."""


class CheckpointError(InputError):
    """A model file that is missing, damaged, mismatched or too new."""


class TemplateError(InputError):
    """A refused template. `template` is its index in the call, or its id in a file."""

    def __init__(self, template: int | str, cause: Cause, detail: str = "") -> None:
        super().__init__(template, cause, detail)
        self.template, self.cause, self.detail = template, cause, detail

    def __str__(self) -> str:
        if self.cause == Cause.TYPE and self.detail:  # the detail says the same, more exactly
            return f"template {self.template!r} {self.detail}"
        return f"template {self.template!r} {_REASONS[self.cause]}" + (f": {self.detail}" if self.detail else "")

    def named(self, template: int | str) -> TemplateError:
        """The same refusal, under the name that the caller knows."""
        return TemplateError(template, self.cause, self.detail)


class UnavailableError(ConanError, RuntimeError):
    """A backend, an extra or a program that can't run here."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UnavailableError(f"{error.name} is missing: install conan-engine with its '{extra}' extra") from error
