"""Which known layer a node is, in any exporter's spelling."""

import contextlib
import math

from rknn_legalize.ir.builder import Declined
from rknn_legalize.ir.graph import FLOAT, Node
from rknn_legalize.ir.operators import ELEMENTWISE, REDUCTIONS, RESHAPES, pads_of
from rknn_legalize.ir.quantized import is_quantized
from rknn_legalize.passes.layout import copies, operations
from rknn_legalize.passes.layout.layer import Layer, computed
from rknn_legalize.targets import Target, layout_traps
from rknn_legalize.targets.known_forms import is_shuffle


def _is_plain(node: Node) -> bool:
    """On float32 values, of which there are some."""
    tensors = (*computed(node.inputs), *node.outputs)
    has_values = node.static and all(tensor.size and not tensor.absent for tensor in tensors)
    return has_values and node.kind != "Output" and node.y.dtype == FLOAT and not is_quantized(node)


def _turns_quantized_tokens(move: Node) -> bool:
    """The products after it keep three axes."""
    is_quantized_next = any(reader.kind == "QuantizeLinear" for reader in move.y.readers)
    return move.kind == "Transpose" and move.y.rank == 3 and is_quantized_next


def is_move(node: Node, target: Target) -> bool:
    if node.kind not in (*RESHAPES, "Transpose") or not _is_plain(node):
        return False
    if _turns_quantized_tokens(node) and layout_traps.QUANTIZED_TOKENS.is_avoided(target):
        return False
    return node.x.data is None and not is_shuffle(node)


def _product(node: Node, target: Target) -> Layer | None:
    left, right = node.inputs[:2]
    if node.op == "Gemm":
        bias = node.input(2)
        by_column = not bias or (bias.data is not None and bias.size == math.prod(bias.shape[-1:]))
        if right.data is None or left.data is not None or node.attrs["transA"] or not by_column:
            return None
        x, axis, matrix = left, -1, right.data if node.attrs["transB"] else right.data.T
    elif right.data is not None and right.size == math.prod(right.shape[-2:]):
        x, axis, matrix = left, -1, right.data.reshape(left.shape[-1], -1).T
    elif left.data is not None and left.size == math.prod(left.shape[-2:]):
        x, axis, matrix = right, -min(right.rank, 2), left.data.reshape(-1, left.shape[-1])
    else:
        return operations.Product(node, target) if min(left.rank, right.rank) > 1 else None
    is_wide = len(matrix) > target.usual_bound("tensor.channels")  # it is split first
    return None if is_wide else operations.Linear(node, x, axis, matrix)


def _layer(node: Node, target: Target) -> Layer | None:
    if node.kind in ("MatMul", "Gemm"):
        return _product(node, target)
    if node.kind == "Concat":
        return copies.Join(node)
    if node.kind in ELEMENTWISE - {"BatchNormalization", "Clip"}:
        return operations.Pointwise(node, target)
    has_side_results = len(node.outputs) > 1 and node.kind != "Split"
    if not node.inputs or computed(node.inputs) != [node.x] or has_side_results:
        return None
    match node.kind:
        case "Clip":
            return operations.Pointwise(node, target)
        case "Softmax":
            return operations.Softmax(node, target)
        case "LogSoftmax" | "L2Norm" | "LpNormalization":
            return operations.Norm(node, node.attrs["axis"], target)
        case "BatchNormalization" if node.x.rank > 1:
            return operations.Channelwise(node, 1)
        case "CumSum":
            return operations.Channelwise(node, node.inputs[1].array.item())
        case "LayerNormalization" | "RMSNorm":
            is_last = node.attrs.get("axis", -1) % node.x.rank == node.x.rank - 1
            gains = (x for x in node.inputs[1:] if not x.absent)
            by_column = all(x.shape[-1:] == node.x.shape[-1:] == (x.size,) for x in gains)
            return operations.Norm(node, -1, target) if is_last and by_column else None
        case "Slice" | "Gather":
            return copies.Pick(node, target)
        case "Expand" | "Tile":
            return copies.Repetition(node)
        case "Split":
            return copies.Join(node)
        case "Pad" if min(map(min, pads_of(node) or ()), default=-1) >= 0:
            return copies.Padding(node)
        case kind if kind in REDUCTIONS:
            return operations.Reduction(node)
        case "Conv" | "ConvTranspose" | "MaxPool" | "AveragePool" if node.x.rank == 3:
            return operations.Signal(node)
    return None


def layer_of(node: Node, target: Target) -> Layer | None:
    with contextlib.suppress(Declined):
        if _is_plain(node) and (layer := _layer(node, target)) and any(layer.plain_choices()):
            return layer
    return None
