"""Groups of options: a dataclass whose fields are options, and a panel of `--help`."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from itertools import chain
from typing import Annotated, Any, get_origin

import typer


def panel(title: str, **defaults: Any) -> Callable[..., Any]:
    """Returns a function that declares an option, from its help and any other names, in this panel of `--help`."""
    return lambda text, *names, **more: typer.Option(*names, help=text, rich_help_panel=title, **(defaults | more))


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the options of each parameter whose type is a dataclass, and gives the command that dataclass."""
    own = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)}
    options = {name: _options_of(group) for name, group in groups.items()}
    shown = [one for name, one in own.items() if name not in groups] + list(chain(*options.values()))

    @wraps(command)
    def run(**given: Any) -> None:
        made = {name: group(**{o.name: given.pop(o.name) for o in options[name]}) for name, group in groups.items()}
        command(**given, **made)

    run.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in shown])  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in shown}
    return run


def _options_of(group: type) -> list[inspect.Parameter]:
    """Returns the fields that are annotated as options. Any other keeps its default."""
    return [one for one in inspect.signature(group).parameters.values() if get_origin(one.annotation) is Annotated]
