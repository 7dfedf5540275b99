"""A small notation for ONNX graphs: `graph.op("Relu", x)` adds a node, and so does `x + y`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

OPSET = 18


class Graph:
    """The nodes and constants of an ONNX graph that is being built."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Value:
        """Adds a node, and returns the first of its outputs. An input that isn't a `Value` becomes a constant."""
        name = f"{op_type}_{len(self.nodes)}"
        names = [f"{name}.{i}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op_type, [self.value(x).name for x in inputs], names, name, **attributes))
        return Value(self, names[0])

    def value(self, data: Any) -> Value:
        """Returns a `Value` as it is, and anything else as a constant: a Python float as float32, an int as int64."""
        if isinstance(data, Value):
            return data
        array = np.asarray(data, np.float32 if isinstance(data, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return Value(self, self.constants[-1].name)

    def shape(self, *sizes: Value | int) -> Value:
        """Returns a shape tensor made of integers and int64 [1] values."""
        if not any(isinstance(size, Value) for size in sizes):
            return self.value(sizes)
        return self.op("Concat", *(size if isinstance(size, Value) else [size] for size in sizes), axis=0)

    def output(self, name: str, value: Value) -> None:
        """Makes `value` available under an output's name."""
        self.nodes.append(helper.make_node("Identity", [value.name], [name], name))


def _method(op_type: str) -> Callable[..., Value]:
    """Returns a method of `Value` that applies this ONNX operator to the value and the arguments."""
    return lambda value, *others: value.op(op_type, *others)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a graph. Each operator and method adds a node, and returns that node's output."""

    graph: Graph
    name: str

    def op(self, op_type: str, *others: Any, **attributes: Any) -> Value:
        return self.graph.op(op_type, self, *others, **attributes)

    __add__ = _method("Add")
    __sub__ = _method("Sub")
    __mul__ = _method("Mul")
    __truediv__ = _method("Div")
    __matmul__ = _method("MatMul")
    __lt__ = _method("Less")
    __le__ = _method("LessOrEqual")
    __gt__ = _method("Greater")
    __and__ = _method("And")
    __or__ = _method("Or")
    __invert__ = _method("Not")
    where = _method("Where")

    def cast(self, dtype: type[np.generic]) -> Value:
        return self.op("Cast", to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, axis: int) -> Value:
        """Returns the size of an axis, as int64 [1]."""
        return self.op("Shape", start=axis, end=axis + 1)

    def reshape(self, *sizes: Value | int) -> Value:
        """Reshapes the tensor. A size of 0 keeps the size that the axis has."""
        return self.op("Reshape", self.graph.shape(*sizes))

    def transpose(self, *axes: int) -> Value:
        return self.op("Transpose", perm=axes)

    def slice(self, axis: int, start: Value | int, stop: Value | int) -> Value:
        return self.op("Slice", self.graph.shape(start), self.graph.shape(stop), [axis])

    def reduce(self, reduction: str, axis: int, *, keep: bool = True) -> Value:
        return self.op(f"Reduce{reduction}", [axis], keepdims=int(keep))
