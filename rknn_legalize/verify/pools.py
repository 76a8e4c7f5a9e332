"""onnxruntime 1.23, the last for Python 3.10, takes a pool's left pad for its bottom pad."""

from collections.abc import Sequence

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
    padding = pad_input(pool, pads[:2], pads[2:], FIRST_MISCOUNTING_OPSET)
    pads[:] = [0] * 4
    return [*padding, pool]


def with_padded_pools(model: onnx.ModelProto) -> onnx.ModelProto:
    """An equal model, in which each pool that would be miscounted follows a Pad."""
    nodes = (node for scope in graphs(model.graph) for node in scope.node)
    if not any(map(_is_miscounted, nodes)) or opset_of(model) < FIRST_MISCOUNTING_OPSET:
        return model
    padded = onnx.ModelProto()
    padded.CopyFrom(model)
    for scope in reversed(list(graphs(padded.graph))):  # inner ones first: assigning copies them
        steps = (_without_pads(node) if _is_miscounted(node) else [node] for node in scope.node)
        assign(scope.node, [node for step in steps for node in step])
    return padded
