"""Batched PyTorch for a GPU, for a batch of one template size that is already on the device."""

import torch
from torch.nn import functional as F

from peers import Batched


class Uniform(Batched):
    """No masks, and sums written so that the compiler fuses them. With `half`, the MLP runs in float16."""

    def __init__(self, checkpoint, half):
        super().__init__(checkpoint, "cuda")
        self.dtype = torch.float16 if half else torch.float32
        self.layers = [[tensor.to(self.dtype) for tensor in layer] for layer in self.layers]

    def forward(self, rows, roles):
        """[B, N, D], [B] -> vectors [B, D], weights [B, N]"""
        logits = self.queries[roles] @ rows.mT
        shares = torch.cat([self.token_logits[roles, :, None], logits], -1).softmax(-1)
        pooled = shares[..., 1:] @ rows + shares[..., :1] * self.tokens[roles, None]
        attended = torch.einsum("bhd,hcd->bhc", pooled, self.values).flatten(1)

        ordered = rows.sort(1).values.unbind(1)
        run = most = torch.ones_like(ordered[0])
        mode = ordered[0]
        for i in range(1, len(ordered)):
            run = torch.where(ordered[i] == ordered[i - 1], run + 1, 1)
            mode, most = torch.where(run > most, ordered[i], mode), torch.maximum(run, most)
        variance, mean = torch.var_mean(rows, 1, correction=0)
        six = ordered[-1], ordered[0], mean, variance, mode, ordered[(len(ordered) - 1) // 2]

        x = torch.cat([attended, *six], -1).to(self.dtype)
        for i, (weight, bias) in enumerate(self.layers):
            x = F.linear(F.leaky_relu(x, self.config.negative_slope) if i else x, weight) + bias[roles]
        context = F.normalize(x.float(), dim=-1) / self.config.temperature
        weights = ((rows * context[:, None]).sum(-1) / rows.norm(dim=-1).clamp_min(1e-12)).softmax(-1)
        return self.finish((weights[..., None] * rows).sum(1), roles), weights


def graphed(function, *inputs):
    """A call that replays `function(*inputs)` as one CUDA graph, with no copy in or out, and waits for it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            function(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            outputs = function(*inputs)

    def call():
        graph.replay()
        torch.cuda.synchronize()
        return outputs

    return call
