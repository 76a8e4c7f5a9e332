"""Files whose weights alone are quantized."""

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.quantized import is_constant, takes_quantized_data
from rknn_legalize.passes.blocks.quantization import dequantized
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


@rule("DequantizeLinear", stage="collapse", quantized=True)
def fold_stored_weights(node: Node, target: Target, b: Builder) -> Tensor | None:
    """DequantizeLinear(constant) is a constant, where the layer itself computes in floats."""
    if not is_constant(node.y) or any(map(takes_quantized_data, node.y.readers)):
        return None
    return Tensor.constant(dequantized(node.y))
