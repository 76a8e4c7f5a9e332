"""Keeps the parameters of a quantized (QDQ) layer while it is rewritten.

On a layer that is not quantized, each function here changes nothing.
"""

from typing import Any

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor


def _parameters(node: Node, rank: int, axis: int) -> tuple[np.ndarray, np.ndarray]:
    scale, zero = node.inputs[1].data, node.data(2)
    shape = [1] * rank
    shape[axis if scale.size > 1 else 0] = -1
    return scale.reshape(shape), (np.zeros(1) if zero is None else zero).reshape(shape)


def _levels(values: np.ndarray, node: Node, dtype: np.dtype, axis: int) -> np.ndarray:
    scale, zero = _parameters(node, values.ndim, axis)
    return np.clip(np.rint(values / scale) + zero, np.iinfo(dtype).min, np.iinfo(dtype).max)


def dequantized(tensor: Tensor) -> np.ndarray:
    if tensor.data is not None:
        return tensor.data
    node = tensor.producer
    assert node
    if node.op == "QuantizeLinear":
        return _levels(dequantized(node.x), node, tensor.dtype, node.attrs["axis"])
    scale, zero = _parameters(node, tensor.rank, node.attrs["axis"])
    return ((dequantized(node.x).astype("f") - zero) * scale).astype(tensor.dtype)


def quantized_like(b: Builder, weight: np.ndarray, axis: int, layer: Node) -> Any:
    """`weight` holds only zeros and the layer's values, each in its own filter along `axis`."""
    if not (node := layer.inputs[1].made_by("DequantizeLinear")):
        return weight
    per_filter = node.attrs["axis"] % node.x.rank == (layer.op == "ConvTranspose")
    count = node.inputs[1].size
    require(
        count == 1 or (per_filter and weight.shape[axis] == count),
        "its scales would not carry over",
    )
    return b.copy(node, _levels(weight, node, node.x.dtype, axis).astype(node.x.dtype), axis=axis)[
        0
    ]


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
