"""The help texts of `--backend` and `--precision`, written from the table of backends."""

from collections.abc import Collection

from conan_engine.backends import BACKENDS


def backend_help(names: Collection[str] = BACKENDS) -> str:
    """Returns the help of a `--backend` option that takes these backends."""
    return f"One of auto (the default), {', '.join(names)}."


def precision_help(names: Collection[str] = BACKENDS) -> str:
    """Returns the help of a `--precision` option, which lists what each of these backends takes."""
    choices = "; ".join(f"{name}: {' or '.join(BACKENDS[name].precisions)}" for name in names)
    return f"The MLP's precision ({choices}). The first is the default."
