"""Other implementations of CoNAN (peers) to time beside the engine, and lower bounds on any implementation's time.

A peer is called as `peer(rows, lengths, roles)` with packed rows [sum(lengths), D], and returns (vectors [B, D],
weights [sum(lengths)]). Peers don't check their input, which the engine does. The torch peers run on `rows`' device.
"""

from itertools import pairwise

import numpy as np
import torch
from torch.nn import functional as F

from conan_engine import protocol
from conan_engine.arguments import ROLES
from conan_engine.folding import fold
from conan_engine.model import CoNAN


def six_calls(rows):
    """Returns the six statistics of [..., N, D] rows, each from torch's own function."""
    return (
        rows.amax(-2),
        rows.amin(-2),
        rows.mean(-2),
        rows.var(-2, correction=0),
        rows.mode(-2).values,
        rows.median(-2).values,
    )


class Plain:
    """The paper in PyTorch, one template at a time."""

    def __init__(self, checkpoint, device="cpu"):
        self.model = CoNAN.from_checkpoint(checkpoint).to(device)

    @torch.inference_mode()
    def __call__(self, rows, lengths, roles):
        templates = torch.as_tensor(rows).split(lengths.tolist())
        vectors, weights = zip(*map(self.model, templates, [ROLES[role] for role in roles]), strict=True)
        return torch.stack(vectors), torch.cat(weights)


class Batched:
    """Optimised PyTorch: length buckets, one sort, folded attention, and one pass of the MLP for all buckets."""

    def __init__(self, checkpoint, device="cpu", compiled=False):
        folded = fold(checkpoint)
        self.config, attention = folded.config, folded.attention

        def tensors(*arrays):
            return [torch.tensor(array, device=device) for array in arrays]

        self.tokens, self.queries = tensors(attention.tokens, attention.queries)
        self.token_logits, self.values = tensors(attention.token_logits, attention.values)
        self.layers = [tensors(layer.weight, layer.bias) for layer in folded.layers]
        self.probe = tensors(folded.probe_weight, folded.probe_bias)
        if compiled:
            torch._dynamo.config.recompile_limit = 64  # past the limit, torch would quietly run the plain code
            for name in ("summarise", "context", "pool", "finish"):
                setattr(self, name, torch.compile(getattr(self, name), dynamic=True))

    def summarise(self, rows, present, roles):
        """Returns the [B, 7 D] summary of [B, N, D] rows, given their [B, N] mask and [B] roles."""
        logits = (self.queries[roles] @ rows.mT).masked_fill(~present[:, None], -torch.inf)
        shares = torch.cat([self.token_logits[roles, :, None], logits], -1).softmax(-1)
        pooled = shares[..., 1:] @ rows + shares[..., :1] * self.tokens[roles, None]
        attended = torch.einsum("bhd,hcd->bhc", pooled, self.values).flatten(1)

        lengths = present.sum(-1)[:, None, None]
        share = present[:, None] / lengths
        mean = share @ rows
        variance = share @ (rows - mean).square()
        columns = rows.mT.masked_fill(~present[:, None], torch.inf).contiguous().sort(-1).values
        position = torch.arange(rows.shape[1], device=rows.device, dtype=torch.int32)
        starts = (columns != columns.roll(1, -1)) * position
        runs = (position - starts.cummax(-1).values) * present[:, None]
        last = (lengths - 1).expand(-1, rows.shape[2], 1)
        top, mode, median = columns.gather(-1, torch.cat([last, runs.argmax(-1, True), last // 2], -1)).unbind(-1)
        return torch.cat([attended, top, columns[..., 0], mean[:, 0], variance[:, 0], mode, median], -1)

    def context(self, summary, roles):
        for i, (weight, bias) in enumerate(self.layers):
            summary = F.leaky_relu(summary, self.config.negative_slope) if i else summary
            summary = torch.addmm(bias[roles], summary, weight.T)
        return F.normalize(summary, dim=-1) / self.config.temperature

    def pool(self, rows, present, context):
        scores = (rows @ context[..., None])[..., 0] / rows.norm(dim=-1).clamp_min(1e-12)
        weights = scores.masked_fill(~present, -torch.inf).softmax(-1)
        return (weights[:, None] @ rows)[:, 0], weights

    def finish(self, pooled, roles):
        return F.normalize(torch.where(roles[:, None] == 0, F.linear(pooled, *self.probe), pooled), dim=-1)

    @torch.inference_mode()
    def __call__(self, rows, lengths, roles):
        rows = torch.as_tensor(rows)
        roles = torch.as_tensor(roles, device=rows.device)
        if (lengths == lengths[0]).all():
            rows = rows.view(len(lengths), -1, rows.shape[1])
            present = rows.new_ones(rows.shape[:2], dtype=torch.bool)
            pooled, weights = self.pool(rows, present, self.context(self.summarise(rows, present, roles), roles))
            return self.finish(pooled, roles), weights.flatten()

        buckets = [[torch.as_tensor(part, device=rows.device) for part in bucket] for bucket in _buckets(lengths)]
        padded = [rows[row_indices] for _, row_indices, _ in buckets]
        summary = rows.new_empty(len(lengths), self.layers[0][0].shape[1])
        for (indices, _, present), bucket_rows in zip(buckets, padded, strict=True):
            summary[indices] = self.summarise(bucket_rows, present, roles[indices])
        context = self.context(summary, roles)
        pooled, weights = torch.empty_like(context), rows.new_empty(len(rows))
        for (indices, row_indices, present), bucket_rows in zip(buckets, padded, strict=True):
            pooled[indices], found = self.pool(bucket_rows, present, context[indices])
            weights[row_indices[present]] = found[present]
        return self.finish(pooled, roles), weights


class OnnxRuntime:
    """The exported graph, on the same buckets."""

    def __init__(self, path):
        import onnxruntime

        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def infer(self, rows, lengths, roles):
        inputs = {"embeddings": rows, "lengths": lengths[:, None].astype(np.int32), "role": roles[:, None]}
        return self.session.run(["vectors", "weights"], inputs)

    def __call__(self, rows, lengths, roles):
        if (lengths == lengths[0]).all():
            vectors, weights = self.infer(rows.reshape(len(lengths), -1, rows.shape[1]), lengths, roles)
            return vectors, weights.ravel()
        vectors, weights = np.empty((len(lengths), rows.shape[1]), np.float32), np.empty(len(rows), np.float32)
        for indices, row_indices, present in _buckets(lengths):
            vectors[indices], found = self.infer(rows[row_indices], lengths[indices], roles[indices])
            weights[row_indices[present]] = found[present]
        return vectors, weights


def _buckets(lengths):
    """Yields for each length bucket its templates [B], their row indices [B, N], and a mask of the real rows."""
    starts = np.cumsum(lengths) - lengths
    for group in protocol.groups(lengths, 512, 2048):
        position = np.arange(group.width)
        length = lengths[group.indices, None]
        yield group.indices, starts[group.indices, None] + np.minimum(position, length - 1), position < length


def dense_alone(checkpoint, library, batch, device="cpu"):
    """Returns a function that does only the folded MLP's fp32 matrix products for `batch` templates, in `library`."""
    weights = [layer.weight for layer in fold(checkpoint).layers]
    summary = np.random.default_rng(0).standard_normal((batch, weights[0].shape[1]), np.float32)
    if library == "ONNX Runtime":
        session = _chain_of_products(weights)
        return lambda: session.run(None, {"0": summary})
    if library == "PyTorch":
        summary, *weights = (torch.tensor(array, device=device) for array in (summary, *weights))

    def run():
        values = summary
        for weight in weights:
            values = values @ weight.T
        return values

    return run


def _chain_of_products(weights):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    names = [str(i) for i in range(len(weights) + 1)]
    nodes = [helper.make_node("MatMul", [a, f"weight{a}"], [b]) for a, b in pairwise(names)]
    constants = [numpy_helper.from_array(weight.T, f"weight{i}") for i, weight in enumerate(weights)]
    ends = ([helper.make_tensor_value_info(names[i], TensorProto.FLOAT, [None, None])] for i in (0, -1))
    graph = helper.make_graph(nodes, "dense", *ends, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def memory_copy(rows):
    """Returns a function that reads and writes `rows` once."""
    source = torch.as_tensor(rows)
    target = torch.empty_like(source)
    return lambda: target.copy_(source)
