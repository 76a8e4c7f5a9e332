"""Collapses spelled-out activations into one operator, in the form that the compiler fuses."""

import math
from collections.abc import Iterator

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.passes.blocks.patterns import (
    Affine,
    affine,
    affine_views,
    bounds_of,
    linear_step,
    multiple_of,
    near,
)
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

LINEAR_SOFTPLUS = 12  # from here on, Softplus(x) is within 6e-7 of x


def _gates(node: Node) -> Iterator[tuple[Tensor, Affine]]:
    """Readings of the node as x g, where g is a scalar function of some tensor."""
    outer = affine(node.y)
    if outer.shift or not (product := outer.x.made_by("Mul")):
        return
    for one, other in (product.inputs, product.inputs[::-1]):
        gate = affine(other)
        for view in affine_views(one):
            if not view.shift and view.x.shape == node.y.shape:
                factor = outer.scale * view.scale
                yield view.x, Affine(gate.x, gate.scale * factor, gate.shift * factor)


def _is_gelu_argument(tensor: Tensor, x: Tensor) -> bool:
    """sqrt(2 / pi) (x + 0.044715 x^3), as any sum and product."""

    def polynomial(t: Tensor, depth: int) -> np.polynomial.Polynomial | None:
        if t is x or t.scalar is not None:
            return np.polynomial.Polynomial([0, 1] if t is x else [t.scalar or 0])
        if depth > 6 or not (node := t.made_by("Add", "Mul", "Pow")):
            return None
        one, other = (polynomial(each, depth + 1) for each in node.inputs)
        if one is None or other is None:
            return None
        if node.op == "Pow":
            return one ** int(power) if (power := node.inputs[1].scalar) in (2, 3) else None
        return one + other if node.op == "Add" else one * other

    found, wanted = polynomial(tensor, 0), np.array([0, 1, 0, 0.044715]) * math.sqrt(2 / math.pi)
    return found is not None and found.degree() == 3 and np.allclose(found.coef, wanted, 3e-6, 1e-9)


@rule("Mul", "Div", stage="recognize")
def read_gated_activation(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x Sigmoid(x) = Swish, x Tanh(Softplus(x)) = Mish, x (1 + Erf(x / sqrt 2)) / 2 = Gelu"""
    for x, gate in _gates(node):
        if not (inner := gate.x.made_by("Sigmoid", "Tanh", "Erf")):
            continue
        if gate.is_(gate.x):
            if inner.op == "Sigmoid" and inner.x is x:
                return b.Swish(x)
            if inner.op == "Tanh" and (soft := inner.x.made_by("Softplus")) and soft.x is x:
                return b.MishFormula(x)
        elif gate.is_(gate.x, 0.5, 0.5):
            stretch = (multiple_of(inner.x, x) or 0) * math.sqrt(2)
            if inner.op == "Erf" and near(stretch, 1):
                return b.Gelu(x, approximate="none")
            if inner.op == "Erf" and stretch:  # as where float16 has rounded the root
                return b.Div(b.Gelu(b.Mul(x, stretch), approximate="none"), stretch)
            if inner.op == "Tanh" and _is_gelu_argument(inner.x, x):
                return b.Gelu(x, approximate="tanh")
    return None


@rule("Mul", "Div", stage="collapse", optional=True)
def collapse_gate(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x Clip(x + 3, 0, 6) / 6 = x HardSigmoid(x) = HardSwish(x)"""
    for x, gate in _gates(node):
        if (hard := gate.x.made_by("HardSigmoid")) and hard.x is x and gate.is_(gate.x):
            if near(hard.attrs["alpha"], 1 / 6) and near(hard.attrs["beta"], 0.5):
                return b.HardSwish(x)
        if any(view.is_(x, 1 / 6, 0.5) for view in _ramps(gate)):
            return b.HardSwish(x)
        if (sigmoid := gate.x.made_by("Sigmoid")) and sigmoid.x is x and gate.is_(gate.x):
            return b.Swish(x)
    return None


def _ramps(outer: Affine) -> list[Affine]:
    """Readings of the value as Clip(a x + b, 0, 1)."""
    if not (clip := outer.x.made_by("Clip")) or not (bounds := bounds_of(clip)):
        return []
    if not all(near(outer.scale * bound + outer.shift, n) for n, bound in enumerate(bounds[1:])):
        return []
    views = affine_views(clip.x)
    return [Affine(v.x, v.scale * outer.scale, v.shift * outer.scale + outer.shift) for v in views]


@rule("Mul", "Div", stage="collapse", optional=True)
def collapse_hard_sigmoid(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Clip(x + 3, 0, 6) / 6 = HardSigmoid(x)"""
    for view in _ramps(affine(node.y))[1:2]:
        return b.HardSigmoid(view.x, alpha=view.scale, beta=view.shift)
    return None


def _may_be_masked(x: Tensor) -> bool:
    """An input may hold minus infinity, and two masks of the lowest float add up to it."""
    source = x.behind(*MOVES, "Cast")
    mixes = source.made_by("Add", "Sub", "Sum", "Mul", "Div", "Where", "Min", "Concat")
    return bool(mixes or not source.producer) and values_of(x).low <= np.finfo(x.dtype).min


@rule("Max", "Min", "Clip", "Relu", stage="collapse")
def collapse_clamp(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Min(Max(x, a), b) = Clip(x, a, b), Max(x, 0) = Relu(x), Max(x, -inf) = x"""
    if node.y.dtype.kind != "f" or not (bounds := bounds_of(node)):
        return None
    x, low, high = bounds
    inner = x.only_from("Relu", "Clip")
    if earlier := inner and bounds_of(inner):
        x, low, high = earlier[0], *(min(max(bound, low), high) for bound in earlier[1:])
    # A bound at the end of float32's range does nothing, unless it is there to stop infinity.
    edge = float(np.finfo(x.dtype).max) if values_of(x).finite else math.inf
    limits = [None if abs(bound) >= edge else bound for bound in (low, high)]
    if math.isfinite(low) and _may_be_masked(x):
        limits[0] = low
    written = [bound.scalar if (bound := node.input(i)) else None for i in (1, 2)]
    if not earlier and (node.op == "Relu" or (node.op == "Clip" and limits == written)):
        return None
    if limits == [None, None]:
        return x
    return b.Relu(x) if limits == [0, None] else b.Clip(x, *limits)


def _leaky(b: Builder, x: Tensor, slope: np.ndarray) -> Tensor:
    return b.LeakyRelu(x, alpha=slope.item()) if slope.size == 1 else b.PRelu(x, slope)


def _slope_of(tensor: Tensor, x: Tensor) -> np.ndarray | None:
    if tensor.scalar == 0:
        return np.zeros(())
    step = tensor.producer and tensor.producer.static and linear_step(tensor.producer)
    return step[1] if step and step[0] is x and not step[2].any() else None


@rule("Max", "Where", stage="collapse")
def collapse_leaky_relu(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Max(x, a x) = Where(x > 0, x, a x) = LeakyRelu(x, a)"""
    if node.y.dtype.kind != "f":
        return None
    if node.op == "Max":
        for x, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
            if (
                other.data is None
                and (slope := _slope_of(other, x)) is not None
                and (slope <= 1).all()
            ):
                return _leaky(b, x, slope)
        return None
    test = node.x.made_by("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
    if not test or test.inputs[1].scalar != 0 or test.x.shape != node.y.shape:
        return None
    if not values_of(test.x).finite:  # the comparison may be there to hide a NaN
        return None
    positive, negative = node.inputs[1:] if test.op.startswith("Greater") else node.inputs[:0:-1]
    if positive is test.x and (slope := _slope_of(negative, positive)) is not None:
        return _leaky(b, positive, slope) if slope.any() else b.Relu(positive)
    return None


@rule("Where", stage="collapse")
def drop_softplus_guard(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Where(k x > t, x, Softplus(k x) / k) = Softplus(k x) / k, where e^-t is lost in t"""
    flags, x, smooth = node.inputs
    test, outer = flags.made_by("Greater", "GreaterOrEqual"), affine(smooth)
    if not test or not (softplus := outer.x.made_by("Softplus")) or smooth.shape != node.y.shape:
        return None
    stretch, tested = multiple_of(softplus.x, x), multiple_of(test.x, x)
    threshold = test.inputs[1].scalar
    if not stretch or not tested or not threshold or not outer.is_(outer.x, 1 / stretch):
        return None
    is_far_out = stretch / tested > 0 and threshold * stretch / tested >= LINEAR_SOFTPLUS
    return smooth if is_far_out else None


@rule("Add", "Sub", stage="collapse")
def collapse_prelu(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Relu(x) - a Relu(-x) = Relu(x) + a Min(x, 0) = PRelu(x, a)"""
    for one, other in (node.inputs, node.inputs[::-1])[: 2 if node.op == "Add" else 1]:
        if not (relu := one.made_by("Relu")) or relu.x.shape != node.y.shape:
            continue
        slope = np.array(1.0 if node.op == "Add" else -1.0)
        while (maker := other.made_by("Mul", "Neg")) and (step := linear_step(maker)):
            other, slope = step[0], slope * step[1]
        if not (clamp := other.made_by("Relu", "Clip")) or not (bounds := bounds_of(clamp)):
            continue
        if bounds[1:] == (0, math.inf) and multiple_of(bounds[0], relu.x) == -1:
            return _leaky(b, relu.x, -slope)
        if bounds[1:] == (-math.inf, 0) and bounds[0] is relu.x:
            return _leaky(b, relu.x, slope)
    return None


@rule("Div", "Reciprocal", stage="collapse")
def collapse_sigmoid(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a / (1 + Exp(-x)) = a Sigmoid(x)"""
    divisor = affine(node.inputs[-1])
    if node.tested or node.magnified:  # onnxruntime's Sigmoid is 0 below -18
        return None
    if not (exp := divisor.x.made_by("Exp")) or not divisor.is_(divisor.x, 1, 1):
        return None
    negated = next((view.x for view in affine_views(exp.x) if view.is_(view.x, -1)), None)
    y = b.Sigmoid(negated or b.Neg(exp.x))
    plain = node.op == "Reciprocal" or (node.x.scalar == 1 and y.shape == node.y.shape)
    return y if plain else b.Mul(node.x, y)


@rule("Mish", "Selu", "Celu", "Softsign", "Shrink")
def spell_activation(node: Node, target: Target, b: Builder) -> Tensor:
    """Mish = x Tanh(Softplus(x)), Selu = g Elu(x), Celu = a Elu(x / a), Softsign = x / (1 + |x|)"""
    x, attrs = node.x, node.attrs
    match node.op:
        case "Mish":
            return b.MishFormula(x)
        case "Selu":
            return b.Mul(b.Elu(x, alpha=attrs["alpha"]), attrs["gamma"])
        case "Celu":
            require(attrs["alpha"] > 0, "alpha is not positive")
            return b.Mul(b.Elu(b.Div(x, attrs["alpha"])), attrs["alpha"])
        case "Shrink":
            require(attrs["bias"] == attrs["lambd"] >= 0, "it jumps at the threshold")
            return b.Sub(x, b.Clip(x, -attrs["lambd"], attrs["lambd"]))
    return b.Div(x, b.Add(b.Abs(x), 1.0))
