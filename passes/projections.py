"""A fused projection of queries, keys and values, as a layer for each."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import permutation_of, slices_of
from rknn_legalize.passes.blocks.patterns import with_constant
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


def _part(node: Node, output: int) -> tuple[int, range] | None:
    """The axis and the run of indices that this result of a Split, Slice or Gather keeps."""
    if node.op == "Split":
        axis = node.attrs["axis"] % node.x.rank
        start = sum(tensor.shape[axis] for tensor in node.outputs[:output])
        return axis, range(start, start + node.outputs[output].shape[axis])
    if node.op == "Gather":
        axis, index = node.attrs["axis"] % node.x.rank, node.inputs[1].scalar
        if index is None or node.inputs[1].size != 1:
            return None
        return axis, range(int(index) % node.x.shape[axis], int(index) % node.x.shape[axis] + 1)
    cut = [(a, r) for a, r in enumerate(slices_of(node) or ()) if r != range(node.x.shape[a])]
    return cut[0] if len(cut) == 1 and cut[0][1].step == 1 and cut[0][1] else None


@rule("Split", "Slice", "Gather", stage="collapse")
def split_projection(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """Split(heads(x [Q K V])) = heads(x Q), heads(x K), heads(x V)"""
    x, perm = node.x, list(range(node.x.rank))
    if transpose := x.made_by("Transpose"):
        x, perm = transpose.x, permutation_of(transpose)
    if not (reshape := x.made_by("Reshape")) or len(reshape.x.readers) > 1:
        return None
    layer, bias = reshape.x.made_by("MatMul", "Conv", "Add"), None
    if layer and layer.op == "Add" and (pair := with_constant(layer)) and pair[1].rank == 1:
        layer, bias = pair[0].only_from("MatMul"), pair[1].data
    if not layer or layer.op == "Add" or any(t.data is None for t in layer.inputs[1:]):
        return None
    weight, conv = layer.inputs[1].data, layer.op == "Conv"
    if layer.attrs.get("group", 1) > 1 or not (conv or weight.ndim == 2):
        return None
    position = 1 if conv else layer.y.rank - 1
    before, width = math.prod(layer.y.shape[:position]), layer.y.shape[position]
    products = [math.prod(x.shape[:axis]) for axis in range(x.rank + 1)]
    # The axes that the layer's channels were reshaped into.
    factors = [
        a for a in range(x.rank) if before <= products[a] < products[a + 1] <= before * width
    ]
    parts = [_part(node, index) for index in range(len(node.outputs))]
    if len(factors) < 2 or math.prod(x.shape[axis] for axis in factors) != width:
        return None
    columns, results = np.arange(width).reshape([x.shape[axis] for axis in factors]), []
    for part, output in zip(parts, node.outputs, strict=True):
        if not part or (axis := perm[part[0]]) not in factors:
            return None
        kept = columns.take(part[1], factors.index(axis)).ravel()
        if conv:
            y = b.copy(layer, layer.x, *(tensor.data[kept] for tensor in layer.inputs[1:]))[0]
        else:
            y = b.MatMul(layer.x, weight[:, kept])
            y = y if bias is None else b.Add(y, np.broadcast_to(bias, width)[kept])
        y = b.reshape(y, *x.shape[:axis], len(part[1]), *x.shape[axis + 1 :])
        y = b.transpose(y, *perm)
        results.append(b.reshape(y, *output.shape))
    return results
