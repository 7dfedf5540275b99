"""Weight folding: rearranges a checkpoint so that attention is O(N D) and constants cost nothing at run time.

Only the token's row of the attention output is needed, and its query is a constant for each role. So the key projection
folds into one vector per head, and values are projected after pooling. The key bias shifts all logits alike, and drops
out. The value bias, the output projection and the token's part of the summary fold into the first MLP layer.
"""

import math
from dataclasses import dataclass

import numpy as np

from conan_engine.arguments import Floats
from conan_engine.checkpoint import Checkpoint
from conan_engine.config import Config
from conan_kernels import STATISTICS


@dataclass(frozen=True, eq=False)
class Attention:
    """Folded attention, which for each head h pools the token and the rows:

    pooled[h] = softmax(token_logits[role, h], rows @ queries[role, h]) @ (tokens[role], rows)
    """

    tokens: Floats  # [2, D]
    queries: Floats  # [2, H, D]
    token_logits: Floats  # [2, H]
    values: Floats | None  # [H, D / H, D]; None when merged into the first layer


@dataclass(frozen=True, eq=False)
class Layer:
    """A dense layer of the MLP."""

    weight: Floats  # [outputs, inputs]
    bias: Floats  # [2, outputs], by role


@dataclass(frozen=True, eq=False)
class Folded:
    """A folded model, which every backend runs. Its first layer reads the attention part, if any, then `statistics`.

    The attention part is `values[h] @ pooled[h]` for each head (D wide), or with merged values `pooled` (H D wide).
    """

    config: Config
    fingerprint: int
    attention: Attention | None
    statistics: tuple[int, ...]  # indices into STATISTICS; never empty
    layers: tuple[Layer, ...]
    probe_weight: Floats  # [D, D]
    probe_bias: Floats  # [D]
    row_norm: tuple[float, float]  # (0, inf) when unchecked


def fold(checkpoint: Checkpoint, *, merge_values: bool = False, check_row_norm: bool = True) -> Folded:
    """Folds a checkpoint. `merge_values` trades a small batched product for a wider first layer, which suits a GPU."""
    config, tensors = checkpoint.config, checkpoint.tensors
    dim, heads = config.dim, config.heads
    blocks = dict(zip(config.summary, np.split(tensors["mlp.0.weight"], len(config.summary), axis=1), strict=True))
    tokens = tensors["tokens"].astype(np.float64)
    bias = np.tile(tensors["mlp.0.bias"].astype(np.float64), (2, 1))
    if "token" in blocks:
        bias += tokens @ blocks["token"].T

    attention = None
    columns = []
    if "attention" in blocks:
        to_query, to_key, to_value = tensors["attention.in_proj_weight"].astype(np.float64).reshape(3, heads, -1, dim)
        query_bias, _, value_bias = tensors["attention.in_proj_bias"].reshape(3, heads, -1)
        query = np.einsum("hcd,rd->rhc", to_query, tokens) + query_bias
        queries = np.einsum("rhc,hcd->rhd", query, to_key) / math.sqrt(dim // heads)
        block = blocks["attention"].astype(np.float64)
        folded_output = block @ tensors["attention.out_proj.weight"]
        bias += folded_output @ value_bias.ravel() + block @ tensors["attention.out_proj.bias"]
        per_head = zip(np.split(folded_output, heads, axis=1), to_value, strict=True)
        columns = [part @ value for part, value in per_head] if merge_values else [folded_output]
        attention = Attention(
            tokens=tensors["tokens"],
            queries=queries.astype(np.float32),
            token_logits=np.einsum("rhd,rd->rh", queries, tokens).astype(np.float32),
            values=None if merge_values else to_value.astype(np.float32),
        )

    # A summary with no statistic gets the mean at weight zero, so that no backend meets an empty tensor.
    used = [name for name in STATISTICS if name in blocks] or ["mean"]
    columns += [blocks.get(name, np.zeros((len(bias.T), dim))) for name in used]
    layers = [Layer(np.concatenate(columns, axis=1, dtype=np.float32), bias.astype(np.float32))]
    for i in range(1, len(config.hidden) + 1):
        layers.append(Layer(tensors[f"mlp.{i}.weight"], np.tile(tensors[f"mlp.{i}.bias"], (2, 1))))
    return Folded(
        config=config,
        fingerprint=checkpoint.fingerprint,
        attention=attention,
        statistics=tuple(map(STATISTICS.index, used)),
        layers=tuple(layers),
        probe_weight=tensors["probe.weight"],
        probe_bias=tensors["probe.bias"],
        row_norm=config.row_norm if check_row_norm and config.row_norm else (0.0, math.inf),
    )
