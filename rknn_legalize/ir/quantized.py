"""Recognises the layers of a model that is already quantized (QDQ)."""

from rknn_legalize.ir.graph import Node, Tensor


def is_quantized(node: Node) -> bool:
    return any(tensor.made_by("DequantizeLinear") for tensor in node.inputs)


def is_constant(tensor: Tensor) -> bool:
    """Whether it is a constant, or one that is only quantized and dequantized."""
    if node := tensor.made_by("DequantizeLinear", "QuantizeLinear"):
        return all(each.absent or is_constant(each) for each in node.inputs)
    return tensor.data is not None


def takes_quantized_data(node: Node) -> bool:
    """Whether anything that it reads, besides its weights, is quantized."""
    return any(t.made_by("DequantizeLinear") and not is_constant(t) for t in node.inputs)
