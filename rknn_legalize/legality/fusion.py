"""Which nodes the compiler will fuse into the convolution before them."""

from rknn_legalize.ir.graph import Graph, Node
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.records import FusedGroup
from rknn_legalize.targets import Target


def fused_into(node: Node, target: Target) -> Node | None:
    for tensor in node.inputs[: 2 if node.kind == "Add" else 1]:
        if (layer := tensor.only_from(*CONVOLUTIONS)) and target.fuses(layer.op, node.kind):
            if node.kind != "Add" or node.x.shape == node.inputs[1].shape:
                return layer
    return None


def fused_groups(graph: Graph, target: Target) -> list[FusedGroup]:
    pairs = [(layer, node) for node in graph.nodes() if (layer := fused_into(node, target))]
    return [
        FusedGroup([layer.op, node.op.removesuffix("Formula")], [layer.name, node.name])
        for layer, node in pairs
    ]
