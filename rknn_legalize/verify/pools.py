"""onnxruntime 1.23, the last for Python 3.10, takes a pool's left pad for its bottom pad."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rknn_legalize.formats.protos import assign, graphs
from rknn_legalize.formats.tidy import opset_of

FIRST_MISCOUNTING_OPSET = 19


def _is_miscounted(node: onnx.NodeProto) -> bool:
    if node.op_type != "AveragePool":
        return False
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if len(pads := attrs.get("pads", ())) != 4 or attrs.get("ceil_mode"):
        return False
    _, left, bottom, _ = pads
    return bool(attrs.get("count_include_pad")) and left < bottom


def _behind_a_pad(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    pads = next(each.ints for each in node.attribute if each.name == "pads")
    top, left, bottom, right = pads
    amounts = numpy_helper.from_array(np.array([0, 0, top, left, 0, 0, bottom, right], np.int64))
    x, padded = node.input[0], f"{node.output[0]}/padded"
    node.input[0], pads[:] = padded, [0] * 4
    constant = helper.make_node("Constant", [], [f"{padded}/by"], value=amounts)
    return [constant, helper.make_node("Pad", [x, f"{padded}/by"], [padded]), node]


def with_padded_pools(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equal model, in which each pool that would be miscounted follows a Pad."""
    nodes = (node for scope in graphs(model.graph) for node in scope.node)
    if not any(map(_is_miscounted, nodes)) or opset_of(model) < FIRST_MISCOUNTING_OPSET:
        return model
    padded = onnx.ModelProto()
    padded.CopyFrom(model)
    for scope in reversed(list(graphs(padded.graph))):  # inner ones first: assigning copies them
        steps = (_behind_a_pad(node) if _is_miscounted(node) else [node] for node in scope.node)
        assign(scope.node, [node for step in steps for node in step])
    return padded
