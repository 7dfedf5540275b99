"""CoNAN's attention for training, in which only the folded queries learn.

Each head pools the rows with one vector for each role, its folded query. The tokens and the value and output
projections stay as they are set here, or as the checkpoint to fine-tune has them.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conan_engine.config import PARTS, Config
from conan_engine.model import CoNAN
from conan_engine.training.batch import PackedBatch
from conan_engine.training.method import RowPCA

# By role and head: the query's multiple of `RowPCA.sharpness`, and the token's logit.
_SHARPNESS_SLOPES = ((0.0, 2.0, -1.0, 1.0), (0.0, 0.0, 0.0, 0.0))
_TOKEN_LOGITS = ((-1.0, 5.6, -1.0, 2.0), (2.0, 5.0, 0.0, 1.0))


@torch.no_grad()
def initialise_attention(network: CoNAN, pca: RowPCA) -> None:
    """Sets a new network's tokens and attention, so that the heads give what `agreement` compares.

    In a probe, the heads take turns to pool all frames, any that look like gallery photos, the farthest ones, and the
    sharper ones. A head that finds no such frame attends to the token, which stands for the mean row. Every head
    returns its pool's coordinates on the leading principal axes. Its last value is on the spare axis, and so measures
    the token's weight.
    """
    dim, heads, attention = pca.dim, network.config.heads, network.attention
    # The tokens differ from the mean row along an axis that rows hardly use. There, a query can set its token's logit.
    offsets = torch.stack([pca.spare_axis, -pca.spare_axis])
    network.tokens.copy_(pca.centre + offsets)
    slopes, token_logits = (torch.tensor(one)[:, torch.arange(heads) % 4] for one in (_SHARPNESS_SLOPES, _TOKEN_LOGITS))
    queries = slopes[:, :, None] * pca.sharpness
    queries += (token_logits - torch.einsum("rhd,rd->rh", queries, offsets))[:, :, None] * offsets[:, None]

    # The query of role r's token is the r-th unit vector, so row r of a head's key projection is its folded query.
    to_query, to_key, to_value = attention.in_proj_weight.zero_().view(3, heads, -1, dim)
    query_bias = attention.in_proj_bias.zero_().view(3, heads, -1)[0]
    width = dim // heads
    roles = min(width, 2)
    to_query[:, :roles] = offsets[:roles] / 2
    query_bias[:, :roles] = (1 - offsets[:roles] @ pca.centre) / 2
    to_key[:, :roles] = queries[:roles].transpose(0, 1) * width**0.5
    to_value.copy_(torch.vstack([pca.total.axes.T[: width - 1], pca.spare_axis]))
    nn.init.eye_(attention.out_proj.weight)
    nn.init.zeros_(attention.out_proj.bias)


def cues(pca: RowPCA, config: Config) -> Tensor:
    """Returns [H + 2, parts * D], which reads each head's token weight (signed by role), the role and the sharpness."""
    blocks = {part: torch.zeros(config.heads + 2, config.dim) for part in PARTS}
    blocks["attention"][:-2] = 2 * torch.eye(config.dim).view(config.heads, -1, config.dim)[:, -1]
    blocks["token"][-2], blocks["mean"][-1] = pca.spare_axis, pca.sharpness
    return torch.hstack([blocks[part] for part in config.summary])


def key_projection(network: CoNAN, query_steps: Tensor) -> Tensor:
    """Returns the key projection [H, D / H, D] under which the folded queries have moved by `query_steps` [2, H, D]."""
    dim, heads = network.config.dim, network.config.heads
    to_key = network.attention.in_proj_weight.view(3, heads, -1, dim)[1]
    inverse = torch.linalg.pinv(_token_queries(network).transpose(0, 1), rtol=0.01)
    return to_key + torch.einsum("hcr,rhd->hcd", inverse, query_steps)


def summarise(network: CoNAN, to_key: Tensor, batch: PackedBatch) -> Tensor:
    """Returns the summaries [B, parts * D], with `to_key` as the attention's key projection."""
    names, attention = network.config.summary, network.attention
    parts = batch.statistics | {"token": F.embedding(batch.roles, network.tokens)}
    if "attention" in names:
        value_bias = attention.in_proj_bias.chunk(3)[2]
        parts["attention"] = attention.out_proj(attention_values(network, to_key, batch) + value_bias)
    return torch.cat([parts[name] for name in names], dim=1)


def attention_values(network: CoNAN, to_key: Tensor, batch: PackedBatch) -> Tensor:
    """Returns the heads' projected pools side by side, [B, D], before any bias, as `conan_engine.folding` has them."""
    tokens = F.embedding(batch.roles, network.tokens)
    attention, dim, heads = network.attention, network.config.dim, network.config.heads
    queries = torch.einsum("rhc,hcd->rhd", _token_queries(network), to_key)

    def logits(rows: Tensor, roles: Tensor) -> Tensor:
        as_probe, as_gallery = torch.einsum("nd,rhd->rnh", rows, queries)
        return torch.where(roles[:, None] == 0, as_probe, as_gallery)

    row_logits = logits(batch.rows, batch.roles[batch.template_of_row])
    row_weights = batch.softmax(row_logits, extra_logit=logits(tokens, batch.roles))
    token_weight = 1 - batch.sum(row_weights)
    pooled = torch.stack([batch.pool(batch.rows, head) for head in row_weights.T], dim=1)
    pooled = pooled + token_weight[:, :, None] * tokens[:, None]
    to_value = attention.in_proj_weight.view(3, heads, -1, dim)[2]
    return torch.einsum("bhd,hcd->bhc", pooled, to_value).flatten(1)


def _token_queries(network: CoNAN) -> Tensor:
    """Returns each role's scaled query for each head, [2, H, D / H]."""
    dim, heads = network.config.dim, network.config.heads
    weight, bias = network.attention.in_proj_weight[:dim], network.attention.in_proj_bias[:dim]
    queries: Tensor = torch.addmm(bias, network.tokens, weight.T).view(2, heads, -1) / (dim // heads) ** 0.5
    return queries
