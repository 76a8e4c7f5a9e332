"""Sums, means and extremes along axes, in terms of layers that the NPU has."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.float16_range import LARGEST
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import reduced_axes
from rknn_legalize.passes.blocks.maps import apply_matrix, as_map
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd")
MAX_ADDED = 8  # maps of a stack, each a layer; the split attention of ResNeSt has up to 4


def _axes(node: Node) -> list[int]:
    require(node.y.dtype.kind == "f", "it computes on integers")
    require(axes := reduced_axes(node), "its axes are not constant")
    return axes or []


@rule("ReduceMean", "ReduceSum", stage="simplify")
def mean_as_global_pool(node: Node, target: Target, b: Builder) -> Tensor | None:
    """ReduceMean over height and width = GlobalAveragePool, which the compiler builds better"""
    if node.x.rank != 4 or reduced_axes(node) != [2, 3] or node.y.dtype.kind != "f":
        return None
    if node.tested and node.op == "ReduceSum":  # a count must stay a whole number
        return None
    y = b.GlobalAveragePool(node.x)
    y = y if node.op == "ReduceMean" else b.Mul(y, float(node.x.size // y.size))
    return b.reshape(y, *node.y.shape)


@rule("ReduceMean", "ReduceSum", repairs="op transpose.size optimizer.batch")
def sum_as_layers(node: Node, target: Target, b: Builder) -> Tensor:
    """A mean over height or width is an AveragePool; over another axis, a 1x1 Conv."""
    y, axes = node.x, [axis for axis in _axes(node) if node.x.shape[axis] > 1]
    count = float(node.x.size // node.y.size)
    if node.tested or (
        count > LARGEST and node.op == "ReduceSum"
    ):  # add first, so that whole numbers stay whole
        for axis in axes:
            y = apply_matrix(b, y, axis, np.ones((1, y.shape[axis])))
        return b.reshape(b.Div(y, count) if node.op == "ReduceMean" else y, *node.y.shape)
    for axis in axes:
        size = y.shape[axis]
        if y.rank == 4 and axis > 1:
            y = b.AveragePool(y, kernel_shape=[size, 1] if axis == 2 else [1, size])
        else:
            y = apply_matrix(b, y, axis, np.full((1, size), 1 / size))
    return b.reshape(y if node.op == "ReduceMean" else b.Mul(y, count), *node.y.shape)


@rule("ReduceSum", stage="simplify")
def add_stacked_maps(node: Node, target: Target, b: Builder) -> Tensor | None:
    """The sum of a stack [N, K, C, H, W] = the sum of K runs of channels of [N, K C, H, W]"""
    if node.x.rank != 5 or _axes(node) != [1]:
        return None
    batch, count, channels, *plane = node.x.shape
    require(count <= MAX_ADDED, "there would be too many additions")
    maps = b.split(b.reshape(node.x, batch, -1, *plane), 1, [channels] * count)
    return b.reshape(b.reduce("Add", maps), *node.y.shape)


@rule(
    "ReduceSumSquare",
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMin",
    repairs="op optimizer.pattern",
)
def reduce_by_definition(node: Node, target: Target, b: Builder) -> Tensor:
    """L1 = sum |x|, SumSquare = sum x x, L2 = SumSquare^0.5, Min(x) = -Max(-x), and so on"""
    axes, x = _axes(node), node.x
    match node.op.removeprefix("Reduce"):
        case "Min":
            y = b.Neg(b.ReduceMax(b.Neg(x), axes))
        case "L1":
            y = b.ReduceSum(b.Abs(x), axes)
        case "SumSquare":
            y = b.ReduceSum(b.Mul(x, x), axes)
        case "L2":
            y = b.Sqrt(b.ReduceSum(b.Mul(x, x), axes))
        case "LogSum":
            y = b.Log(b.ReduceSum(x, axes))
        case _:
            peak = b.ReduceMax(x, axes)
            y = b.Add(b.Log(b.ReduceSum(b.Exp(b.Sub(x, peak)), axes)), peak)
    return b.reshape(y, *node.y.shape)


@rule("ReduceMax", "ReduceProd", repairs="op")
def reduce_by_halves(node: Node, target: Target, b: Builder) -> Tensor:
    """reduce(x) = reduce(op(first half of x, second half))"""
    y, op = node.x, "Max" if node.op == "ReduceMax" else "Mul"
    for axis in _axes(node):
        odd = []
        while (size := y.shape[axis]) > 1:
            # A maximum may see the middle twice.
            half = (size + 1) // 2 if op == "Max" else size // 2
            if 2 * half < size:
                odd.append(b.slice(y, axis, half, half + 1))
            y = b.op(op, b.slice(y, axis, 0, half), b.slice(y, axis, size - half, size))
        y = b.reduce(op, [y, *odd])
    return b.reshape(y, *node.y.shape)


@rule("ReduceMax", "GlobalMaxPool", repairs="op tensor pool.buffer pool.kernel")
def reduce_as_pool(node: Node, target: Target, b: Builder) -> Tensor | None:
    """ReduceMax over height or width = MaxPool over all of it"""
    axes, x = _axes(node), node.x
    if x.rank in (3, 4) and min(axes) >= 2:
        image, kernel = as_map(b, x), [size if i in axes else 1 for i, size in enumerate(x.shape)]
        kernel = [1, *kernel[2:]][-2:]
    elif axes == list(range(axes[0], axes[-1] + 1)):
        outer, inner = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
        image = b.reshape(x, 1, outer, -1, inner)
        kernel = [image.shape[2], 1]
    else:
        return None
    return b.reshape(b.MaxPool(image, kernel_shape=kernel), *node.y.shape)


@rule(*REDUCTIONS, stage="collapse")
def drop_empty_reduction(node: Node, target: Target, b: Builder) -> Tensor | None:
    """A sum, mean, product or extreme of one value is that value."""
    single = reduced_axes(node) is not None and node.x.size == node.y.size > 0
    return b.reshape(node.x, *node.y.shape) if single else None
