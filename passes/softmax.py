"""Softmax, on the axis and in the sizes at which the NPU has it."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import even_parts
from rknn_legalize.passes.blocks.maps import barrier, over_channels, pointwise
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, forms


@rule("Softmax", repairs="op softmax.positions")
def softmax_over_channels(node: Node, target: Target, b: Builder) -> Tensor:
    """Softmax(x, axis) = Softmax over channels of x transposed, in tiles of positions"""
    require(target.placement(forms.SOFTMAX_OVER_CHANNELS) == "npu", "the NPU has no Softmax")
    most = target.bound("softmax.positions")

    def tiled(x: Tensor) -> Tensor:
        positions = x.shape[2] * x.shape[3]
        if positions <= most:
            return b.Softmax(barrier(b, x), axis=1)
        axis = 2 if x.shape[2] > 1 else 3
        cuts = even_parts(x.shape[axis], most * x.shape[axis] // positions)
        return b.concat([barrier(b, tiled(b.slice(x, axis, *cut))) for cut in cuts], axis)

    return over_channels(b, node.x, node.attrs["axis"], tiled)


@rule("Softmax", repairs="softmax.classes")
def softmax_by_definition(node: Node, target: Target, b: Builder) -> Tensor:
    """Softmax(x) = e / sum e, with e = Exp(x - max x)"""

    def normalize(x: Tensor) -> Tensor:
        powers = b.Exp(b.Sub(x, b.ReduceMax(x, [1])))
        return b.Div(powers, pointwise(b, powers, np.ones((1, x.shape[1]))))

    return over_channels(b, node.x, node.attrs["axis"], normalize)


@rule("Softmax", repairs="softmax.single")
def softmax_of_one_value(node: Node, target: Target, b: Builder) -> Tensor:
    """Softmax([x]) = 1 = Sigmoid(x) + Sigmoid(-x), which keeps the model's input in use"""
    return b.Add(b.Sigmoid(node.x), b.Sigmoid(b.Neg(node.x)))
