"""Reads another program's state dict, and maps its keys to the checkpoint's tensor names."""

import json
import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from conan_engine.errors import CheckpointError, InputError, Setting
from conan_engine.files import PathLike, check_torch_file

KeyMap = Mapping[str, str | None]
"""Maps a key of theirs, or any run of its dotted pieces, to our name. None ignores the keys that it matches."""

_LINEAR = r"probe|mlp\.(0|[1-9][0-9]*)|attention\.(out_proj|query|key|value)"
_OURS = re.compile(
    rf"tokens(\.(probe|gallery|gallery_first))?|attention\.in_proj_(weight|bias)|({_LINEAR})\.(weight|bias)"
)
_MAX_ENTRIES = 100_000


def read_state(path: PathLike) -> dict[str, Tensor]:
    """Returns every tensor of a torch or safetensors file, with the keys of nested dicts joined by dots."""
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
    state = dict(_flatten(loaded)) if isinstance(loaded, Mapping) else {}
    if not state:
        raise CheckpointError(f"{path} holds no dict of tensors: save model.state_dict()")
    return state


def _flatten(state: object) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of nested dicts, breadth first. The search is bounded, as a pickle can contain itself."""
    pending: list[tuple[tuple[str, ...], object]] = [((), state)]
    for count, (path, value) in enumerate(pending):
        if count > _MAX_ENTRIES or len(path) > 32:
            raise CheckpointError("the state dict is nested too deeply or has too many entries")
        if isinstance(value, Tensor):
            yield ".".join(path), value
        elif isinstance(value, Mapping):
            pending += [((*path, str(key)), inner) for key, inner in value.items()]


def read_key_map(path: PathLike) -> KeyMap:
    """Reads a key map from a JSON file."""
    try:
        key_map = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path}: not JSON ({error})") from None
    if not isinstance(key_map, dict) or not all(isinstance(ours, str | None) for ours in key_map.values()):
        raise InputError(f'{path}: a key map is a JSON object from their names to ours or null, as in {{"fc": "mlp"}}')
    return key_map


def match_keys(keys: list[str], key_map: KeyMap, under: str | None) -> tuple[dict[str, str], list[str]]:
    """Returns their key for each of our names, and the keys that match none. `under` selects one of several models."""
    if under is not None:
        keys = [key for key in keys if _after(under, key) is not None]
        if not keys:
            raise InputError(f"no key is under {under!r}")
    if unused := [theirs for theirs in key_map if all(_after(theirs, key) is None for key in keys)]:
        raise InputError(f"the key map names {listed(unused)}, which no key holds; the keys are {listed(keys)}")
    matched: dict[str, str] = {}
    unmatched = []
    for key in keys:
        name = _our_name(key, key_map)
        if name == "":
            unmatched.append(key)
        elif name is not None and matched.setdefault(name, key) != key:
            raise InputError(
                f"both {matched[name]!r} and {key!r} would be {name}: choose one model, or map the other key to null",
                Setting("under"),
            )
    return matched, unmatched


def _our_name(key: str, key_map: KeyMap) -> str | None:
    """Returns our name for a key, less prefixes such as `module.`. It is None if the map ignores it, "" if unknown."""
    suffixes = {theirs: suffix for theirs in key_map if (suffix := _after(theirs, key)) is not None}
    if not suffixes:
        pieces = key.split(".")
        endings = (".".join(pieces[i:]) for i in range(len(pieces)))
        return next(filter(_OURS.fullmatch, endings), "")
    if any(key_map[theirs] is None for theirs in suffixes):
        return None
    theirs = min(suffixes, key=lambda theirs: (len(suffixes[theirs]), -len(theirs)))
    name = f"{key_map[theirs]}{suffixes[theirs]}"
    return name if _OURS.fullmatch(name) else ""


def _after(run: str, key: str) -> str | None:
    """Returns what follows `run` in `key`, if it is there as whole pieces: ".weight" for "fc" in "net.fc.weight"."""
    _, found, suffix = f".{key}.".partition(f".{run.strip('.')}.")
    return f".{suffix}"[:-1] if found else None


def listed(names: list[str], limit: int = 20) -> str:
    """Formats the first of these names for a message."""
    return ", ".join(map(repr, names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")
