"""Softmax, on the axis and in the sizes at which the NPU has it."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import even_parts, round_up
from rknn_legalize.passes.blocks.maps import apply_matrix, barrier, over_channels
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, chips, forms

QUICK_BATCH = 64  # builds in under a second, where 384 take 25


@rule(
    "Softmax",
    repairs="op softmax.positions softmax.plane softmax.width",
)
def softmax_over_channels(node: Node, target: Target, b: Builder) -> Tensor:
    """Softmax(x, axis) = Softmax over channels of x transposed, in tiles of positions"""
    require(target.placement(forms.SOFTMAX_OVER_CHANNELS) == "npu", "the NPU has no Softmax")
    most = target.bound("softmax.positions")

    def tiled(x: Tensor) -> Tensor:
        positions = x.shape[2] * x.shape[3]
        if x.shape[2] == 1 and x.shape[3] > target.bound("softmax.width"):
            upright = barrier(b, b.reshape(x, *x.shape[:2], -1, 1), firm=True)
            return b.reshape(barrier(b, tiled(upright), firm=True), *x.shape)
        if x.shape[3] > target.bound("softmax.width"):
            cuts = even_parts(x.shape[3], target.bound("softmax.width"))
            return b.concat([barrier(b, tiled(b.slice(x, 3, *cut))) for cut in cuts], 3)
        if positions <= most:
            return b.Softmax(barrier(b, x), axis=1)
        axis = 2 if x.shape[2] > 1 else 3
        cuts = even_parts(x.shape[axis], most * x.shape[axis] // positions)
        return b.concat([barrier(b, tiled(b.slice(x, axis, *cut))) for cut in cuts], axis)

    return over_channels(b, node.x, node.attrs["axis"], tiled)


@rule("Softmax", repairs="softmax.batch")
def softmax_in_batches(node: Node, target: Target, b: Builder) -> Tensor:
    """Softmax(x) = Concat of Softmaxes of parts of the batch"""
    channels = round_up(node.x.shape[1], chips.CHANNEL_BLOCK)
    most = target.bound("tensor.channels") // channels  # the Split counts those of all its maps
    cuts = even_parts(node.x.shape[0], max(min(most, QUICK_BATCH), 1))
    parts = b.split(node.x, 0, [stop - start for start, stop in cuts])
    return b.concat([b.copy(node, barrier(b, part))[0] for part in parts], 0)


@rule("Softmax", repairs="softmax.classes softmax.vector")
def softmax_by_definition(node: Node, target: Target, b: Builder) -> Tensor:
    """Softmax(x) = e / sum e, with e = Exp(x - max x)"""
    x, axis = node.x, node.attrs["axis"] % node.x.rank
    cuts = even_parts(x.shape[axis], target.usual_bound("tensor.channels"))
    parts = [b.slice(x, axis, *cut) for cut in cuts]
    peaks = [over_channels(b, part, axis, lambda image: b.ReduceMax(image, [1])) for part in parts]
    peak = b.reduce("Max", peaks)
    powers = [b.Exp(b.Sub(part, peak)) for part in parts]
    total = b.reduce("Add", [apply_matrix(b, e, axis, np.ones((1, e.shape[axis]))) for e in powers])
    share = b.Reciprocal(total)  # which is at most 1, so int8 holds it
    return b.concat([b.Mul(each, share) for each in powers], axis)


@rule("Softmax", repairs="softmax.single")
def softmax_of_one_value(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Softmax([x]) = 1 = Sigmoid(x) + Sigmoid(-x), which keeps the model's input in use"""
    if node.x.shape[node.attrs["axis"]] > 1:
        return None
    return b.Add(b.Sigmoid(node.x), b.Sigmoid(b.Neg(node.x)))


@rule("LogSoftmax")
def log_softmax_by_definition(node: Node, target: Target, b: Builder) -> Tensor:
    """LogSoftmax(x) = c - Log(sum Exp(c)), with c = x - max x"""
    axis = node.attrs["axis"] % node.x.rank
    centred = b.Sub(node.x, over_channels(b, node.x, axis, lambda x: b.ReduceMax(x, [1])))
    total = apply_matrix(b, b.Exp(centred), axis, np.ones((1, node.x.shape[axis])))
    return b.Sub(centred, b.Log(total))


@rule("Hardmax")
def hardmax_over_channels(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Hardmax(x, axis) = Hardmax over the channels of x transposed"""
    if node.x.rank == 4 and node.attrs["axis"] % 4 == 1:
        return None
    return over_channels(b, node.x, node.attrs["axis"], lambda x: b.Hardmax(barrier(b, x), axis=1))
