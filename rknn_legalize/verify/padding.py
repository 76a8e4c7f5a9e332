"""Padding that onnxruntime gets wrong, in forms that it gets right.

Release 1.23, the last for Python 3.10, takes a pool's left pad for its bottom pad. Releases up to
1.30 read past the input of a Pad that wraps further back than its axis is long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rknn_legalize.formats.protos import assign, graphs
from rknn_legalize.formats.tidy import opset_of

FIRST_OPSET = 19  # that has either fault


def _is_miscounted(node: onnx.NodeProto) -> bool:
    if node.op_type != "AveragePool":
        return False
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if len(pads := attrs.get("pads", ())) != 4 or attrs.get("ceil_mode"):
        return False
    _, left, bottom, _ = pads
    return bool(attrs.get("count_include_pad")) and left < bottom


def pad_input(
    node: onnx.NodeProto, before: Sequence[int], after: Sequence[int], opset: int
) -> list[onnx.NodeProto]:
    """The nodes that pad the node's input. It reads their result from now on."""
    amounts, x, padded = [0, 0, *before, 0, 0, *after], node.input[0], f"{node.output[0]}/padded"
    node.input[0] = padded
    if opset < 11:
        return [helper.make_node("Pad", [x], [padded], pads=amounts)]
    value = numpy_helper.from_array(np.array(amounts, np.int64))
    constant = helper.make_node("Constant", [], [f"{padded}/by"], value=value)
    return [constant, helper.make_node("Pad", [x, f"{padded}/by"], [padded])]


def _without_pads(pool: onnx.NodeProto) -> list[onnx.NodeProto]:
    pads = next(each.ints for each in pool.attribute if each.name == "pads")
    padding = pad_input(pool, pads[:2], pads[2:], FIRST_OPSET)
    pads[:] = [0] * 4
    return [*padding, pool]


def _wraps(node: onnx.NodeProto) -> bool:
    return node.op_type == "Pad" and any(each.s == b"wrap" for each in node.attribute)


def _wrapping_forwards(pad: onnx.NodeProto) -> list[onnx.NodeProto]:
    """wrap(x, before, after) = wrap(x, 0, skip + before + after)[skip:], skip = -before mod n"""
    nodes: list[onnx.NodeProto] = []
    x, amounts, _, axes = [*pad.input, "", ""][:4]  # the last two are optional

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        output = f"{pad.output[0]}/{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    none, one = add("Constant", value_int=0), add("Constant", value_int=1)
    cropped = add("Pad", x, add("Min", amounts, none), "", axes)
    sizes = add("Max", add("Shape", cropped), one)
    sides = add("Reshape", add("Max", amounts, none), add("Constant", value_ints=[2, -1]))
    before, after = add("Gather", sides, none), add("Gather", sides, one)
    skip = add("Mod", add("Neg", before), add("Gather", sizes, axes) if axes else sizes)
    zeros, added = add("Mul", before, none), add("Add", skip, add("Add", before, after))
    long = add("Pad", cropped, add("Concat", zeros, added, axis=0), "", axes, mode="wrap")
    trim = add("Concat", add("Neg", skip), zeros, axis=0)
    return [*nodes, helper.make_node("Pad", [long, trim, "", axes], pad.output, pad.name)]


def _restated(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if _wraps(node):
        return _wrapping_forwards(node)
    return _without_pads(node) if _is_miscounted(node) else [node]


def with_safe_padding(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equal model that every release runs correctly."""
    nodes = (node for scope in graphs(model.graph) for node in scope.node)
    if opset_of(model) < FIRST_OPSET or not any(_wraps(n) or _is_miscounted(n) for n in nodes):
        return model
    safe = onnx.ModelProto()
    safe.CopyFrom(model)
    for scope in reversed(list(graphs(safe.graph))):  # inner ones first: assigning copies them
        assign(scope.node, [step for node in scope.node for step in _restated(node)])
    return safe
