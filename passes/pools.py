"""Pools past the limits."""

import math
from dataclasses import replace

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div, largest_divisor, round_up
from rknn_legalize.ir.window import Axis, window_attributes, window_of
from rknn_legalize.passes.blocks.convolution import planar_axes
from rknn_legalize.passes.blocks.maps import MAX_PIECES, as_map, barrier, subsample, take
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, chips, traps
from rknn_legalize.targets.traps.numbers import is_taken_for_global


def _max_pool(b: Builder, x: Tensor, axes: list[Axis]) -> Tensor:
    x = b.pad(x, [axis.crop for axis in axes])
    if all(axis.kernel == 1 for axis in axes):
        return subsample(b, subsample(b, x, 2, axes[0].stride), 3, axes[1].stride)
    return b.MaxPool(x, **window_attributes(tuple(replace(a, after=max(a.after, 0)) for a in axes)))


@rule("MaxPool", repairs="pool.ceil_mode")
def pad_for_ceil_mode(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """ceil_mode is a longer trailing pad, which a maximum ignores."""
    axes = tuple(replace(a, after=a.after + a.extra) for a in window_of(node).axes)
    return b.copy(node, ceil_mode=0, auto_pad="NOTSET", **window_attributes(axes))


def _two_stages(axis: Axis, kernel: int, stride: int) -> tuple[Axis, Axis]:
    """The same maximum, of which the first stage has at most this kernel and stride."""
    axis = replace(axis, stride=axis.stride if axis.out > 1 else 1).giving(axis.out)
    if axis.kernel <= kernel and axis.stride <= stride:
        return axis, Axis(axis.out)
    if axis.out == 1 and not axis.before and kernel < axis.size <= axis.kernel:
        first = Axis(axis.size, kernel, min(kernel, stride))  # it may grow into the padding
        first = first.giving(ceil_div(axis.size - kernel, first.stride) + 1)
        return first, Axis(first.out, first.out)

    def reach_at(step: int) -> int:
        """The longest first kernel whose windows, `step` apart, end where the whole one does."""
        return min(axis.kernel, kernel - (kernel - axis.kernel) % step)

    steps = (n for n in range(min(kernel, stride), 0, -1) if axis.stride % n == 0)
    step = next(n for n in steps if axis.kernel <= kernel or reach_at(n) >= n)
    reach, pads = reach_at(step), (axis.before, axis.after)
    rest = (axis.kernel - reach) // step + 1
    # Pads go to the second stage where they can, since a pad must stay below its kernel.
    before, after = (min(max(pad, 0) // step, rest - 1) for pad in pads)
    if axis.size + sum(pads) - step * (before + after) < reach:  # a small map needs them first
        before, after = (max(ceil_div(pad - reach + 1, step), 0) for pad in pads)
    first = Axis(axis.size, reach, step, 1, axis.before - step * before, axis.after - step * after)
    return first, Axis(first.out, rest, axis.stride // step, 1, before, after)


@rule("MaxPool", repairs="pool.kernel pool.stride pool.pad pool.small_map")
def cascade_max_pool(node: Node, target: Target, b: Builder) -> Tensor | None:
    """max over k = max over (k - m) / s + 1 of (max over m, stride s)"""
    if window_of(node).dilated or node.outputs[1:]:
        return None
    bounds = target.usual_bound("pool.kernel"), target.bound("pool.stride")

    def stages(axis: Axis) -> tuple[Axis, Axis]:
        too_long = target.has_trap(traps.POOL_LARGER_THAN_MAP) and is_taken_for_global(axis)
        return _two_stages(axis, min(bounds[0], axis.size) if too_long else bounds[0], bounds[1])

    first, second = zip(*map(stages, planar_axes(node)), strict=True)
    y = _max_pool(b, as_map(b, node.x), list(first))

    def can_go_on(axis: Axis) -> bool:
        divides = axis.stride <= bounds[1] or largest_divisor(axis.stride, bounds[1]) > 1
        return divides or axis.kernel > bounds[0]

    if all(map(can_go_on, second)):
        return b.reshape(_max_pool(b, y, list(second)), *node.y.shape)
    dense = [replace(a, stride=1).giving((a.out - 1) * a.stride + 1) for a in second]
    y = subsample(b, _max_pool(b, y, dense), 2, second[0].stride)
    return b.reshape(subsample(b, y, 3, second[1].stride), *node.y.shape)


@rule("MaxPool", repairs="pool tensor.height")
def max_of_shifts(node: Node, target: Target, b: Builder) -> Tensor:
    """maxpool(x)[i] = Max over t of x[s i + d t], where a tap in the padding repeats another"""
    require(not node.outputs[1:], "its indices are used")
    y, axes = node.x, window_of(node).axes
    if y.rank == 3:
        y, axes = as_map(b, y), planar_axes(node)
    for position, axis in enumerate(axes, 2):
        require(axis.kernel <= MAX_PIECES, "there would be too many slices")
        step = 1 if axis.kernel > 4 else axis.stride  # one strided Slice at the end, not one a tap
        taps = np.arange(0, (axis.out - 1) * axis.stride + 1, step)[:, None] - axis.before
        taps = taps + np.arange(axis.kernel) * axis.dilation
        inside = (taps >= 0) & (taps < axis.size)
        require(inside.any(axis=1).all(), "a window holds nothing but padding")
        first = np.where(inside, taps, axis.size).min(axis=1, keepdims=True)
        last = np.where(inside, taps, -1).max(axis=1, keepdims=True)
        y = b.reduce("Max", [take(b, y, position, each) for each in taps.clip(first, last).T])
        y = subsample(b, y, position, axis.stride // step)
    return b.reshape(y, *node.y.shape)


@rule("MaxPool", repairs="pool.buffer")
def pool_channels_apart(node: Node, target: Target, b: Builder) -> Tensor:
    """maxpool([x y]) = [maxpool(x) maxpool(y)], with half of the channels in each"""
    channels = node.x.shape[1]
    require(channels > chips.CHANNEL_BLOCK and not node.outputs[1:], "its channels cannot be split")
    half = round_up(channels // 2, chips.CHANNEL_BLOCK)
    halves = b.split(node.x, 1, [half, channels - half])
    return b.concat([barrier(b, b.copy(node, each)[0]) for each in halves], 1)


def _divisors(axis: Axis, count_padding: bool) -> np.ndarray:
    taps = np.arange(axis.out)[:, None] * axis.stride + np.arange(axis.kernel) * axis.dilation
    low, high = (0, axis.after) if count_padding else (axis.before, 0)
    return ((taps >= low) & (taps < axis.before + axis.size + high)).sum(axis=1)


def _box(b: Builder, x: Tensor, axes: tuple[Axis, ...], summed: bool) -> Tensor:
    """The mean or the sum of each window, padding counted."""
    if all(axis == Axis(axis.size) for axis in axes):
        return x
    channels, kernel = x.shape[1], [axis.kernel for axis in axes]
    weight = np.full((channels, 1, *kernel), 1.0 if summed else 1 / math.prod(kernel))
    x = b.pad(x, [axis.crop for axis in axes])
    axes = tuple(replace(axis, after=max(axis.after, 0)) for axis in axes)
    return b.Conv(x, weight, group=channels, **window_attributes(axes))


def _factored(axis: Axis, most: int) -> tuple[Axis, Axis]:
    """A box of m n taps is a box of m, then a box of n that are m apart."""
    if axis.dilation > 1 or axis.kernel <= most:
        return axis, Axis(axis.out)
    stride = axis.stride if axis.out > 1 else axis.kernel
    inner = largest_divisor(math.gcd(axis.kernel, stride), most)
    if inner > 1:
        outer = Axis(0, axis.kernel // inner, stride // inner if axis.out > 1 else 1)
        first = replace(axis, kernel=inner, stride=inner)
    elif (inner := largest_divisor(axis.kernel, most)) > 1:
        outer = Axis(0, axis.kernel // inner, axis.stride, inner)
        first = replace(axis, kernel=inner, stride=1)
    else:
        return axis, Axis(axis.out)
    outer = replace(outer, size=(axis.out - 1) * outer.stride + outer.span)
    return first.giving(outer.size), outer


@rule(
    "AveragePool",
    repairs="pool tensor.height",
    ways=("whole", "factored", "separable"),
    faster=True,
)
def average_as_conv(node: Node, target: Target, b: Builder, way: str) -> Tensor:
    """avgpool(x) = depthwise(x, 1 / k) x (k / the count that each window is divided by)"""
    given = planar_axes(node)
    stages = [tuple(axis.giving(axis.out) for axis in given)]
    while way != "whole":
        first, second = zip(
            *(_factored(axis, target.usual_bound("depthwise.stride")) for axis in stages[-1]),
            strict=True,
        )
        if first == stages[-1]:
            break
        stages[-1:] = [first, second]
    may_cancel = node.magnified and values_of(node.x).low < 0  # a sum of exactly 0 must stay so
    y, summed = as_map(b, node.x), node.tested or may_cancel
    for rows, columns in stages:
        if way == "separable":
            y, rows = _box(b, y, (rows, Axis(columns.size)), summed), Axis(rows.out)
        y = _box(b, y, (rows, columns), summed)
    counts = np.outer(*(_divisors(axis, node.attrs["count_include_pad"]) for axis in given))
    require(counts.all(), "a window holds nothing but padding")
    if summed:  # a window of ones must give exactly 1
        y = b.Div(y, np.broadcast_to(counts.astype(float), (1, *y.shape[1:])))
    elif (counts != (taps := given[0].kernel * given[1].kernel)).any():
        y = b.Mul(y, np.broadcast_to(taps / counts, (1, *y.shape[1:])))
    return b.reshape(y, *node.y.shape)


@rule("LpPool", "GlobalLpPool")
def lp_pool_as_average(node: Node, target: Target, b: Builder) -> Tensor:
    """lppool(x) = (k avgpool(|x|^p))^(1/p)"""
    p = float(node.attrs["p"])
    powers = b.Pow(node.x if p % 2 == 0 else b.Abs(node.x), p)
    if node.op == "GlobalLpPool":
        total = b.Mul(b.GlobalAveragePool(powers), float(node.x.size // node.y.size))
    else:
        window = window_of(node)
        attrs = window_attributes(tuple(replace(a, after=a.after + a.extra) for a in window.axes))
        ones = np.ones((window.channels, 1, *attrs["kernel_shape"]))
        total = b.Conv(powers, ones, group=window.channels, **attrs)
    return b.Pow(total, 1 / p)


@rule("MaxPool", "AveragePool", repairs="op pool window optimizer.volume")
def pool_volume_by_planes(node: Node, target: Target, b: Builder) -> Tensor | None:
    """pool3d(x) = a pool over the depth of pool2d(each plane of x)"""
    if node.x.rank != 5 or node.outputs[1:]:
        return None
    (depth, *plane), (n, c, d, h, w) = window_of(node).axes, node.x.shape

    def pooled(x: Tensor, axes: tuple[Axis, ...]) -> Tensor:
        if all(axis == Axis(axis.size) for axis in axes):
            return x
        return b.copy(node, x, auto_pad="NOTSET", **window_attributes(axes))[0]

    y = pooled(b.reshape(node.x, n, c * d, h, w), tuple(plane))
    y = b.reshape(y, n, c, d, -1)
    return b.reshape(pooled(y, (depth, Axis(y.shape[3]))), *node.y.shape)
