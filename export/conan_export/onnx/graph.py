"""Builds CoNAN as an ONNX model with the padded signature, from the folded weights."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from conan_engine.arguments import Floats
from conan_engine.backends import check_backend
from conan_engine.folding import Attention, Folded
from conan_engine.protocol import MODEL_NAME, PADDED, TensorSpec
from conan_export.onnx.inputs import FLOAT_MAX, GraphInputs
from conan_export.onnx.nodes import OPSET, Graph, Value
from conan_export.onnx.statistics import standard_statistics
from conan_kernels.status import MIN_NORM, MIN_SURVIVAL, Cause

Statistics = Callable[[GraphInputs, Sequence[int]], Value]

_IR_VERSION = 8  # the oldest that has OPSET, so that older runtimes load the file
_MAX_HALF_SUM = 2.0**14  # a quarter of the range of fp16
_TINY = 1e-30


def build_model(
    folded: Folded, precision: str = "fp32", *, statistics: Statistics = standard_statistics, for_tensorrt: bool = False
) -> ModelProto:
    """Returns the model. `precision` applies to the MLP's products, and `for_tensorrt` adds casts to fp16 ones."""
    check_backend("tensorrt" if for_tensorrt else "onnx", precision)
    graph, config = Graph(), folded.config
    inputs = GraphInputs(graph, config.dim)

    context = statistics(inputs, folded.statistics).reshape(0, len(folded.statistics) * config.dim)
    if folded.attention:
        context = graph.op("Concat", _attend(inputs, folded.attention), context, axis=1)
    for i, layer in enumerate(folded.layers):
        context = context.op("LeakyRelu", alpha=config.negative_slope) if i else context
        weight, is_half = layer.weight.T, precision == "fp16" and i not in config.float32_layers
        product = _half_product(context, weight, for_tensorrt) if is_half else context @ weight
        context = product + inputs.by_role(layer.bias)
    vectors, weights = _aggregate(inputs, folded, context)

    status = inputs.status()
    is_ok = status.op("Equal", np.int32(Cause.OK))
    graph.output("vectors", is_ok.where(vectors, 0.0))
    graph.output("weights", is_ok.where(weights.reshape(0, -1), 0.0).slice(1, 0, inputs.raw_width))
    graph.output("status", status)
    graph.output("fingerprint", graph.op("Expand", [[folded.fingerprint]], inputs.raw_lengths.op("Shape")))
    return _model(graph, config.dim)


def _attend(inputs: GraphInputs, attention: Attention) -> Value:
    """Returns the token's attention row [B, D], before the output projection."""
    assert attention.values is not None
    heads = len(attention.values)
    logits = inputs.rows @ inputs.by_role(attention.queries.transpose(0, 2, 1))
    token_logits = inputs.by_role(attention.token_logits[:, None])
    max_logit = _masked_max(inputs, logits).op("Max", token_logits)
    exps, token_exps = _masked_exp(inputs, logits - max_logit), (token_logits - max_logit).op("Exp")
    tokens = token_exps.reshape(0, heads, 1) * inputs.by_role(attention.tokens[:, None])
    totals = (inputs.sum_rows(exps, heads) + token_exps).reshape(0, heads, 1)
    pooled = (inputs.pool(exps, inputs.rows, heads) + tokens) / totals
    return (pooled.transpose(1, 0, 2) @ attention.values.transpose(0, 2, 1)).transpose(1, 0, 2).reshape(0, inputs.dim)


def _aggregate(inputs: GraphInputs, folded: Folded, context: Value) -> tuple[Value, Value]:
    """Returns vectors [B, D] and weights [B, P, 1] for the context [B, D], and adds the remaining refusals."""
    config, dim = folded.config, inputs.dim
    context_norm, divisors = _norm(context), inputs.norms.op("Max", MIN_NORM)
    direction = (context / context_norm.op("Max", MIN_NORM)).reshape(0, dim, 1)
    cosines = inputs.rows @ direction / divisors
    exps = _masked_exp(inputs, (cosines - _masked_max(inputs, cosines)) / config.temperature)
    weights = exps / inputs.sum_rows(exps)

    factors = weights / divisors if config.pool_unit_rows else weights
    pooled = inputs.pool(factors, inputs.rows).reshape(0, dim)
    is_probe = inputs.role.reshape(-1, 1) < 1
    vectors = is_probe.where(pooled @ folded.probe_weight.T + folded.probe_bias, pooled)
    norm = _norm(vectors)

    low, high = folded.row_norm
    if (low, high) != (0, np.inf):
        mean_norm = (inputs.sum_rows(inputs.norms) / inputs.count).reshape(0, 1)
        inputs.refusals[Cause.ROW_NORM] = (mean_norm < low) | (mean_norm > min(high, FLOAT_MAX))
    inputs.refusals[Cause.OVERFLOW] = ~(context_norm + norm <= FLOAT_MAX)
    uncancelled = inputs.sum_rows(factors * inputs.norms).reshape(0, 1)
    inputs.refusals[Cause.CANCELLED] = (_norm(pooled) <= uncancelled * MIN_SURVIVAL) | (norm <= MIN_NORM)
    return vectors / norm, weights


def _masked_max(inputs: GraphInputs, logits: Value) -> Value:
    return inputs.mask.where(logits, -FLOAT_MAX).reduce("Max", 1)


def _masked_exp(inputs: GraphInputs, logits: Value) -> Value:
    return inputs.mask.where(logits.op("Exp"), 0.0)


def _norm(vectors: Value) -> Value:
    return vectors.reduce("SumSquare", 1).op("Sqrt")


def _half_product(x: Value, weight: Floats, for_tensorrt: bool) -> Value:
    """Returns x @ weight in fp16. Each template is scaled to a peak of 1, and the weight so that no sum overflows."""
    scale = max(float(np.abs(weight).sum(0, np.float64).max()) / _MAX_HALF_SUM, _TINY)
    peak = x.op("Abs").reduce("Max", 1).op("Max", _TINY)
    left, right = (x / peak).cast(np.float16), x.graph.value((weight / scale).astype(np.float16))
    # TensorRT may accumulate a plain fp16 product in fp16. It fuses these casts into one that accumulates in fp32.
    product = (left.cast(np.float32) @ right.cast(np.float32)).cast(np.float16) if for_tensorrt else left @ right
    return product.cast(np.float32) * (peak * scale)


def _model(graph: Graph, dim: int) -> ModelProto:
    """Returns the graph as a model, without the nodes and constants that no output needs."""

    def declare(spec: TensorSpec) -> ValueInfoProto:
        shape = ["B", *(dim if size == "D" else size for size in spec.shape)]
        return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), shape)

    needed = {spec.name for spec in PADDED.outputs}
    nodes = []
    for node in reversed(graph.nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            nodes.append(node)
    constants = [constant for constant in graph.constants if constant.name in needed]
    inputs, outputs = list(map(declare, PADDED.inputs)), list(map(declare, PADDED.outputs))
    domains = sorted({node.domain for node in nodes})
    return helper.make_model(
        helper.make_graph(nodes[::-1], MODEL_NAME, inputs, outputs, constants),
        opset_imports=[helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains],
        ir_version=_IR_VERSION,
        producer_name="conan-engine",
    )
