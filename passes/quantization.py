"""Keeps the parameters of a quantized (QDQ) layer while it is rewritten.

On a layer that is not quantized, each function here changes nothing.
"""

from typing import Any

import numpy as np

from rknn_legalize.builder import Builder
from rknn_legalize.graph import Node, Tensor
from rknn_legalize.passes.blocks import require


def _parameters(node: Node, rank: int) -> tuple[np.ndarray, np.ndarray]:
    scale, zero = node.inputs[1].data, node.data(2)
    shape = [1] * rank
    shape[node.attrs["axis"] if scale.size > 1 else 0] = -1
    return scale.reshape(shape), (np.zeros(1) if zero is None else zero).reshape(shape)


def _levels(values: np.ndarray, node: Node, dtype: np.dtype) -> np.ndarray:
    scale, zero = _parameters(node, values.ndim)
    return np.clip(np.rint(values / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)


def dequantized(tensor: Tensor) -> np.ndarray:
    if tensor.data is not None:
        return tensor.data
    node = tensor.producer
    assert node
    if node.op == "QuantizeLinear":
        return _levels(dequantized(node.x), node, tensor.dtype)
    scale, zero = _parameters(node, tensor.rank)
    return ((dequantized(node.x).astype("f") - zero) * scale).astype(tensor.dtype)


def quantized_like(b: Builder, weight: np.ndarray, original: Tensor) -> Any:
    """`weight` holds only zeros and the original's values, each in its own output channel."""
    if not (node := original.made_by("DequantizeLinear")):
        return weight
    count, axis = node.inputs[1].size, node.attrs["axis"] % original.rank
    require(
        count == 1 or (axis < 2 and weight.shape[axis] == count), "its scales would not carry over"
    )
    levels = _levels(weight, node, node.x.dtype).astype(node.x.dtype)
    return b.copy(node, levels, axis=axis)[0]


def selection_like(b: Builder, ones_and_zeros: np.ndarray, original: Tensor) -> Any:
    if not original.made_by("DequantizeLinear"):
        return ones_and_zeros
    return b.DequantizeLinear(ones_and_zeros.astype(np.int8), np.float32(1), np.int8(0))


def requantized(b: Builder, moved: Tensor, original: Tensor) -> Tensor:
    """`moved` holds only zeros and the original's values, so it can share their parameters."""
    if moved is original or not (node := original.made_by("DequantizeLinear")):
        return moved
    require(node.inputs[1].size == 1, "its input is quantized per channel")
    zero = node.input(2) or np.zeros((), node.x.dtype)
    return b.copy(node, b.QuantizeLinear(moved, node.inputs[1], zero))[0]
