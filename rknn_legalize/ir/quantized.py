"""Recognises the layers of a model that is already quantized (QDQ)."""

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS


def is_quantized(node: Node) -> bool:
    """Whether it has quantized weights, or stands between DequantizeLinear and QuantizeLinear."""
    given = [tensor for tensor in node.inputs if tensor.made_by("DequantizeLinear")]
    return any(map(is_constant, given)) or bool(given and any(map(_is_requantized, node.outputs)))


def _is_requantized(tensor: Tensor) -> bool:
    fused = (each for node in tensor.readers if node.kind in ACTIVATIONS for each in node.y.readers)
    return any(reader.kind == "QuantizeLinear" for reader in (*tensor.readers, *fused))


def is_constant(tensor: Tensor) -> bool:
    """Whether it is a constant, or one that is only quantized and dequantized."""
    if node := tensor.made_by("DequantizeLinear", "QuantizeLinear"):
        return all(each.absent or is_constant(each) for each in node.inputs)
    return tensor.data is not None


def takes_quantized_data(node: Node) -> bool:
    """Whether anything that it reads, besides its weights, is quantized."""
    return any(t.made_by("DequantizeLinear") and not is_constant(t) for t in node.inputs)
