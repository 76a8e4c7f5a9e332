"""Normalization, for chips that have none. What is left for the CPU is one Div per statistic."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.integers import largest_divisor
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.passes.blocks.maps import as_map, over_channels, over_last_axis, pointwise
from rknn_legalize.passes.blocks.patterns import affine, squared
from rknn_legalize.passes.blocks.roots import Averaging, divides_for_roots, hypotenuse
from rknn_legalize.passes.blocks.statistics import floored, inverse_root_of, root_of, squares_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import decomposes_norms, placement_of


def _standardized_channels(b: Builder, x: Tensor, norm: Node, target: Target) -> Tensor:
    """A dense I - 1/n matrix would centre in one layer, but int8 rounds its small entries away."""
    channels = x.shape[1]
    if norm.op != "RMSNorm":
        # As an Add, the toolkit tries to merge it into the Conv, and can fail.
        x = b.Sub(x, pointwise(b, x, np.full((1, channels), 1 / channels)))
    return Averaging.of_channels(b, x).normalized(x, norm.attrs["epsilon"], target)


def _standardized_planes(b: Builder, x: Tensor, epsilon: float, target: Target) -> Tensor:
    planes = Averaging.of_axes(b, x, [2, 3])
    return planes.normalized(b.Sub(x, planes.mean(x)), epsilon, target)


def _standardized_groups(
    b: Builder, x: Tensor, groups: int, epsilon: float, target: Target
) -> Tensor:
    """In the map's own layout: the toolkit moves layers across a Reshape, and then overflows."""
    width = x.shape[1] // groups
    members = np.repeat(np.eye(groups), width, axis=1)

    def mean(values: Tensor) -> Tensor:
        return pointwise(b, b.GlobalAveragePool(values), members / width)

    def spread(values: Tensor) -> Tensor:
        return pointwise(b, values, members.T)

    averaging = Averaging(b, width * math.prod(x.shape[2:]), mean, spread)
    return averaging.normalized(b.Sub(x, spread(mean(x))), epsilon, target)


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


def _spreads_over(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, full) for size, full in sizes)


@rule("LayerNormalization", "RMSNorm")
def decompose_layer_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """c = x - mean(x), y = g c (mean(c c) + e)^-0.5 + d, with each mean a 1x1 Conv"""
    require(not node.outputs[1:], "its mean or deviation is used")
    x, gain, bias, epsilon = node.x, node.input(1), node.input(2), node.attrs["epsilon"]
    axis = node.attrs.get("axis", -1) % x.rank
    per_channel = all(t.shape[-1:] == x.shape[-1:] == (t.size,) for t in (gain, bias) if t)
    require(x.dtype == FLOAT, "the tensor is not float32")
    spread = all(_spreads_over(t.shape, x.shape) for t in (gain, bias) if t)
    require(spread, "its gain or bias does not broadcast")  # which an older onnxruntime lets pass
    if axis == x.rank - 1 and per_channel:

        def normalize(image: Tensor) -> Tensor:
            y = _standardized_channels(b, image, node, target)
            return _scale_channels(b, y, gain, bias) if gain else y

        return over_channels(b, x, axis, normalize)
    if axis == 1 and x.rank in (3, 4) and x.shape[1] > 1:
        y = b.reshape(_standardized_groups(b, as_map(b, x), 1, epsilon, target), *x.shape)
    else:
        y = b.reshape(_standardized_planes(b, _as_planes(b, x, axis), epsilon, target), *x.shape)
    return b.Add(b.Mul(y, gain), bias) if bias else b.Mul(y, gain)


@rule("RMSNorm", stage="simplify")
def rms_as_layer_norm(node: Node, target: Target, b: Builder) -> Tensor | None:
    """RMSNorm(x) = the first half of LayerNormalization([x, -x]), whose mean is 0"""
    if decomposes_norms(target) or placement_of(node, target) == "npu" or node.x.dtype != FLOAT:
        return None
    require(2 * node.x.shape[-1] <= target.usual_bound("tensor.channels"), "it is too wide")
    count, epsilon = node.x.shape[-1], node.attrs["epsilon"]

    def standardized(rows: Tensor) -> Tensor:
        return b.LayerNormalization(rows, np.ones(2 * count), np.zeros(2 * count), epsilon=epsilon)

    def normalized(image: Tensor) -> Tensor:
        both = b.concat([image, b.Mul(image, -1.0)], 1)
        return b.slice(over_last_axis(b, both, standardized), 1, 0, count)

    return over_channels(b, node.x, node.x.rank - 1, normalized)


@rule("InstanceNormalization")
def decompose_instance_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """c = x - mean(x), y = g c (mean(c c) + e)^-0.5 + d, with each mean a GlobalAveragePool"""
    (x, gain, bias), epsilon = node.inputs, node.attrs["epsilon"]
    if (image := _grouped_map(node)) and gain.data is not None and bias.data is not None:
        y = _standardized_groups(b, as_map(b, b.reshape(x, *image)), x.shape[1], epsilon, target)
        gain, bias = (Tensor.constant(t.array.repeat(image[1] // t.size)) for t in (gain, bias))
    else:
        y = _standardized_planes(b, _as_planes(b, x, 2), epsilon, target)
    return b.reshape(_scale_channels(b, y, gain, bias), *x.shape)


def _grouped_map(norm: Node) -> tuple[int, ...] | None:
    """The shape of the map, if this is a group norm as exporters write it, between Reshapes."""
    after = [reader.y for reader in norm.y.readers if reader.kind in RESHAPES]
    before = [reshape.x] if (reshape := norm.x.made_by(*RESHAPES)) else []
    batch, groups = norm.x.shape[:2]
    maps = (each.shape for each in (*after, *before) if each.rank > 2 and each.shape[0] == batch)
    return next((shape for shape in maps if shape[1] > groups and shape[1] % groups == 0), None)


def _unit_length(b: Builder, image: Tensor, floor: float, target: Target) -> Tensor:
    """x / Max(|x|, floor), over the channels"""
    channels = image.shape[1]
    if divides_for_roots(target):
        y = Averaging.of_channels(b, image).normalized(image, floor**2 / channels, target, "Max")
        return b.Mul(y, channels**-0.5)
    total = pointwise(b, b.Mul(image, image), np.ones((1, channels)))
    if 0 < floor * floor < np.finfo("f").tiny:
        return b.Mul(image, b.Pow(b.Clip(b.Pow(total, 0.5), floor), -1.0))
    return b.Mul(image, b.Pow(b.Clip(total, floor * floor) if floor else total, -0.5))


@rule("L2Norm")
def decompose_l2_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """x / Max(|x|, floor) = x Max(sum x x, floor floor)^-0.5"""
    floor, offset = node.attrs["floor"], node.attrs["offset"]

    def normalize(x: Tensor) -> Tensor:
        if not offset:
            return _unit_length(b, x, floor, target)
        channels = x.shape[1]
        if divides_for_roots(target):
            length = b.Mul(Averaging.of_channels(b, x).root_mean_square(x, 0), channels**0.5)
        else:
            length = b.Pow(pointwise(b, b.Mul(x, x), np.ones((1, channels))), 0.5)
        return b.Mul(x, b.Pow(b.Add(length, offset), -1.0))

    return over_channels(b, node.x, node.attrs["axis"], normalize)


@rule("LpNormalization")
def decompose_lp_norm(node: Node, target: Target, b: Builder) -> Tensor:
    """x / |x|_p = x (sum |x|^p)^(-1/p); the sum is at least the smallest float, so 0 stays 0"""
    smallest = float(np.finfo("f").tiny)

    def normalize(x: Tensor) -> Tensor:
        if node.attrs["p"] == 2:
            return _unit_length(b, x, math.sqrt(smallest), target)
        return b.Div(x, b.Clip(pointwise(b, b.Abs(x), np.ones((1, x.shape[1]))), smallest))

    return over_channels(b, node.x, node.attrs["axis"], normalize)


@rule("Sqrt", "Pow")
def root_of_squares(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Sqrt(mean(x x) + e) = m Sqrt(mean(u u) + e / (m m)), for m = mean |x| + Sqrt(e), u = x / m"""
    inverted = inverse_root_of(node.y)
    if not (radicand := inverted or root_of(node.y)) or not divides_for_roots(target):
        return None
    total, least = floored(radicand)
    if not (squares := squares_of(total)) or squares.factor <= 0 or squares.shift < 0:
        return None
    weight = squares.factor * squares.terms
    averaging = Averaging.of_axes(b, squares.x, list(squares.axes))
    y = b.Mul(averaging.root_mean_square(squares.x, squares.shift / weight), math.sqrt(weight))
    y = b.Clip(y, math.sqrt(least)) if least else y
    return b.reshape(b.Div(1.0, y) if inverted else y, *node.y.shape)


@rule("Sqrt", "Pow")
def magnitude_by_rotations(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Sqrt(a a + b b) = the first coordinate of (a, b), once it is turned onto the first axis"""
    if not (radicand := root_of(node.y)) or node.y.dtype != FLOAT:
        return None
    view = affine(radicand)
    total = view.x.made_by("Add")
    sides = [side for term in total.inputs if (side := squared(term))] if total else []
    if [side.shape for side in sides] != [node.y.shape] * 2 or view.scale != 1 or view.shift < 0:
        return None
    y = hypotenuse(b, *sides)
    guard = Tensor.constant(np.full(y.shape, math.sqrt(view.shift), "f"))
    return hypotenuse(b, y, guard) if view.shift else y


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
    if divides_for_roots(target):
        return Averaging.of_axes(b, c, axes).normalized(c, 0, target)
    return b.Div(c, b.Sqrt(b.ReduceMean(b.Mul(c, c), axes)))
