"""Writes a library error as one line, with the flags that can correct it."""

from conan_engine.errors import ConanError, Setting

_FLAGS = {
    "columns": "column",
    "gallery_lists": "gallery-list",
    "probe_lists": "probe-list",
    "version": "model-version",
    "http": "http-port",
    "grpc": "grpc-port",
    "metrics": "metrics-port",
}
"""The settings whose flag has another name."""


def describe(error: Exception) -> str:
    """Returns the error's message, with its settings written as flags."""
    return error.describe(as_flag) if isinstance(error, ConanError) else str(error)


def as_flag(setting: Setting) -> str:
    """Returns a keyword argument as it is typed on the command line, such as `--no-check-row-norm` or `--flip mean`."""
    name, value = _FLAGS.get(setting.name, setting.name.replace("_", "-")), setting.value
    if isinstance(value, dict):
        return " ".join(f"--{name} {key}={item}" for key, item in value.items())
    if value is None or isinstance(value, bool):
        return f"--no-{name}" if value is False else f"--{name}"
    return f"--{name} {value}"
