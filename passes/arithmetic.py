"""Element-wise arithmetic and reductions, in terms of operators that the NPU has."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.halves import LARGEST
from rknn_legalize.ir.operators import reduced_axes
from rknn_legalize.passes.blocks.maps import affordable, apply_matrix, as_map, map_shape
from rknn_legalize.passes.blocks.patterns import linear_step
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, forms

REDUCTIONS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd")
EXACT_SUMS = 2**23  # whole numbers up to this add and subtract without rounding


def _real(node: Node) -> None:
    require(node.y.dtype.kind == "f", "it computes on integers")


@rule("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", stage="simplify")
def drop_neutral(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x + 0 = 1 x = x^1 = Max(x) = x"""
    if len(node.inputs) == 1:
        return node.x
    if node.op == "Pow":
        return node.x if node.inputs[1].scalar == 1 and node.x.shape == node.y.shape else None
    if not any(tensor.scalar in (0, 1) for tensor in node.inputs) or not (
        step := linear_step(node)
    ):
        return None
    return step[0] if (step[1] == 1).all() and not step[2].any() else None


@rule("Max", "Min", "Sum", "Mean", stage="simplify")
def pair_operands(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Max(a, b, c) = Max(a, Max(b, c)), Mean(a, b) = (a + b) / 2"""
    if node.op in ("Max", "Min"):
        return b.reduce(node.op, node.inputs) if len(node.inputs) > 2 else None
    if node.y.dtype.kind != "f":
        return None
    total = b.reduce("Add", node.inputs)
    return total if node.op == "Sum" else b.Mul(total, 1 / len(node.inputs))


@rule("Max", "Min")
def extremum_of_maps(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Max(a, b) = Max of the two as maps, which the NPU has, and Min(a, b) = -Max(-a, -b)"""
    if len(node.inputs) != 2:
        return None
    _real(node)
    shape = node.y.shape
    if node.op == "Min":
        return b.Neg(b.Max(*map(b.Neg, node.inputs)))
    maps = []
    for operand in node.inputs:
        if operand.data is not None or (operand.size > 1 and len(shape) > 4):
            affordable(*shape)
            operand = b.Expand(operand, np.array(shape, np.int64))
        maps.append(b.reshape(operand, *map_shape(operand.shape_at_rank(len(shape)))))
    unchanged = [each.shape for each in maps] == [each.shape for each in node.inputs]
    return None if unchanged else b.reshape(b.Max(*maps), *shape)


@rule("Max", "Min")
def extremum_by_relu(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Min(a, b) = a - Relu(a - b), Max(a, b) = b + Relu(a - b), for whole numbers"""
    if len(node.inputs) != 2:
        return None
    _real(node)
    one, other = sorted(node.inputs, key=lambda t: (t.data is not None, -t.size))
    exact = all(each.whole and each.peak <= EXACT_SUMS for each in map(values_of, node.inputs))
    require(exact, "the larger operand would round the smaller away")
    excess = b.Relu(b.Sub(one, other))
    return b.Sub(one, excess) if node.op == "Min" else b.Add(excess, other)


@rule("Sub")
def subtract_as_add(node: Node, target: Target, b: Builder) -> Tensor:
    """a - x = (-1) x + a"""
    _real(node)
    return b.Add(b.Mul(node.inputs[1], -1.0), node.x)


@rule("Pow")
def power_as_products(node: Node, target: Target, b: Builder) -> Tensor:
    """x^(2 n) = x^n x^n, x^(-n) = 1 / x^n"""
    _real(node)
    exponent = node.inputs[1].scalar
    require(
        exponent and exponent == int(exponent) and abs(exponent) <= 64,
        "the exponent is not a small whole number",
    )
    require(node.x.shape == node.y.shape, "the exponent is broadcast")
    assert exponent
    y = node.x
    for bit in f"{abs(int(exponent)):b}"[1:]:
        y = b.Mul(y, y)
        y = b.Mul(y, node.x) if bit == "1" else y
    return y if exponent > 0 else b.Div(1.0, y)


@rule("Sqrt")
def root_as_power(node: Node, target: Target, b: Builder) -> Tensor:
    """Sqrt(x) = x^0.5"""
    return b.Pow(node.x, 0.5)


@rule("Div", "Reciprocal", stage="simplify")
def divide_by_root(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a / Sqrt(v) = a v^-0.5, which leaves one CPU layer, on the values of v alone"""
    root = node.inputs[-1].only_from("Sqrt")
    if not root or node.tested or target.placement(forms.SQRT) != "none":
        return None
    inverse = b.Pow(root.x, -0.5)
    return inverse if node.op == "Reciprocal" else b.Mul(node.x, inverse)


@rule("Ceil", "Tan", "Sinh", "Cosh", "Or")
def use_related_function(node: Node, target: Target, b: Builder) -> Tensor:
    """Ceil = -Floor(-x), Tan = Sin / Cos, Cosh = (e^x + e^-x) / 2, Sinh = Tanh Cosh, De Morgan"""
    x = node.x
    match node.op:
        case "Ceil":
            return b.Neg(b.Floor(b.Neg(x)))
        case "Tan":
            return b.Div(b.Sin(x), b.Cos(x))
        case "Or":
            return b.Not(b.And(b.Not(x), b.Not(node.inputs[1])))
        case "Sinh":  # e^x - e^-x would cancel near 0
            return b.Mul(b.Tanh(x), b.Cosh(x))
    return b.Mul(b.Add(b.Exp(x), b.Exp(b.Neg(x))), 0.5)


def _axes(node: Node) -> list[int]:
    _real(node)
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


@rule("ReduceMean", "ReduceSum", repairs="op transpose.size")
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


@rule("MatMul", repairs="transpose.size")
def matmul_as_conv(node: Node, target: Target, b: Builder) -> Tensor:
    """x W = a 1x1 Conv along the last axis of x"""
    return apply_matrix(b, node.x, -1, node.inputs[1].data.T)


@rule("ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMin")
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


@rule("ReduceMax", "ReduceProd")
def reduce_by_halves(node: Node, target: Target, b: Builder) -> Tensor:
    """reduce(x) = reduce(op(first half of x, second half))"""
    y, op = node.x, "Max" if node.op == "ReduceMax" else "Mul"
    for axis in _axes(node):
        odd = []
        while (size := y.shape[axis]) > 1:
            half = (size + (op == "Max")) // 2  # a maximum may see the middle twice
            if 2 * half < size:
                odd.append(b.slice(y, axis, half, half + 1))
            y = b.op(op, b.slice(y, axis, 0, half), b.slice(y, axis, size - half, size))
        y = b.reduce(op, [y, *odd])
    return b.reshape(y, *node.y.shape)


@rule("ReduceMax", "GlobalMaxPool", repairs="op tensor")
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
    """A sum, mean, product or extreme over no axis is its input."""
    return node.x if reduced_axes(node) == [] else None
