"""Normalization, for chips that have none. What is left for the CPU is one Pow per statistic."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.integers import largest_divisor
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.passes.blocks.maps import as_map, over_channels, pointwise
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

WIDE = 256  # channels, from which a few large values leave the other squares no int8 levels


def _standardized(b: Builder, c: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    return b.Mul(c, b.Pow(b.Add(variance, epsilon), -0.5))


def _standardized_channels(
    b: Builder, x: Tensor, epsilon: float, centre: bool, by_products: bool
) -> Tensor:
    """A dense I - 1/n matrix would centre in one layer, but int8 rounds its small entries away."""
    n, channels, h, w = x.shape
    mean = np.full((1, channels), 1 / channels)
    c = b.Add(x, pointwise(b, x, -mean)) if centre else x
    if not by_products:
        return _standardized(b, c, pointwise(b, b.Mul(c, c), mean), epsilon)
    tokens = b.transpose(c, 0, 3, 2, 1)  # a MatMul sums the squares before int8 rounds them
    squares = b.reshape(b.MatMul(tokens, b.reshape(tokens, 1, w, channels, 1)), 1, 1, 1, w)
    return _standardized(b, c, b.Mul(squares, 1 / channels), epsilon)


def _standardized_planes(b: Builder, x: Tensor, epsilon: float) -> Tensor:
    c = b.Sub(x, b.GlobalAveragePool(x))
    return _standardized(b, c, b.GlobalAveragePool(b.Mul(c, c)), epsilon)


def _standardized_groups(b: Builder, x: Tensor, groups: int, epsilon: float) -> Tensor:
    """In the map's own layout: the toolkit moves layers across a Reshape, and then overflows."""
    width = x.shape[1] // groups
    members = np.repeat(np.eye(groups), width, axis=1)

    def mean(values: Tensor) -> Tensor:
        return pointwise(b, b.GlobalAveragePool(values), members / width)

    def spread(values: Tensor) -> Tensor:
        return pointwise(b, values, members.T)

    c = b.Sub(x, spread(mean(x)))
    return b.Mul(c, spread(b.Pow(b.Add(mean(b.Mul(c, c)), epsilon), -0.5)))


def _scale_channels(b: Builder, x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
    if gain.data is None or (bias and bias.data is None):
        y = b.Mul(x, b.reshape(gain, -1, 1, 1))
        return b.Add(y, b.reshape(bias, -1, 1, 1)) if bias else y
    if gain.scalar == 1 and (not bias or bias.scalar == 0):
        return x
    shift = bias.array.ravel() if bias else None
    return b.Conv(x, gain.data.reshape(-1, 1, 1, 1), shift, group=x.shape[1])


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
    require(x.dtype == FLOAT, "the tensor is not float32")
    if axis == x.rank - 1 and per_channel:

        def normalize(image: Tensor) -> Tensor:
            n, channels, h, w = image.shape
            row = n * h == 1 and w <= target.bound("matmul.self_products")
            by_products = row and channels >= WIDE
            y = _standardized_channels(b, image, epsilon, node.op != "RMSNorm", by_products)
            return _scale_channels(b, y, gain, bias) if gain else y

        return over_channels(b, x, axis, normalize)
    if axis == 1 and x.rank in (3, 4) and x.shape[1] > 1:
        y = b.reshape(_standardized_groups(b, as_map(b, x), 1, epsilon), *x.shape)
    else:
        y = b.reshape(_standardized_planes(b, _as_planes(b, x, axis), epsilon), *x.shape)
    return b.Add(b.Mul(y, gain), bias) if bias else b.Mul(y, gain)


@rule("InstanceNormalization")
def decompose_instance_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """c = x - mean(x), y = g c (mean(c c) + e)^-0.5 + d, with each mean a GlobalAveragePool"""
    (x, gain, bias), epsilon = node.inputs, node.attrs["epsilon"]
    if (image := _grouped_map(node)) and gain.data is not None and bias.data is not None:
        y = _standardized_groups(b, as_map(b, b.reshape(x, *image)), x.shape[1], epsilon)
        gain, bias = (Tensor.constant(t.array.repeat(image[1] // t.size)) for t in (gain, bias))
    else:
        y = _standardized_planes(b, _as_planes(b, x, 2), epsilon)
    return b.reshape(_scale_channels(b, y, gain, bias), *x.shape)


def _grouped_map(norm: Node) -> tuple[int, ...] | None:
    """The shape of the map, if this is a group norm as exporters write it, between Reshapes."""
    after = [reader.y for reader in norm.y.readers if reader.kind in RESHAPES]
    before = [reshape.x] if (reshape := norm.x.made_by(*RESHAPES)) else []
    batch, groups = norm.x.shape[:2]
    maps = (each.shape for each in (*after, *before) if each.rank > 2 and each.shape[0] == batch)
    return next((shape for shape in maps if shape[1] > groups and shape[1] % groups == 0), None)


@rule("L2Norm")
def decompose_l2_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """x / Max(|x|, floor) = x Max(sum x x, floor floor)^-0.5"""
    floor, offset = node.attrs["floor"], node.attrs["offset"]

    def normalize(x: Tensor) -> Tensor:
        total = pointwise(b, b.Mul(x, x), np.ones((1, x.shape[1])))
        if offset:
            return b.Mul(x, b.Pow(b.Add(b.Pow(total, 0.5), offset), -1.0))
        if 0 < floor * floor < np.finfo("f").tiny:
            return b.Mul(x, b.Pow(b.Clip(b.Pow(total, 0.5), floor), -1.0))
        return b.Mul(x, b.Pow(b.Clip(total, floor * floor) if floor else total, -0.5))

    return over_channels(b, node.x, node.attrs["axis"], normalize)


@rule("LpNormalization")
def decompose_lp_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """x / |x|_p = x (sum |x|^p)^(-1/p); the sum is at least the smallest float, so 0 stays 0"""
    p = node.attrs["p"]

    def normalize(x: Tensor) -> Tensor:
        powers = b.Mul(x, x) if p == 2 else b.Abs(x)
        total = b.Clip(pointwise(b, powers, np.ones((1, x.shape[1]))), float(np.finfo("f").tiny))
        return b.Mul(x, b.Pow(total, -0.5)) if p == 2 else b.Div(x, total)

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
    """c = x - mean(x), y = c / Sqrt(mean(c c)), with no epsilon, as in onnxruntime"""
    axes = node.attrs["axes"]
    c = b.Sub(node.x, b.ReduceMean(node.x, axes))
    return b.Div(c, b.Sqrt(b.ReduceMean(b.Mul(c, c), axes)))
