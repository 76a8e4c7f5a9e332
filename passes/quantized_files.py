"""Files that are already quantized, in their weights or throughout."""

from collections.abc import Callable

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.quantized import is_constant, takes_quantized_data
from rknn_legalize.passes.blocks.maps import as_map, barrier
from rknn_legalize.passes.blocks.quantization import dequantized
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.traps.ends import is_exposed


@rule("DequantizeLinear", stage="collapse", quantized=True)
def fold_stored_weights(node: Node, target: Target, b: Builder) -> Tensor | None:
    """DequantizeLinear(constant) is a constant, where the layer itself computes in floats."""
    if not is_constant(node.y) or any(map(takes_quantized_data, node.y.readers)):
        return None
    return Tensor.constant(dequantized(node.y))


def _moved_first(b: Builder, y: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor | None:
    """DQ(Q(move(x))) for y = DQ(Q(x)), if the whole tensor has one scale."""
    dequantize = y.made_by("DequantizeLinear")
    quantize = dequantize and dequantize.x.made_by("QuantizeLinear")
    if not dequantize or not quantize or any(n.inputs[1].size > 1 for n in (quantize, dequantize)):
        return None
    return b.copy(dequantize, b.copy(quantize, move(quantize.x))[0])[0]


@rule("Transpose", repairs="optimizer.input", quantized=True)
def turn_before_quantizing(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Transpose(DQ(Q(x))) = DQ(Q(Transpose(x)))"""
    return _moved_first(b, node.x, lambda x: b.copy(node, x)[0])


@rule("DequantizeLinear", repairs="tensor.rank", quantized=True)
def quantize_as_map(node: Node, target: Target, b: Builder) -> Tensor | None:
    """DQ(Q(x)) = Reshape(DQ(Q(x as a map)))"""
    y = _moved_first(b, node.y, lambda x: as_map(b, x))
    return y and b.reshape(y, *node.y.shape)


@rule("DequantizeLinear", stage="collapse", quantized=True)
def drop_second_rounding(node: Node, target: Target, b: Builder) -> Tensor | None:
    """DQ(Q(DQ(q))) = DQ(q), where all three have the same scale and zero point"""
    quantize = node.x.made_by("QuantizeLinear")
    first = quantize and quantize.x.made_by("DequantizeLinear")
    if not quantize or not first or first.x.dtype != node.x.dtype:
        return None
    grids = {tuple(each.scalar for each in step.inputs[1:]) for step in (first, quantize, node)}
    return first.y if len(grids) == 1 and None not in grids.pop() else None


@rule(repairs="optimizer.float_input", quantized=True)
def shield_float_inputs(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """f(x) = f(1 x), for each input x of the model"""
    barriers = {x: barrier(b, x) for x in node.inputs if is_exposed(x, node)}
    return b.copy(node, *(barriers.get(x, x) for x in node.inputs))
