"""Rearranges another model's tensors into the checkpoint's layout."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from conan_engine.arguments import Floats
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import PARTS, Config
from conan_engine.errors import CheckpointError, InputError, Setting
from conan_engine.importing.state import KeyMap, listed, match_keys


class Conversion(NamedTuple):
    """A converted checkpoint, and where the two models' tensors didn't correspond."""

    checkpoint: Checkpoint
    unmatched: list[str]  # their keys that went unused
    filled: list[str]  # our tensors that their model lacks, set so as to change nothing


def convert(
    state: Mapping[str, Tensor],
    key_map: KeyMap | None = None,
    *,
    under: str | None = None,
    summary: Sequence[str] = PARTS,
    **settings: Any,
) -> Conversion:
    """Converts a state dict. `summary` is in their order; `settings` are the `Config` fields that no shape gives."""
    if not summary or len(set(summary) & set(PARTS)) != len(summary):
        raise InputError(f"the summary must name parts among {', '.join(PARTS)}, each at most once")
    matched, unmatched = match_keys(list(state), key_map or {}, under)
    tensors = {name: _floats(key, state[key]) for name, key in matched.items()}
    try:
        widths = _number_layers(tensors)
        ordered = tuple(part for part in PARTS if part in summary)
        config = Config(dim=widths[-1], hidden=tuple(widths[1:-1]), summary=ordered, **settings)
        if widths[0] != config.widths[0]:
            raise CheckpointError(
                f"the MLP reads {widths[0]} values, but {len(summary)} parts of {config.dim} make {config.widths[0]}: "
                "list the parts that their model uses",
                Setting("summary"),
            )
        blocks = dict(zip(summary, np.split(tensors["mlp.0.weight"], len(summary), axis=1), strict=True))
        tensors["mlp.0.weight"] = np.concatenate([blocks[part] for part in ordered], axis=1)
        _join_tokens(tensors, config.dim)
        filled = _join_projections(tensors, config.dim) + _fill(tensors, config)
        return Conversion(Checkpoint(config, tensors), unmatched, filled)
    except CheckpointError as error:
        if not unmatched:
            raise
        message = f"{error.message}; unmatched keys: {listed(unmatched)}"
        raise CheckpointError(message, *error.settings, Setting("key_map")) from None


def _floats(key: str, tensor: Tensor) -> Floats:
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
        raise CheckpointError(f"{key!r} isn't a dense tensor of floats")
    return tensor.float().numpy(force=True)


def _number_layers(tensors: dict[str, Floats]) -> list[int]:
    """Closes the gaps that activations leave in an nn.Sequential's numbers. Returns the MLP's widths."""
    layers = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mlp.")}
    weights = []
    for ours, theirs in enumerate(sorted({int(name.split(".")[1]) for name in layers})):
        weight = layers.get(f"mlp.{theirs}.weight")
        if weight is None or weight.ndim != 2:
            raise CheckpointError(f"mlp.{theirs} has no weight matrix, but CoNAN's MLP has only linear layers")
        weights.append(weight)
        for kind in ("weight", "bias"):
            if f"mlp.{theirs}.{kind}" in layers:
                tensors[f"mlp.{ours}.{kind}"] = layers[f"mlp.{theirs}.{kind}"]
    if not weights:
        raise CheckpointError("no key matches the MLP (mlp.0.weight, ...)")
    return [weights[0].shape[1], *(len(weight) for weight in weights)]


def _join_tokens(tensors: dict[str, Floats], dim: int) -> None:
    """Replaces any of the accepted forms of the two tokens with one [2, D] tensor, the probe's first."""
    given = {name: tensors.pop(name) for name in sorted(tensors) if name.startswith("tokens")}
    if not given:
        return
    if list(given) not in (["tokens"], ["tokens.gallery_first"], ["tokens.gallery", "tokens.probe"]):
        raise CheckpointError(f"found {' and '.join(given)}: give tokens, or both tokens.probe and tokens.gallery")
    count = 2 // len(given)
    for name, tensor in given.items():
        if tensor.shape[-1:] != (dim,) or tensor.size != count * dim:
            raise CheckpointError(f"{name} has shape {tensor.shape}, but must be {(count, dim)}")
    tokens = np.concatenate([tensor.reshape(count, dim) for tensor in given.values()])
    tensors["tokens"] = tokens if "tokens" in given else tokens[::-1].copy()


def _join_projections(tensors: dict[str, Floats], dim: int) -> list[str]:
    """Stacks separate query, key and value layers. Returns the biases that they lack."""
    filled = []
    for kind, shape in (("weight", (dim, dim)), ("bias", (dim,))):
        names = [f"attention.{part}.{kind}" for part in ("query", "key", "value")]
        missing = [name for name in names if name not in tensors]
        if missing == names:
            continue
        if f"attention.in_proj_{kind}" in tensors:
            raise CheckpointError(f"found both attention.in_proj_{kind} and separate projections")
        if missing and kind == "weight":
            raise CheckpointError(f"missing tensors: {', '.join(missing)}")
        parts = {name: tensors.pop(name, np.zeros(shape, np.float32)) for name in names}
        for name, part in parts.items():
            if part.shape != shape:
                raise CheckpointError(f"{name} has shape {part.shape}, but must be {shape}")
        tensors[f"attention.in_proj_{kind}"] = np.concatenate(list(parts.values()))
        filled += missing
    return filled


def _fill(tensors: dict[str, Floats], config: Config) -> list[str]:
    """Adds neutral values for missing biases, square layers and tensors that are never read. Returns their names."""
    unread = {"attention.in_proj_weight"} if "attention" not in config.summary else set()
    if unread and "token" not in config.summary:
        unread.add("tokens")
    neutral = {name: np.eye(config.dim, dtype=np.float32) for name in ("attention.out_proj.weight", "probe.weight")}
    for name, shape in config.shapes.items():
        if name.endswith("bias") or name in unread:
            neutral[name] = np.zeros(shape, np.float32)
    filled = [name for name in config.shapes if name in neutral and name not in tensors]
    tensors.update({name: neutral[name] for name in filled})
    return filled
