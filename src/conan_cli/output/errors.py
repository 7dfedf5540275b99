"""Writes a library error as one line, with the flags that can correct it."""

from conan_engine.errors import ConanError, MissingModelError, Setting

_FLAGS = {
    "Client.model": "name",
    "Client.token": "token-file",
    "Layout.version": "model-version",
    "Reading.columns": "column",
    **{f"Reading.{role}_lists": f"{role}-list" for role in ("gallery", "probe")},
    **{f"Endpoints.{port}": f"{port}-port" for port in ("http", "grpc", "metrics")},
}
"""The settings whose flag has another name."""

_NO_MODEL = "; if you have no model yet, `conan-engine init` writes one that needs no data"


def describe(error: Exception) -> str:
    """Returns the error's message, with its settings written as flags. One about a missing model points to `init`."""
    if not isinstance(error, ConanError):
        return str(error)
    needs_model = isinstance(error, MissingModelError) or Setting("model") in error.settings
    return error.describe(as_flag) + (_NO_MODEL if needs_model else "")


def as_flag(setting: Setting) -> str:
    """Returns a keyword argument as it is typed on the command line, such as `--no-check-row-norm` or `--flip mean`."""
    name, value = _FLAGS.get(setting.name, setting.name.rpartition(".")[2].replace("_", "-")), setting.value
    if isinstance(value, dict):
        return " ".join(f"--{name} {key}={item}" for key, item in value.items())
    if value is None or isinstance(value, bool):
        return f"--no-{name}" if value is False else f"--{name}"
    return f"--{name} {value}"
