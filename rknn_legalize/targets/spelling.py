"""How the toolkit wants a file to be written, beyond what ONNX asks."""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import onnx

from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.operators import schema_of

Write = Callable[..., str]  # (operator, *operands) writes a node, and names its result


def omits(attribute: str, value: Any) -> bool:
    """It refuses a recurrent layer that has a layout, even the default one."""
    return (attribute, value) == ("layout", 0)


def wants_numbers(array: np.ndarray) -> bool:
    """It edits a Pad's amounts in place, and fails if they are stored as raw bytes."""
    return bool(array.dtype == np.int64)


def spell_formula(node: Node, x: str, op: Write) -> None:
    """Writes one of our formula nodes in the spelling that the toolkit fuses."""
    if node.op == "Swish":
        op("Mul", x, op("Sigmoid", x))
    elif node.op == "MishFormula":
        op("Mul", x, op("Tanh", op("Softplus", x)))
    elif node.op == "RMSNorm":
        mean = op("ReduceMean", op("Pow", x, 2), np.array([-1]))
        op("Div", x, op("Sqrt", op("Add", mean, node.attrs["epsilon"])))
    elif node.op == "L2Norm":
        length = op("ReduceL2", x, np.array([node.attrs["axis"]]))
        if floor := node.attrs["floor"]:  # without the Expand it is not fused
            length = op("Expand", op("Clip", length, floor), np.array(node.x.shape))
        op("Div", x, op("Add", length, offset) if (offset := node.attrs["offset"]) else length)
    elif node.attrs["approximate"] == "none":
        op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, math.sqrt(2))), 1)), 0.5)
    else:
        cubic = op("Add", x, op("Mul", 0.044715, op("Mul", x, op("Mul", x, x))))
        gate = op("Add", 1, op("Tanh", op("Mul", math.sqrt(2 / math.pi), cubic)))
        op("Mul", 0.5, op("Mul", x, gate))


def misspellings(
    graph: onnx.GraphProto, opset: int, raw: Container[str]
) -> Iterator[tuple[onnx.NodeProto, str]]:
    """The nodes of a file that it fails to read, and why. `raw` are the weights stored as bytes."""
    padded = {
        name for n in graph.node if n.op_type in ("Conv", "AveragePool") for name in n.input[:1]
    }
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if not node.domain and not schema_of(node.op_type, opset):
            yield node, f"opset {opset} has no such operator"
        elif node.op_type == "LayerNormalization" and "epsilon" not in attributes:
            yield node, "it leaves out epsilon"
        elif node.op_type in ("LSTM", "GRU") and "layout" in attributes:
            yield node, "the toolkit does not know its layout attribute"
        elif node.op_type == "Dropout" and opset < 10:
            yield node, f"the toolkit has no Dropout at opset {opset}"
        elif node.op_type == "Pad" and node.output[0] in padded and node.input[1:]:
            constant = "mode" not in attributes or attributes["mode"].s == b"constant"
            if constant and node.input[1] in raw:
                yield node, "its amounts are raw bytes, which the toolkit fails to merge"
