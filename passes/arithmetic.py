"""Element-wise arithmetic, in terms of operators that the NPU has."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import COMPARISONS, values_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.passes.blocks.maps import affordable, map_shape
from rknn_legalize.passes.blocks.patterns import linear_step
from rknn_legalize.passes.blocks.roots import whole_power
from rknn_legalize.passes.blocks.statistics import root_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, forms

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


@rule("Clip", stage="simplify")
def clip_as_extremes(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Clip(x, a, b) = Min(Max(x, a), b), where a bound is computed and so needs axes"""
    bounds = {"Max": node.input(1), "Min": node.input(2)}
    if not any(bound and bound.data is None for bound in bounds.values()):
        return None
    y = node.x
    for op, bound in bounds.items():
        y = b.op(op, y, bound) if bound else y
    return y


@rule(*sorted(COMPARISONS), stage="simplify")
def lift_scalar(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x > s = x > s with axes of length 1: the toolkit fails on a Reshape to no axes"""
    scalars = [x for x in node.inputs if not x.rank and x.data is None and x.dtype.kind == "f"]
    if not scalars or not node.y.rank:
        return None
    ones = [1] * node.y.rank
    return b.op(node.op, *(b.reshape(x, *ones) if x in scalars else x for x in node.inputs))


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
        if operand.data is not None:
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


@rule("Add", repairs="optimizer.pattern")
def scale_by_constant(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x + c x = (1 + c) x"""
    _real(node)
    for x, other in (node.inputs, node.inputs[::-1]):
        step = (mul := other.made_by("Mul")) and linear_step(mul)
        if step and step[0] is x:
            return b.Mul(x, 1 + step[1])
    return None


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
    y = whole_power(b, node.x, abs(int(exponent)))
    return y if exponent > 0 else b.Div(1.0, y)


@rule("Sqrt")
def root_as_power(node: Node, target: Target, b: Builder) -> Tensor:
    """Sqrt(x) = x^0.5"""
    return b.Pow(node.x, 0.5)


@rule("Div", "Reciprocal", stage="simplify")
def divide_by_root(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a / Sqrt(v) = a v^-0.5, which leaves one CPU layer, on the values of v alone"""
    divisor = node.inputs[-1]
    radicand = root_of(divisor) if divisor.only_from("Sqrt", "Pow") else None
    if not radicand or node.tested or target.placement(forms.SQRT) != "none":
        return None
    inverse = b.Pow(radicand, -0.5)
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
