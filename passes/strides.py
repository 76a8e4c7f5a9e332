"""Convolutions whose stride is too large, and long kernels over few channels."""

from dataclasses import replace

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div, largest_divisor
from rknn_legalize.ir.window import Axis, window_attributes, window_of
from rknn_legalize.legality.windows import limit_prefix
from rknn_legalize.passes.blocks.convolution import Convolution
from rknn_legalize.passes.blocks.maps import SHUFFLES, affordable, space_to_channels, subsample
from rknn_legalize.passes.blocks.quantization import requantized, selection_like
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

STRIDE = "conv.stride depthwise.stride"


def _in_blocks(weight: np.ndarray, blocks: list[int]) -> np.ndarray:
    """[F, C, H, W] as [F, C, row in block, column in block, block row, block column]."""
    weight = np.pad(
        weight,
        [(0, 0), (0, 0), *((0, -k % n) for k, n in zip(weight.shape[2:], blocks, strict=True))],
    )
    f, c, h, w = weight.shape
    weight = weight.reshape(f, c, h // blocks[0], blocks[0], w // blocks[1], blocks[1])
    return weight.transpose(0, 1, 3, 5, 2, 4)


def _stacked(layer: Convolution, b: Builder, blocks: list[int], steps: list[int]) -> Tensor:
    """A one-hot Conv of stride `steps` puts blocks of taps into channels, for a shorter kernel."""
    inner, outer = [], []
    for axis, block, step in zip(layer.axes, blocks, steps, strict=True):
        kernel, jump = ceil_div(axis.kernel, block), block * axis.dilation // step
        second = Axis(0, kernel, axis.stride // step, jump if kernel > 1 else 1)
        second = replace(second, size=(axis.out - 1) * second.stride + second.span)
        inner.append(replace(axis, kernel=block, stride=step).giving(second.size))
        outer.append(second)
    count, width = blocks[0] * blocks[1], layer.channels // layer.group
    affordable(layer.channels, count, layer.channels, count)
    picks = np.tile(np.eye(width * count).reshape(-1, width, *blocks), (layer.group, 1, 1, 1))
    crops = [axis.crop for axis in inner]
    attrs = window_attributes(tuple(replace(axis, after=max(axis.after, 0)) for axis in inner))
    x = requantized(b, b.pad(layer.x, crops), layer.x)
    x = b.Conv(x, selection_like(b, picks, layer.node.inputs[1]), group=layer.group, **attrs)
    weight = _in_blocks(layer.weight, blocks)
    weight = weight.reshape(len(weight), -1, *weight.shape[4:])
    return layer.but(x=requantized(b, x, layer.x), weight=weight, axes=tuple(outer)).finish(b)


@rule("Conv", repairs="conv.stride", ways=(2, 3, 4, 5, 7), faster=True, quantized=True)
def fold_stride(node: Node, target: Target, b: Builder, most: int) -> Tensor | None:
    """conv(x, stride m n) = conv(m x m blocks of x as channels, stride n)"""
    window = window_of(node)
    if window.depthwise or most not in [largest_divisor(a.stride, most) for a in window.axes]:
        return None
    layer = Convolution.of(node, b)
    steps = [largest_divisor(axis.stride, most) for axis in layer.axes]
    blocks = [min(step, axis.kernel) for axis, step in zip(layer.axes, steps, strict=True)]
    return _stacked(layer, b, blocks, steps) if blocks != [1, 1] else None


@rule("Conv", repairs="conv.kernel", ways=(8, 16), faster=True, quantized=True)
def stack_taps(node: Node, target: Target, b: Builder, channels: int) -> Tensor | None:
    """conv(x, kernel m n) = conv(m shifts of x as channels, kernel n, dilation m)"""
    window = window_of(node)
    if window.depthwise or (block := channels // window.channels) < 2 or window.taps <= 2 * block:
        return None
    layer = Convolution.of(node, b)
    longest = int(layer.axes[1].kernel >= layer.axes[0].kernel)
    blocks = [min(block, axis.kernel) if i == longest else 1 for i, axis in enumerate(layer.axes)]
    return _stacked(layer, b, blocks, [1, 1])


@rule("Conv", repairs="conv.stride", ways=SHUFFLES, faster=True)
def frame_input(node: Node, target: Target, b: Builder, way: str) -> Tensor | None:
    """conv(x, kernel k, stride s) = conv(frames of s values as channels, kernel k / s)"""
    window = window_of(node)
    if window.group > 1 or window.dilated or max(axis.stride for axis in window.axes) < 4:
        return None
    layer = Convolution.of(node, b)
    axes = [
        replace(axis, kernel=ceil_div(axis.kernel, axis.stride) * axis.stride)
        for axis in layer.axes
    ]
    axes = [axis.giving(old.out) for axis, old in zip(axes, layer.axes, strict=True)]
    x = b.pad(layer.x, [(axis.before, axis.after) for axis in axes])
    keep = [min(axis.kernel, axis.stride) for axis in layer.axes]
    for position in (0, 1):
        x = space_to_channels(b, x, 2 + position, axes[position].stride, keep[position], way)
    weight = _in_blocks(layer.weight, keep).transpose(0, 3, 2, 1, 4, 5)
    weight = weight.reshape(len(weight), -1, *weight.shape[4:])
    plain = tuple(map(Axis, x.shape[2:], weight.shape[2:]))
    return layer.but(x=x, weight=weight, axes=plain).finish(b)


@rule("Conv", repairs=STRIDE)
def split_stride(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x, stride m n) = conv(x, stride m)[::n]"""
    layer = Convolution.of(node, b)
    most = target.bound(f"{limit_prefix('Conv', layer.window)}.stride")
    axes, steps = [], []
    for axis in layer.axes:
        stride = largest_divisor(axis.stride, most)
        steps.append(axis.stride // stride)
        axes.append(replace(axis, stride=stride).giving((axis.out - 1) * steps[-1] + 1))
    y = layer.but(axes=tuple(axes)).emit(b)
    return layer.finish(b, subsample(b, subsample(b, y, 2, steps[0]), 3, steps[1]))


@rule("Conv", repairs="conv.dilation depthwise.dilation conv.buffer depthwise.footprint")
def fold_signal(node: Node, target: Target, b: Builder) -> Tensor | None:
    """conv1d(x, dilation d) = conv2d(x in rows of length d, a vertical kernel)"""
    layer = Convolution.of(node, b)
    rows, axis = layer.axes
    if rows != Axis(1) or axis.stride > 1 or axis.dilation == 1:
        return None
    d, n = axis.dilation, layer.x.shape[0]
    x = b.pad(layer.x, [(axis.before, axis.after + -axis.out % d)])
    x = b.reshape(x, n, layer.channels, -1, d)
    axes = (Axis(x.shape[2], axis.kernel), Axis(d))
    y = layer.but(x=x, weight=layer.weight.swapaxes(2, 3), axes=axes).emit(b)
    return layer.finish(b, b.slice(b.reshape(y, n, layer.filters, 1, -1), 3, 0, axis.out))
