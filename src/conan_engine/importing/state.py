"""Reads another program's tensors, and finds which of ours each one is."""

from __future__ import annotations

import json
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from conan_engine.errors import CheckpointError, InputError
from conan_engine.files import PathLike, check_torch_file

KeyMap = Mapping[str, str | None]
"""Their key, or any run of its dotted pieces, to our name. None ignores what it matches."""

_LINEAR = r"probe|mlp\.(0|[1-9][0-9]*)|attention\.(out_proj|query|key|value)"
_OURS = re.compile(
    rf"tokens(\.(probe|gallery|gallery_first))?|attention\.in_proj_(weight|bias)|({_LINEAR})\.(weight|bias)"
)
_MAX_ENTRIES = 100_000


@dataclass
class Matches:
    keys: dict[str, str] = field(default_factory=dict)  # our name -> their key
    unmatched: list[str] = field(default_factory=list)


def read_state(path: PathLike) -> dict[str, Tensor]:
    """Every tensor of a torch or safetensors file, with the keys of nested dicts joined by dots."""
    path = Path(path)
    if not path.is_file():
        raise CheckpointError(f"{path}: no such file")
    check_torch_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} holds something other than tensors and plain values, and loading that could run code: "
            "save it again with torch.save(model.state_dict(), path)"
        ) from None
    except Exception as error:  # a damaged pickle fails in any number of ways
        raise CheckpointError(f"{path}: not a readable state dict ({type(error).__name__})") from None
    if not (state := dict(_tensors(loaded))):
        raise CheckpointError(f"{path} holds no dict of tensors: save model.state_dict()")
    return state


def _tensors(loaded: object) -> Iterator[tuple[str, Tensor]]:
    pending = [((), loaded)] if isinstance(loaded, Mapping) else list[tuple[tuple[str, ...], object]]()
    # A pickle can hold itself.
    for count, (path, value) in enumerate(pending):
        if count > _MAX_ENTRIES or len(path) > 32:
            raise CheckpointError("the state dict is nested too deeply or has too many entries")
        if isinstance(value, Tensor):
            yield ".".join(path), value
        elif isinstance(value, Mapping):
            pending += [((*path, str(key)), inner) for key, inner in value.items()]


def read_key_map(path: PathLike) -> KeyMap:
    try:
        key_map = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not JSON ({error})") from None
    if not isinstance(key_map, dict) or not all(isinstance(ours, str | None) for ours in key_map.values()):
        raise InputError(f'{path}: a key map is a JSON object from their names to ours or null, as in {{"fc": "mlp"}}')
    return key_map


def match_keys(keys: list[str], key_map: KeyMap, under: str | None) -> Matches:
    """What comes before a known name (`state_dict.`, `module.`) doesn't count. Only keys in `under` are read."""
    if under is not None and not (keys := [key for key in keys if _after(under, key) is not None]):
        raise InputError(f"no key is under {under!r}")
    if idle := [theirs for theirs in key_map if all(_after(theirs, key) is None for key in keys)]:
        raise InputError(f"the key map names {listed(idle)}, which no key holds; the keys are {listed(keys)}")
    matches = Matches()
    for key in keys:
        name = _our_name(key, key_map)
        if name == "":
            matches.unmatched.append(key)
        elif name is not None and matches.keys.setdefault(name, key) != key:
            raise InputError(
                f"both {matches.keys[name]!r} and {key!r} would be {name}: "
                "choose one model with --under, or map the other key to null"
            )
    return matches


def _our_name(key: str, key_map: KeyMap) -> str | None:
    """None if the map ignores the key, and "" if it is none of ours."""
    rests = {theirs: rest for theirs in key_map if (rest := _after(theirs, key)) is not None}
    if not rests:
        pieces = key.split(".")
        return next(filter(_OURS.fullmatch, (".".join(pieces[i:]) for i in range(len(pieces)))), "")
    if any(key_map[theirs] is None for theirs in rests):
        return None
    theirs = min(rests, key=lambda theirs: (len(rests[theirs]), -len(theirs)))
    name = f"{key_map[theirs]}{rests[theirs]}"
    return name if _OURS.fullmatch(name) else ""


def _after(run: str, key: str) -> str | None:
    """What follows `run` in `key`, if it is there as whole pieces: ".weight" for "fc" in "net.fc.weight"."""
    _, found, rest = f".{key}.".partition(f".{run.strip('.')}.")
    return f".{rest}"[:-1] if found else None


def listed(names: list[str], most: int = 20) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
