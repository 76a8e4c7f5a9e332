"""Normalization, for chips that have none. What is left for the CPU is one Pow per statistic."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import largest_divisor
from rknn_legalize.ir.operators import reduced_axes
from rknn_legalize.passes.blocks.maps import as_map, over_channels, pointwise
from rknn_legalize.passes.blocks.patterns import affine, linear_step, squared
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

WIDE = 256  # channels, from which a few large values leave the other squares no int8 levels


def _mean_axis(tensor: Tensor) -> tuple[Tensor, int] | None:
    node = tensor.made_by("ReduceMean")
    axes = node and node.attrs["keepdims"] and reduced_axes(node)
    return (node.x, axes[0]) if node and axes and len(axes) == 1 else None


def _inverse_root(tensor: Tensor) -> Tensor | None:
    if (node := tensor.made_by("Pow")) and node.inputs[1].scalar == -0.5:
        return node.x
    if (node := tensor.made_by("Reciprocal", "Div")) and (node.op != "Div" or node.x.scalar == 1):
        return root.x if (root := node.inputs[-1].made_by("Sqrt")) else None
    return None


@rule("Div", "Mul", stage="recognize")
def read_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """c / Sqrt(mean(c c) + e) = RMSNorm(c), or LayerNormalization(x) where c = x - mean(x)"""
    if node.op == "Div":
        readings = [(node.x, root.x)] if (root := node.inputs[1].made_by("Sqrt")) else []
    else:
        pairs = (node.inputs, node.inputs[::-1])
        readings = [(c, radicand) for c, factor in pairs if (radicand := _inverse_root(factor))]
    for c, radicand in readings:
        variance = affine(radicand)
        if variance.scale != 1 or variance.shift <= 0 or not (mean := _mean_axis(variance.x)):
            continue
        base, axis = squared(mean[0]), mean[1]
        x = _uncentred(c, axis)
        if not base or (base is not c and (not x or _uncentred(base, axis) is not x)):
            continue
        perm = [*(each for each in range(c.rank) if each != axis), axis]
        last = b.transpose(x or c, *perm)
        if x:
            ones = np.ones(c.shape[axis])
            y = b.LayerNormalization(last, ones, 0 * ones, epsilon=variance.shift)
        else:
            y = b.RMSNorm(last, epsilon=variance.shift)
        return b.transpose(y, *np.argsort(perm).tolist())
    return None


def _uncentred(c: Tensor, axis: int) -> Tensor | None:
    node = c.made_by("Sub")
    return node.x if node and _mean_axis(node.inputs[1]) == (node.x, axis) else None


@rule("Mul", "Add", stage="simplify")
def fold_into_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """a LayerNormalization(x, g, c) + d = LayerNormalization(x, a g, a c + d)"""
    if not any(t.only_from("LayerNormalization") for t in node.inputs) or not (
        step := linear_step(node)
    ):
        return None
    norm = step[0].only_from("LayerNormalization")
    if not norm or norm.outputs[1:] or any(t.data is None for t in norm.inputs[1:]):
        return None
    gain, bias = norm.inputs[1].data, norm.data(2)
    if gain.ndim != 1 or any(
        each.size not in (1, each.shape[-1:] == gain.shape and gain.size) for each in step[1:]
    ):
        return None
    scale, shift = step[1].ravel(), step[2].ravel()
    return b.copy(norm, norm.x, gain * scale, (0 * gain if bias is None else bias) * scale + shift)[
        0
    ]


def _standardized(b: Builder, c: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return b.Mul(c, b.Pow(b.Add(variance, epsilon), -0.5))


def _standardized_channels(
    b: Builder, x: Tensor, target: Target, epsilon: float, centre: bool
) -> Tensor:
    """A dense I - 1/n matrix would centre in one layer, but int8 rounds its small entries away."""
    n, channels, h, w = x.shape
    mean = np.full((1, channels), 1 / channels)
    c = b.Add(x, pointwise(b, x, -mean)) if centre else x
    if channels < WIDE or n * h > 1 or w > target.bound("matmul.self_products"):
        return _standardized(b, c, pointwise(b, b.Mul(c, c), mean), epsilon)
    tokens = b.transpose(c, 0, 3, 2, 1)  # a MatMul sums the squares before int8 rounds them
    squares = b.reshape(b.MatMul(tokens, b.reshape(tokens, 1, w, channels, 1)), 1, 1, 1, w)
    return _standardized(b, c, b.Mul(squares, 1 / channels), epsilon)


def _standardized_planes(b: Builder, x: Tensor, epsilon: float) -> Tensor:
    c = b.Sub(x, b.GlobalAveragePool(x))
    return _standardized(b, c, b.GlobalAveragePool(b.Mul(c, c)), epsilon)


def _scale_channels(b: Builder, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    if gain.data is None or (bias and bias.data is None):
        y = b.Mul(x, b.reshape(gain, -1, 1, 1))
        return b.Add(y, b.reshape(bias, -1, 1, 1)) if bias else y
    if gain.scalar == 1 and (not bias or bias.scalar == 0):
        return x
    return b.Conv(x, gain.data.reshape(-1, 1, 1, 1), bias and bias.data.ravel(), group=x.shape[1])  # type: ignore[union-attr]


def _as_planes(b: Builder, x: Tensor, leading: int) -> Tensor:
    """A map with one channel for each index of the first `leading` axes."""
    if leading == 2 and x.rank == 4:
        return x
    size = math.prod(x.shape[leading:])
    outer = x.shape[:2] if leading == 2 else (1, x.size // size)
    return b.reshape(x, *outer, largest_divisor(size, math.isqrt(size)), -1)


@rule("LayerNormalization", "RMSNorm")
def decompose_layer_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """c = x - mean(x), y = g c (mean(c c) + e)^-0.5 + d, with each mean a 1x1 Conv"""
    require(not node.outputs[1:], "its mean or deviation is used")
    x, gain, bias, epsilon = node.x, node.input(1), node.input(2), node.attrs["epsilon"]
    axis = node.attrs.get("axis", -1) % x.rank
    per_channel = all(t.shape[-1:] == x.shape[-1:] == (t.size,) for t in (gain, bias) if t)
    if axis == x.rank - 1 and per_channel:

        def normalize(image: Tensor) -> Tensor:
            y = _standardized_channels(b, image, target, epsilon, node.op != "RMSNorm")
            return _scale_channels(b, y, gain, bias) if gain else y

        return over_channels(b, x, axis, normalize)
    y = b.reshape(_standardized_planes(b, _as_planes(b, x, axis), epsilon), *x.shape)
    return b.Add(b.Mul(y, gain), bias) if bias else b.Mul(y, gain)


@rule("InstanceNormalization")
def decompose_instance_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """c = x - mean(x), y = g c (mean(c c) + e)^-0.5 + d, with each mean a GlobalAveragePool"""
    y = _standardized_planes(b, _as_planes(b, node.x, 2), node.attrs["epsilon"])
    return b.reshape(_scale_channels(b, y, node.inputs[1], node.inputs[2]), *node.x.shape)


@rule("LpNormalization")
def decompose_lp_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """x / |x|_p = x (sum |x|^p)^(-1/p); the sum is at least the smallest float, so 0 stays 0"""
    p = node.attrs["p"]

    def normalize(x: Tensor) -> Tensor:
        powers = b.Mul(x, x) if p == 2 else b.Abs(x)
        total = b.Clip(pointwise(b, powers, np.ones((1, x.shape[1]))), float(np.finfo("f").tiny))
        return b.Div(x, b.Pow(total, 0.5) if p == 2 else total)

    return over_channels(b, node.x, node.attrs["axis"], normalize)


@rule("LRN")
def decompose_lrn(node: Node, target: Target, b: Builder) -> Tensor:
    """LRN(x) = x (bias + band matrix (x x))^-beta"""
    x, attrs = as_map(b, node.x), node.attrs
    distance = np.subtract.outer(*[np.arange(x.shape[1])] * 2)
    band = (distance <= (attrs["size"] - 1) // 2) & (-distance <= attrs["size"] // 2)
    bias = np.full(x.shape[1], attrs["bias"])
    total = pointwise(b, b.Mul(x, x), band * attrs["alpha"] / attrs["size"], bias)
    return b.reshape(b.Mul(x, b.Pow(total, -attrs["beta"])), *node.x.shape)


@rule("MeanVarianceNormalization")
def decompose_mean_variance(node: Node, target: Target, b: Builder) -> Tensor:
    """c = x - mean(x), y = c / (Sqrt(mean(c c)) + 1e-9)"""
    axes = node.attrs["axes"]
    c = b.Sub(node.x, b.ReduceMean(node.x, axes))
    return b.Div(c, b.Add(b.Sqrt(b.ReduceMean(b.Mul(c, c), axes)), 1e-9))
