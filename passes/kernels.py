"""Convolutions whose kernel, dilation, pads or input are too large."""

import itertools
from dataclasses import replace

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.dead_channels import dead_values
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div, even_parts
from rknn_legalize.ir.operators import permutation_of
from rknn_legalize.ir.window import WINDOW_OPS, window_attributes, window_of
from rknn_legalize.legality.windows import geometry_violations, limit_prefix
from rknn_legalize.passes.blocks.convolution import Convolution
from rknn_legalize.passes.blocks.maps import MAX_PIECES, affordable, barrier, pointwise, unmasked
from rknn_legalize.passes.blocks.quantization import requantized
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, chips

REACH = "conv.kernel conv.dilation conv.footprint conv.buffer depthwise.kernel "
REACH += "depthwise.dilation depthwise.footprint"
PADS = "conv.pad depthwise.pad"


@rule(*WINDOW_OPS, repairs="window.padding", quantized=True)
def write_out_pads(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """auto_pad and output_shape are the pads that they imply."""
    implied = ("auto_pad", "output_shape", "output_padding")
    attrs = {key: value for key, value in node.attrs.items() if key not in implied}
    attrs |= window_attributes(window_of(node).axes)
    if (
        attrs.items() <= node.attrs.items()
        and node.attrs["auto_pad"] == "NOTSET"
        and "output_shape" not in node.attrs
    ):
        return None
    return b.add(node.op, node.inputs, attrs, len(node.outputs))


@rule("Conv", repairs=f"{REACH} {PADS}", faster=True, quantized=True)
def drop_dead_taps(node: Node, target: Target, b: Builder) -> Tensor | None:
    """w 0 = 0: taps that only ever see padding go, and so does their padding."""
    axes = window_of(node).axes
    if all(len(a.live_taps()) == a.kernel and (a.kernel > 1 or a.dilation == 1) for a in axes):
        return None
    layer = Convolution.of(node, b)
    live = [axis.live_taps() for axis in layer.axes]
    require(all(live), "it reads nothing but padding")
    return layer.taps(*((taps.start, taps.stop) for taps in live)).finish(b)


@rule("Conv", repairs=REACH)
def split_kernel(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x, [A B]) = conv(x, A) + conv(shift(x), B)"""
    layer = Convolution.of(node, b)
    live = [axis.live_taps() for axis in layer.axes]
    require(all(live), "it reads nothing but padding")
    layer = layer.taps(*((taps.start, taps.stop) for taps in live))
    sizes = _piece_sizes(layer, target)
    cuts = [even_parts(axis.kernel, size) for axis, size in zip(layer.axes, sizes, strict=True)]
    terms = [
        layer.but(bias=None if index else layer.bias).taps(*piece).emit(b)
        for index, piece in enumerate(itertools.product(*cuts))
    ]
    return layer.finish(b, b.reduce("Add", terms))


def _piece_sizes(layer: Convolution, target: Target) -> tuple[int, int]:
    """The kernel that fits and covers the layer in the fewest pieces."""
    most = target.bound(f"{limit_prefix('Conv', layer.window)}.kernel")
    choices = [
        sorted({ceil_div(axis.kernel, n) for n in range(1, axis.kernel + 1)}, reverse=True)
        for axis in layer.axes
    ]

    def fits(sizes: tuple[int, ...]) -> bool:
        axes = tuple(
            replace(
                axis, kernel=k, dilation=axis.dilation if k > 1 else 1, stride=1, before=0, after=0
            )
            for axis, k in zip(layer.axes, sizes, strict=True)
        )
        return not any(geometry_violations("Conv", replace(layer.window, axes=axes), target))

    def pieces(sizes: tuple[int, ...]) -> int:
        return ceil_div(layer.axes[0].kernel, sizes[0]) * ceil_div(layer.axes[1].kernel, sizes[1])

    pairs = [(h, w) for h in choices[0] for w in choices[1] if max(h, w) <= most]
    return next(filter(fits, sorted(pairs, key=pieces)), (1, 1))


@rule("Conv", repairs=PADS, quantized=True)
def extract_pads(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x, pads) = conv(Pad(x, pads))"""
    axes = window_of(node).axes
    x = requantized(b, b.pad(node.x, [(axis.before, axis.after) for axis in axes]), node.x)
    return b.copy(node, x, auto_pad="NOTSET", pads=[0, 0] * len(axes))[0]


@rule("Conv", repairs="conv.padded_rows")
def isolate_pads(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x, pads) = conv(Pad(x, pads + 1)[:-1]), a Pad that the toolkit cannot merge back"""
    rows, columns = window_of(node).axes
    x = b.pad(node.x, [(rows.before, rows.after + 1), (columns.before, columns.after)])
    return b.copy(node, b.slice(x, 2, 0, x.shape[2] - 1), auto_pad="NOTSET", pads=[0] * 4)[0]


@rule(
    "Conv",
    repairs="conv.kernel conv.stride conv.dilation conv.footprint conv.buffer depthwise "
    "optimizer.volume optimizer.numbers",
)
def slice_volume(node: Node, target: Target, b: Builder) -> Tensor | None:
    """conv3d(x, w)[z] = conv2d(stack of x[s z + d t], w), with the taps t among the channels"""
    window = window_of(node)
    if len(window.axes) != 3:
        return None
    weight, depth = node.data(1), window.axes[0]
    require(weight is not None, "the weights are not constant")
    assert weight is not None
    n, c, _, h, w = node.x.shape
    x = b.pad(b.reshape(node.x, n, c, depth.size, h * w), [(depth.before, depth.after), (0, 0)])
    weight, planes = weight.reshape(len(weight), -1, *weight.shape[3:]), []
    attrs = window_attributes(window.axes[1:]) | {"group": window.group}
    for z in range(depth.out):
        taps = b.Slice(
            x, [z * depth.stride], [z * depth.stride + depth.span], [2], [depth.dilation]
        )
        plane = b.Conv(b.reshape(taps, n, -1, h, w), weight, node.input(2), **attrs)
        planes.append(plane)
    return b.reshape(b.concat(planes, 2), *node.y.shape)


@rule("Conv", stage="simplify")
def stack_frames(node: Node, target: Target, b: Builder) -> Tensor | None:
    """conv3d(frames', w)[z] = conv2d(frames[s z - p : s z - p + k] as channels, w')"""
    turn = node.x.only_from("Transpose")
    if not turn or permutation_of(turn) != [0, 2, 1, 3, 4] or (weight := node.data(1)) is None:
        return None
    window = window_of(node)
    depth, plane = window.axes[0], window.axes[1:]
    sees_a_frame = max(depth.before, depth.after) < depth.kernel
    batch, frames, channels, height, width = turn.x.shape
    is_clip = channels in chips.PICTURE_CHANNELS and depth.out <= MAX_PIECES
    if window.group > 1 or depth.dilation > 1 or not is_clip or not sees_a_frame:
        return None
    stack, planes = b.reshape(unmasked(turn.x), batch, frames * channels, height, width), []
    for z in range(depth.out):
        first = z * depth.stride - depth.before
        start, stop = max(first, 0), min(first + depth.kernel, frames)
        taps = weight[:, :, start - first : stop - first].swapaxes(1, 2)
        kernel = taps.reshape(window.filters, -1, *weight.shape[3:])
        # Of Slices, the toolkit would make a Split on the CPU.
        seen = pointwise(b, stack, np.eye(frames * channels)[start * channels : stop * channels])
        planes.append(b.Conv(seen, kernel, node.input(2), **window_attributes(plane)))
    return b.reshape(b.concat(planes, 2), *node.y.shape)


@rule("Conv", "ConvTranspose", repairs="conv.first_layer")
def widen_first_layer(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x, w) = conv([x 0], [w 0]): only 1, 3 or 4 channels take the narrow input path"""
    layer = Convolution.of(node, b)
    cuts = even_parts(layer.x.shape[3], target.bound("conv.first_layer"))
    tiles = b.split(layer.x, 3, [stop - start for start, stop in cuts])
    if layer.group > 1:
        return layer.but(x=b.concat([barrier(b, tile) for tile in tiles], 3)).finish(b)
    pads = [(0, 0)] * 4
    input_axis = 1 if node.op == "Conv" else 0
    pads[input_axis] = (0, 8 - layer.channels)
    x = b.concat([pointwise(b, tile, np.eye(8, layer.channels)) for tile in tiles], 3)
    return layer.but(x=x, weight=np.pad(layer.weight, pads)).finish(b)


@rule("Conv", repairs="depthwise.kernel", faster=True)
def repeat_channels(node: Node, target: Target, b: Builder) -> Tensor | None:
    """depthwise(x, multiplier m) = depthwise(each channel of x, m times)"""
    window = window_of(node)
    if not window.depthwise or window.filters == window.channels:
        return None
    layer = Convolution.of(node, b)
    affordable(layer.channels, layer.filters)
    copies = np.repeat(np.eye(layer.channels), layer.filters // layer.channels, axis=0)
    return layer.but(x=pointwise(b, layer.x, copies), group=layer.filters).finish(b)


@rule("Conv", repairs="optimizer.numbers")
def precompute_dead_channels(node: Node, target: Target, b: Builder) -> Tensor | None:
    """depthwise(x, w) = depthwise(x, w on the live channels) + depthwise(the fixed ones, w)"""
    window, weight, values = window_of(node), node.data(1), dead_values(node.x)
    if weight is None or window.group != window.filters or not (dead := values < 0).any():
        return None
    per_channel = (-1, *[1] * len(window.axes))
    fixed = np.broadcast_to(np.where(dead, values, 0).reshape(per_channel), (1, *node.x.shape[1:]))
    share = b.Conv(Tensor.constant(fixed.astype(weight.dtype)), weight, **node.attrs)
    return b.Add(b.copy(node, node.x, weight * ~dead.reshape(*per_channel, 1))[0], share)
