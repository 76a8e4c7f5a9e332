"""Reads the many spellings of a norm as one operator."""

import math
from collections.abc import Iterator

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, reduced_axes
from rknn_legalize.passes.blocks import statistics
from rknn_legalize.passes.blocks.patterns import affine, bounds_of, linear_step, squared
from rknn_legalize.passes.blocks.statistics import Total, floored, squares_of, uncentred, unexpanded
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import decomposes_norms


def _over_roots(node: Node) -> Iterator[tuple[Tensor, Tensor]]:
    """Readings of the node as c / Sqrt(v), which gives c and v."""
    if node.op == "Div":
        pairs = [(node.x, statistics.root_of(unexpanded(node.inputs[1])))]
    else:
        orders = (node.inputs, node.inputs[::-1])
        pairs = [(c, statistics.inverse_root_of(unexpanded(factor))) for c, factor in orders]
    return ((c, radicand) for c, radicand in pairs if radicand and c.shape == node.y.shape)


def _normalized(b: Builder, x: Tensor, squares: Total, centre: bool) -> Tensor:
    """x, centred or not, over the root of `squares`."""
    weight = squares.factor * squares.terms  # 1 for a mean, n for a sum
    axes, epsilon = squares.axes, squares.shift / weight
    perm = [*(each for each in range(x.rank) if each not in axes), *axes]
    last, first_axis = b.transpose(x, *perm), x.rank - len(axes)
    if centre:
        ones = np.ones(last.shape[first_axis:])
        y = b.LayerNormalization(last, ones, 0 * ones, epsilon=epsilon, axis=-len(axes))
    else:
        rows = b.reshape(last, *last.shape[:first_axis], -1)
        y = b.reshape(b.RMSNorm(rows, epsilon=epsilon), *last.shape)
    y = b.transpose(y, *np.argsort(perm).tolist())
    return y if squares.is_mean else b.Mul(y, weight**-0.5)


def _variance(radicand: Tensor) -> Total | None:
    squares = squares_of(radicand)
    guarded = squares and squares.factor > 0 and squares.shift > 0
    return squares if squares and guarded and squares.lines_up_with(radicand) else None


@rule("Div", "Mul", stage="recognize")
def read_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """c / Sqrt(mean(c c) + e) = RMSNorm(c), or LayerNormalization(x) where c = x - mean(x)"""
    for c, radicand in _over_roots(node):
        pooled = node.op == "Mul" and affine(radicand).x.made_by("GlobalAveragePool")
        if pooled and radicand.readers[0].kind == "Pow" and decomposes_norms(target):
            continue  # this is the form that the norm would be brought to
        if squares := _variance(radicand):
            x = uncentred(c, squares.axes)
            if squares.x is c or (x and uncentred(squares.x, squares.axes) is x):
                return _normalized(b, x or c, squares, centre=bool(x))
    return None


def _variance_by_moments(radicand: Tensor) -> Total | None:
    """Max(mean(x x) - mean(x) mean(x), 0) + e, with the squares as if x were centred."""
    view = affine(radicand)
    variance = unexpanded(view.x).behind(*RESHAPES)
    if (clamp := variance.made_by("Relu", "Max", "Clip")) and (bounds := bounds_of(clamp)):
        variance = bounds[0] if bounds[1:] == (0, math.inf) else variance
    if not (difference := variance.made_by("Sub")) or view.scale != 1 or view.shift <= 0:
        return None
    squares, mean = squares_of(difference.x), squared(difference.inputs[1])
    if not squares or not mean or not squares.is_mean or squares.shift:
        return None
    total = statistics.total_of(mean)
    is_its_mean = total and total._replace(factor=squares.factor) == squares and total.is_mean
    is_aligned = squares.lines_up_with(unexpanded(view.x))
    return squares._replace(shift=view.shift) if is_its_mean and is_aligned else None


@rule("Mul", stage="recognize")
def read_flax_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """(x - m) (g / Sqrt(mean(x x) - m m + e)) = g LayerNormalization(x), where m = mean(x)"""
    if not decomposes_norms(target):  # elsewhere it runs as it is, and rounds as the original does
        return None
    for centred, factor in (node.inputs, node.inputs[::-1]):
        root, gain = _without_gain(factor)
        radicand = statistics.inverse_root_of(unexpanded(root))
        if not radicand or not (squares := _variance_by_moments(radicand)):
            continue
        if uncentred(centred, squares.axes) is squares.x and centred.shape == node.y.shape:
            y = _normalized(b, squares.x, squares, centre=True)
            return b.Mul(y, gain) if gain else y
    return None


def _without_gain(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    """(r, g), for r g with a constant g or none."""
    return next(((r, g) for r, g in _factors(factor) if g.data is not None), (factor, None))


def _factors(tensor: Tensor) -> list[list[Tensor]]:
    product = tensor.made_by("Mul")
    return [list(product.inputs), product.inputs[::-1]] if product else []


@rule("Add", stage="recognize")
def read_keras_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x r + (d - mean(x) r) = g LayerNormalization(x) + d, where r = g / Sqrt(variance + e)"""
    for scaled, shift in (node.inputs, node.inputs[::-1]):
        product, bias, sign = _split_shift(shift)
        for x, factor in _factors(scaled):
            mean = next((one for one, other in _factors(product) if other is factor), None)
            root, gain = _without_gain(factor)
            radicand = statistics.inverse_root_of(root)
            if not mean or not radicand or not (squares := _variance(radicand)):
                continue
            if sign > 0:
                mean = negation.x if (negation := mean.made_by("Neg")) else None
            centred = uncentred(squares.x, squares.axes) is x and x.shape == node.y.shape
            if mean and centred and statistics.mean_of(mean, squares.axes) is x:
                y = _normalized(b, x, squares, centre=True)
                y = b.Mul(y, gain) if gain else y
                return b.Add(y, bias) if bias else y
    return None


def _split_shift(shift: Tensor) -> tuple[Tensor, Tensor | None, int]:
    """(p, d, s), for d + s p with a constant d or none."""
    step = shift.made_by("Add", "Sub")
    if step and step.x.data is not None:
        return step.inputs[1], step.x, 1 if step.op == "Add" else -1
    if step and step.op == "Add" and step.inputs[1].data is not None:
        return step.x, step.inputs[1], 1
    return shift, None, 1


def _length(tensor: Tensor) -> tuple[Total, float] | None:
    """The sum of squares that the tensor is the root of, and the root's floor."""
    tensor, floor = floored(tensor)
    inner = reshape.x if (reshape := tensor.made_by(*RESHAPES)) else tensor
    if (norm := inner.made_by("ReduceL2")) and (axes := reduced_axes(norm)):
        squares = Total(norm.x, tuple(axes), 1, 0)
        return (squares, floor) if squares.lines_up_with(tensor) else None
    return _floored_sum(radicand, floor) if (radicand := statistics.root_of(tensor)) else None


def _floored_sum(radicand: Tensor, floor: float) -> tuple[Total, float] | None:
    total, least = floored(radicand)
    squares = squares_of(total)
    if not squares or squares.factor != 1 or squares.shift or not squares.lines_up_with(total):
        return None
    return squares, max(floor, math.sqrt(least))


@rule("Div", "Mul", stage="recognize")
def read_l2_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x / (Max(|x|, floor) + offset) = L2Norm(x), however the length |x| is spelled"""
    readings = [(x, _floored_sum(radicand, 0), 0.0) for x, radicand in _over_roots(node)]
    divisors = (
        [(node.x, node.inputs[1])]
        if node.op == "Div"
        else [(x, statistics.inverse_of(factor)) for x, factor in (node.inputs, node.inputs[::-1])]
    )
    for x, divisor in divisors:
        if divisor and (view := affine(unexpanded(divisor))).scale == 1 and view.shift >= 0:
            readings.append((x, _length(view.x), view.shift))
    for x, length, offset in readings:
        if length and length[0].x is x and x.shape == node.y.shape and not (length[1] and offset):
            axes = length[0].axes
            if axes == tuple(range(axes[0], axes[-1] + 1)):
                merged = b.reshape(x, *x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :])
                y = b.L2Norm(merged, axis=axes[0], floor=length[1], offset=offset)
                return b.reshape(y, *x.shape)
    return None


@rule("Mul", "Add", stage="simplify")
def fold_into_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a LayerNormalization(x, g, c) + d = LayerNormalization(x, a g, a c + d)"""
    if not any(tensor.only_from("LayerNormalization") for tensor in node.inputs):
        return None
    if node.tested or not (step := linear_step(node)):
        return None
    x, scale, shift = step
    norm = x.only_from("LayerNormalization")
    if not norm or norm.outputs[1:] or any(tensor.data is None for tensor in norm.inputs[1:]):
        return None
    gain, bias = norm.inputs[1].array, norm.data(2)

    def along_gain(values: np.ndarray) -> bool:
        return values.size == 1 or values.shape[-1:] == gain.shape == (values.size,)

    if gain.ndim != 1 or not along_gain(scale) or not along_gain(shift):
        return None
    bias = 0 * gain if bias is None else bias
    return b.copy(norm, norm.x, gain * scale.ravel(), bias * scale.ravel() + shift.ravel())[0]
