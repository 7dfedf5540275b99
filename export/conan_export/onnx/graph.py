"""CoNAN as an ONNX model with the wire's signature, built from the folded weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from conan_engine import protocol
from conan_engine.errors import InputError
from conan_engine.folding import Attention, Floats, Folded
from conan_export.onnx.batch import LARGEST, Batch
from conan_export.onnx.nodes import OPSET, Graph, Value
from conan_export.onnx.statistics import standard_statistics
from conan_kernels.status import MIN_NORM, MIN_SURVIVAL, Cause

Statistics = Callable[[Batch, Sequence[int]], Value]

PRECISIONS = ("fp32", "fp16")

_IR_VERSION = 8  # the oldest that has OPSET, so that older runtimes load the file
_HALF_REACH = 2.0**14
_TINY = 1e-30


def build_model(
    folded: Folded, precision: str = "fp32", *, statistics: Statistics = standard_statistics, for_tensorrt: bool = False
) -> ModelProto:
    """`precision` applies to the MLP's products. `for_tensorrt` only changes how the fp16 ones are spelled."""
    if precision not in PRECISIONS:
        raise InputError(f"an export's precision is {' or '.join(PRECISIONS)}, not {precision!r}")
    graph, config = Graph(), folded.config
    batch = Batch(graph, config.dim)

    context = statistics(batch, folded.statistics).reshape(0, len(folded.statistics) * config.dim)
    if folded.attention:
        context = graph.op("Concat", _attend(batch, folded.attention), context, axis=1)
    for i, layer in enumerate(folded.layers):
        context = context.op("LeakyRelu", alpha=config.negative_slope) if i else context
        weight = layer.weight.T
        product = context @ weight if precision == "fp32" else _half_product(context, weight, for_tensorrt)
        context = product + batch.by_role(layer.bias)
    vectors, weights = _aggregate(batch, folded, context)

    status = batch.status()
    is_good = status.op("Equal", np.int32(Cause.OK))
    graph.output("vectors", is_good.where(vectors, 0.0))
    graph.output("weights", is_good.where(weights.reshape(0, -1), 0.0).slice(1, 0, batch.given_width))
    graph.output("status", status)
    graph.output("fingerprint", graph.op("Expand", [[folded.fingerprint]], batch.given_lengths.op("Shape")))
    return _model(graph, config.dim)


def _attend(batch: Batch, attention: Attention) -> Value:
    """[B, D]: the token's attention row, before the output projection."""
    assert attention.values is not None
    heads = len(attention.values)
    logits = batch.rows @ batch.by_role(attention.queries.transpose(0, 2, 1))
    token_logits = batch.by_role(attention.token_logits[:, None])
    top = _top(batch, logits).op("Max", token_logits)
    shares, token_shares = _exp(batch, logits - top), (token_logits - top).op("Exp")
    tokens = token_shares.reshape(0, heads, 1) * batch.by_role(attention.tokens[:, None])
    totals = (batch.total(shares, heads) + token_shares).reshape(0, heads, 1)
    pooled = (batch.pool(shares, batch.rows, heads) + tokens) / totals
    return (pooled.transpose(1, 0, 2) @ attention.values.transpose(0, 2, 1)).transpose(1, 0, 2).reshape(0, batch.dim)


def _aggregate(batch: Batch, folded: Folded, context: Value) -> tuple[Value, Value]:
    """Vectors [B, D] and weights [B, P, 1] from the context [B, D]. Adds the faults that show on the way."""
    config, dim = folded.config, batch.dim
    context_norm, divisors = _norm(context), batch.norms.op("Max", MIN_NORM)
    direction = (context / context_norm.op("Max", MIN_NORM)).reshape(0, dim, 1)
    cosines = batch.rows @ direction / divisors
    shares = _exp(batch, (cosines - _top(batch, cosines)) / config.temperature)
    weights = shares / batch.total(shares)

    factors = weights / divisors if config.pool_unit_rows else weights
    pooled = batch.pool(factors, batch.rows).reshape(0, dim)
    is_probe = batch.role.reshape(-1, 1) < 1
    vectors = is_probe.where(pooled @ folded.probe_weight.T + folded.probe_bias, pooled)
    norm = _norm(vectors)

    low, high = folded.row_norm
    if (low, high) != (0, np.inf):
        mean_norm = (batch.total(batch.norms) / batch.count).reshape(0, 1)
        batch.faults[Cause.ROW_NORM] = (mean_norm < low) | (mean_norm > min(high, LARGEST))
    batch.faults[Cause.OVERFLOW] = ~(context_norm + norm <= LARGEST)
    uncancelled = batch.total(factors * batch.norms).reshape(0, 1)
    batch.faults[Cause.CANCELLED] = (_norm(pooled) <= uncancelled * MIN_SURVIVAL) | (norm <= MIN_NORM)
    return vectors / norm, weights


def _top(batch: Batch, logits: Value) -> Value:
    return batch.present.where(logits, -LARGEST).reduce("Max", 1)


def _exp(batch: Batch, logits: Value) -> Value:
    return batch.present.where(logits.op("Exp"), 0.0)


def _norm(vectors: Value) -> Value:
    return vectors.reduce("SumSquare", 1).op("Sqrt")


def _half_product(x: Value, weight: Floats, for_tensorrt: bool) -> Value:
    """x @ weight in fp16, with each template scaled to a peak of 1 and the weight so that no sum can overflow."""
    scale = max(float(np.abs(weight).sum(0, np.float64).max()) / _HALF_REACH, _TINY)
    peak = x.op("Abs").reduce("Max", 1).op("Max", _TINY)
    left, right = (x / peak).cast(np.float16), x.graph.value((weight / scale).astype(np.float16))
    # TensorRT may accumulate a plain fp16 product in fp16. It fuses these casts into one that accumulates in fp32.
    product = (left.cast(np.float32) @ right.cast(np.float32)).cast(np.float16) if for_tensorrt else left @ right
    return product.cast(np.float32) * (peak * scale)


def _model(graph: Graph, dim: int) -> ModelProto:
    def declare(port: protocol.TensorSpec) -> ValueInfoProto:
        shape = ["B", *(dim if size == "D" else size for size in port.shape)]
        return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), shape)

    needed, nodes = {port.name for port in protocol.PADDED.outputs}, []
    for node in reversed(graph.nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    constants = [constant for constant in graph.constants if constant.name in needed]
    inputs, outputs = ([declare(port) for port in ports] for ports in (protocol.PADDED.inputs, protocol.PADDED.outputs))
    domains = sorted({node.domain for node in nodes})
    return helper.make_model(
        helper.make_graph(nodes[::-1], protocol.MODEL_NAME, inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains],
        ir_version=_IR_VERSION,
        producer_name="conan-engine",
    )
