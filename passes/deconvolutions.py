"""ConvTranspose, decomposed into layers that fit."""

import itertools
import math
from dataclasses import replace

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.quantized import is_quantized
from rknn_legalize.ir.window import Axis, window_of
from rknn_legalize.passes.blocks.convolution import Convolution
from rknn_legalize.passes.blocks.maps import MAX_PIECES, SHUFFLES, affordable, channels_to_space
from rknn_legalize.passes.blocks.quantization import requantized, selection_like
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, traps

ANY = "deconv"


def _as_conv_weight(layer: Convolution) -> np.ndarray:
    """[C, F / g, H, W] as [F, C / g, H, W]."""
    c, f, h, w = layer.weight.shape
    grouped = layer.weight.reshape(layer.group, c // layer.group, f, h, w)
    return grouped.swapaxes(1, 2).reshape(layer.filters, -1, h, w)


@rule("ConvTranspose", repairs="deconv.pad", quantized=True)
def crop_output(node: Node, target: Target, b: Builder) -> Tensor:
    """deconv(x, pads) = Slice(deconv(x))"""
    layer = Convolution.of(node, b)
    y = layer.reading(layer.x, before=0, after=0).emit(b)
    return layer.finish(b, b.pad(y, [(-axis.before, -axis.after) for axis in layer.axes]))


@rule("ConvTranspose", repairs="deconv.group")
def split_groups(node: Node, target: Target, b: Builder) -> Tensor:
    """deconv(x, group g) = Concat of g deconvolutions"""
    layer = Convolution.of(node, b)
    require(layer.group <= MAX_PIECES, "there would be too many layers")
    return layer.finish(b, layer.by_groups(b))


@rule("ConvTranspose", repairs=ANY, ways=("padding", "masking"), quantized=True)
def insert_zeros(node: Node, target: Target, b: Builder, way: str) -> Tensor | None:
    """deconv(x, w, stride s) = conv(x with s - 1 zeros between its values, flipped w)"""
    layer = Convolution.of(node, b)
    x, strides = layer.x, [axis.stride if axis.size > 1 else 1 for axis in layer.axes]
    most = target.usual_bound("deconv.stride")
    if way == "masking":  # it needs no Reshape
        if max(strides) == 1 or not target.has_trap(traps.UNALIGNED_RESHAPE) or is_quantized(node):
            return None
        x, strides = _spread_by_masking(b, x, strides), [1, 1]
    while max(strides) > 1:
        step = [math.gcd(s, most) if s % 2 == 0 else s for s in strides]
        if layer.window.taps == 1 or max(step) > most:
            x, step = _spread_by_padding(b, x, strides), strides
        else:
            ones = selection_like(b, np.ones((layer.channels, 1, 1, 1)), node.inputs[1])
            x = b.ConvTranspose(x, ones, group=layer.channels, strides=step)
        x = requantized(b, x, layer.x)
        strides = [s // n for s, n in zip(strides, step, strict=True)]
    axes = tuple(
        Axis(size, axis.kernel, 1, axis.dilation, axis.span - 1 - axis.before).giving(axis.out)
        for size, axis in zip(x.shape[2:], layer.axes, strict=True)
    )
    return layer.but(x=x, weight=_as_conv_weight(layer)[:, :, ::-1, ::-1], axes=axes).finish(b)


def _spread_by_masking(b: Builder, x: Tensor, strides: list[int]) -> Tensor:
    repeating = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    x = b.Resize(x, None, np.array([1, 1, *strides], "f"), **repeating)
    affordable(*x.shape)
    mask = np.zeros((1, *x.shape[1:]))
    mask[..., :: strides[0], :: strides[1]] = 1
    return b.Mul(x, mask)


def _spread_by_padding(b: Builder, x: Tensor, strides: list[int]) -> Tensor:
    n, c, h, w = x.shape
    x = b.pad(b.reshape(x, n, c, h * w, 1), [(0, strides[1] - 1)])
    x = b.pad(b.reshape(x, n, c, h, -1), [(0, (strides[0] - 1) * w * strides[1])])
    return b.reshape(x, n, c, h * strides[0], w * strides[1])


def _phases(axis: Axis, taps: list[int]) -> tuple[Axis, list[int]]:
    """The Conv window in which these taps meet the input, and each one's place in its kernel."""
    offsets = [ceil_div(axis.before - tap * axis.dilation, axis.stride) for tap in taps]
    first = min(offsets)
    step = math.gcd(*(offset - first for offset in offsets)) or 1
    places = [(offset - first) // step for offset in offsets]
    window = Axis(axis.size, max(places) + 1, 1, step, -first)
    return window.giving(ceil_div(axis.out, axis.stride)), places


def _phase_of(axis: Axis, tap: int) -> int:
    return (tap * axis.dilation - axis.before) % axis.stride


def _interleaved(layer: Convolution, b: Builder, y: Tensor, way: str, skip: list[int]) -> Tensor:
    y = channels_to_space(b, y, layer.axes[0].stride, layer.axes[1].stride, way)
    sizes = zip(skip, layer.axes, y.shape[2:], strict=True)
    return layer.finish(b, b.pad(y, [(-n, axis.out + n - size) for n, axis, size in sizes]))


@rule(
    "ConvTranspose", repairs=ANY, ways=list(itertools.product(SHUFFLES, (False, True))), faster=True
)
def deconv_by_phases(
    node: Node, target: Target, b: Builder, way: tuple[str, bool]
) -> Tensor | None:
    """deconv(x, w)[s i + p] = conv(x, w[p::s])[i], with one Conv for all phases p"""
    shuffle, aligned = way
    if aligned and not any(axis.before % axis.stride for axis in window_of(node).axes):
        return None
    layer = Convolution.of(node, b)
    # Starting at a whole stride saves a tap per phase, and costs a Slice at the end.
    skip = [axis.before % axis.stride if aligned else 0 for axis in layer.axes]
    axes = [replace(a, before=a.before - n) for a, n in zip(layer.axes, skip, strict=True)]
    (rows, at_row), (columns, at_column) = (_phases(a, list(range(a.kernel))) for a in axes)
    for axis, window in zip(axes, (rows, columns), strict=True):
        if axis.dilation > 1 and window.kernel * axis.stride >= 2 * axis.kernel > 2:
            return None  # most of the kernel would be zeros
    source, strides = _as_conv_weight(layer), [axis.stride for axis in axes[::-1]]
    shape = (*strides, *source.shape[:2], rows.kernel, columns.kernel)
    affordable(*shape)
    weight, count = np.zeros(shape, source.dtype), math.prod(strides)
    for i, j in np.ndindex(source.shape[2:]):
        phase = _phase_of(axes[1], j), _phase_of(axes[0], i)
        weight[(*phase, ..., at_row[i], at_column[j])] = source[:, :, i, j]
    x, group = layer.x, layer.group
    if group > 1:
        require(count <= MAX_PIECES, "there would be too many copies of the input")
        x, group = b.concat([x] * count, 1), group * count
    bias = layer.bias and b.Tile(layer.bias, [count])
    conv = layer.but(x=x, weight=weight.reshape(-1, *shape[3:]), bias=bias, group=group)
    return _interleaved(layer, b, conv.but(axes=(rows, columns)).emit(b), shuffle, skip)


@rule("ConvTranspose", repairs="deconv.kernel deconv.stride deconv.group")
def deconv_by_axes(node: Node, target: Target, b: Builder) -> Tensor | None:
    """deconv(x, stride m n)[n i + p] = deconv(x, w[p::n], stride m)[i], along one axis"""
    layer = Convolution.of(node, b)
    position = int(layer.axes[1].stride >= layer.axes[0].stride)
    axis = layer.axes[position]
    if layer.window.dilated or axis.stride <= target.usual_bound("deconv.stride"):
        return None
    n = next(each for each in range(2, axis.stride + 1) if axis.stride % each == 0)
    require(4 * n <= MAX_PIECES, "there would be too many layers")
    pads = [(0, 0)] * 4
    pads[2 + position] = (0, -axis.kernel % n + n * ceil_div(axis.extra, n))
    weight, parts = np.pad(layer.weight, pads), []
    axes = list(layer.axes)
    kernel = weight.shape[2 + position] // n
    axes[position] = Axis(axis.size, kernel, axis.stride // n, transposed=True)
    for phase in range(n):
        taps = weight.take(range(phase, kernel * n, n), axis=2 + position)
        parts.append(layer.but(weight=taps, axes=tuple(axes)).emit(b))
    y = channels_to_space(b, b.concat(parts, 1), *((1, n) if position else (n, 1)), "slices")
    return layer.finish(b, b.slice(y, 2 + position, axis.before, axis.before + axis.out))
