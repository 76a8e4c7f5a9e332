"""Operators that pick or blend values along an axis: Gather, Slice, Pad, Tile and Resize."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import largest_divisor
from rknn_legalize.ir.operators import RESHAPES, pad_value, pads_of, permutation_of, slices_of
from rknn_legalize.passes.blocks.maps import (
    MODERATE_WIDTH,
    SHUFFLES,
    affordable,
    apply_matrix,
    as_map,
    barrier,
    channels_to_space,
    joined_with_padding,
    space_to_channels,
    subsample,
    take,
    unmasked,
)
from rknn_legalize.passes.blocks.patterns import picks_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

MAX_SLICES = 48
NOT_CONSTANT = "its parameters are not constant"


@rule("Gather", repairs="op tensor optimizer.gather")
def gather_as_slices(node: Node, target: Target, b: Builder) -> Tensor:
    """x[runs of indices] = Concat of Slices"""
    axis, indices = picks_of(node)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    require(len(runs) <= MAX_SLICES, "there would be too many slices")
    return b.reshape(b.concat([take(b, node.x, axis, run) for run in runs], axis), *node.y.shape)


@rule("Gather", repairs="op optimizer.pattern")
def gather_as_matrix(node: Node, target: Target, b: Builder) -> Tensor:
    """x[indices] = (one-hot matrix) x, as a 1x1 Conv along that axis"""
    axis, indices = picks_of(node)
    affordable(len(indices), node.x.shape[axis])
    matrix = indices[:, None] == np.arange(node.x.shape[axis])
    return b.reshape(apply_matrix(b, unmasked(node.x), axis, matrix), *node.y.shape)


@rule("Gather", repairs="op tensor")
def gather_as_stride(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x[a::s] = depthwise(x[a:], 1, stride s), or the first column of x in rows of s"""
    axis, indices = picks_of(node)
    steps = np.unique(np.diff(indices))
    if node.x.rank not in (3, 4) or axis < 2 or len(steps) != 1 or (step := int(steps[0])) < 2:
        return None
    x, axis = as_map(b, node.x), axis + 4 - node.x.rank
    start, stop, channels = int(indices[0]), int(indices[-1]) + 1, x.shape[1]
    if (stride := largest_divisor(step, target.usual_bound("depthwise.stride"))) > 1:
        x = b.slice(x, axis, start, x.shape[axis] if x.shape[axis] - stop < stride else stop)
        strides = [stride, 1] if axis == 2 else [1, stride]
        y = b.Conv(x, np.ones((channels, 1, 1, 1)), group=channels, strides=strides)
        return b.reshape(subsample(b, y, axis, step // stride), *node.y.shape)
    pads = [(0, 0)] * 4
    pads[axis] = (-start, start + step * len(indices) - x.shape[axis])
    return b.reshape(space_to_channels(b, b.pad(x, pads), axis, step, 1, "slices"), *node.y.shape)


@rule("Slice")
def slice_as_gather(node: Node, target: Target, b: Builder) -> Tensor:
    """x[a:b:s] = Gather(x, range(a, b, s))"""
    kept, y = slices_of(node), node.x
    require(kept and all(kept), NOT_CONSTANT)
    for axis, indices in enumerate(kept or ()):
        y = take(b, y, axis, indices)
    return y


@rule("Slice", repairs="optimizer.gather")
def pick_channels_by_conv(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x[:, a:b] = conv(x, one-hot)"""
    kept, x = slices_of(node), node.x
    if not kept or x.rank < 2 or node.y.shape != (x.shape[0], len(kept[1]), *x.shape[2:]):
        return None
    if any(each.step != 1 for each in kept):
        return None
    return apply_matrix(b, unmasked(x), 1, np.array(kept[1])[:, None] == np.arange(x.shape[1]))


@rule("Pad", repairs="op tensor")
def pad_by_copying(node: Node, target: Target, b: Builder) -> Tensor:
    """A reflect, wrap or edge Pad is a Gather; a negative one is a Slice."""
    pads, mode = pads_of(node), node.attrs["mode"]
    require(pads, NOT_CONSTANT)
    assert pads
    if mode == "constant":
        require(node.input(3) or min(map(min, pads)) < 0, "it is already a plain Pad")
        require((value := pad_value(node)) is not None, NOT_CONSTANT)
        return b.pad(node.x, pads, value or 0)
    y = b.pad(node.x, [(min(before, 0), min(after, 0)) for before, after in pads])
    for axis, pair in enumerate(pads):
        y = take(b, y, axis, np.pad(np.arange(y.shape[axis]), np.maximum(pair, 0), mode))
    return y


@rule("Pad", repairs="optimizer.pad")
def pad_as_concat(node: Node, target: Target, b: Builder) -> Tensor:
    """Pad(x, c) = Concat(c, x, c)"""
    pads, y = pads_of(node), node.x
    require(pads and min(map(min, pads)) >= 0, NOT_CONSTANT)
    if (turn := y.behind(*RESHAPES).made_by("Transpose")) and max(turn.y.shape) >= MODERATE_WIDTH:
        y = barrier(b, y, firm=not values_of(y).masked)  # or it merges that with the moves behind
    for axis, pair in enumerate(pads or ()):
        y = joined_with_padding(b, y, axis, pair, node)
    return y


@rule("CenterCropPad")
def center_crop_as_pad(node: Node, target: Target, b: Builder) -> Tensor:
    """CenterCropPad = Slice, then Pad"""
    growth = [after - before for before, after in zip(node.x.shape, node.y.shape, strict=True)]
    return b.pad(node.x, [(int(total / 2), total - int(total / 2)) for total in growth])


@rule("Tile", "Expand")
def tile_as_concat(node: Node, target: Target, b: Builder) -> Tensor:
    """Tile(x, n) = Concat(x, .., x)"""
    y = b.reshape(node.x, *node.x.shape_at_rank(node.y.rank))
    for axis, size in enumerate(node.y.shape):
        while 0 < y.shape[axis] < size:
            count = min(size // y.shape[axis], 8)
            rest = [b.slice(y, axis, 0, size - y.shape[axis])] if count == 1 else []
            y = b.concat([y] * count + rest, axis)
    return y


@rule("Trilu")
def trilu_as_mask(node: Node, target: Target, b: Builder) -> Tensor:
    """Trilu(x) = x Trilu(1), or Where(Trilu(1), x, 0) if x may not be finite"""
    mask = b.copy(node, np.ones(node.x.shape, "f"))[0]
    require(mask.data is not None, NOT_CONSTANT)
    require(node.x.dtype != bool, "it computes on booleans")
    if values_of(node.x).finite:
        return b.Mul(node.x, Tensor.constant(mask.array.astype(node.x.dtype)))
    return b.Where(mask.array > 0, node.x, 0.0)


def _interpolation(node: Node, b: Builder, axis: int) -> np.ndarray:
    """The matrix of the Resize along one axis, from onnxruntime's result on an identity."""
    attrs, size = dict(node.attrs), node.x.shape[axis]
    listed = [each % node.x.rank for each in attrs.pop("axes", range(node.x.rank))]
    scales: np.ndarray | None = None
    sizes: list[int] | None = [1, 1, node.y.shape[axis], size]
    if (given := node.data(2)) is not None:
        scales, sizes = np.array([1, 1, given[listed.index(axis)], 1], "f"), None
    y = b.Resize(np.eye(size, dtype="f")[None, None], None, scales, sizes, **attrs)
    require(y.data is not None, "onnxruntime cannot run it along a single axis")
    return np.asarray(y.data)[0, 0]


@rule("Resize")
def resize_as_matrices(node: Node, target: Target, b: Builder) -> Tensor:
    """Resize(x) = A x B', with one constant matrix for each axis"""
    require(all(t.absent or t.data is not None for t in node.inputs[1:]), NOT_CONSTANT)
    cropping = node.attrs["coordinate_transformation_mode"].startswith("tf_")
    require(
        not cropping and node.attrs["keep_aspect_ratio_policy"] == "stretch",
        "it crops or keeps the aspect ratio",
    )
    y, scales = node.x, node.data(2)
    listed = [each % y.rank for each in node.attrs.get("axes", range(y.rank))]
    for axis in sorted(listed, key=lambda axis: node.y.shape[axis] / node.x.shape[axis]):
        if node.y.shape[axis] == y.shape[axis] and (
            scales is None or scales[listed.index(axis)] == 1
        ):
            continue
        affordable(max(node.y.shape[axis], y.shape[axis]), y.shape[axis])
        matrix = _interpolation(node, b, axis)
        if np.isin(matrix, (0, 1)).all():
            y = take(b, y, axis, matrix.argmax(axis=1))
        else:
            y = apply_matrix(b, y, axis, matrix)
    return y


@rule("SpaceToDepth")
def space_to_depth_as_conv(node: Node, target: Target, b: Builder) -> Tensor:
    """SpaceToDepth(x, n) = conv(x, one-hot, kernel n, stride n)"""
    n, channels = node.attrs["blocksize"], node.x.shape[1]
    affordable(node.y.shape[1], node.y.shape[1])
    weight = np.eye(node.y.shape[1]).reshape(-1, n, n, channels).transpose(0, 3, 1, 2)
    return b.Conv(as_map(b, unmasked(node.x)), weight, strides=[n, n])


@rule("SpaceToDepth")
def space_to_depth_as_slices(node: Node, target: Target, b: Builder) -> Tensor:
    """SpaceToDepth(x, n) = Concat of the n x n phases of x"""
    n = node.attrs["blocksize"]
    return space_to_channels(b, space_to_channels(b, node.x, 3, n, n, "slices"), 2, n, n, "slices")


@rule("Transpose", stage="simplify")
def unshuffle_as_conv(node: Node, target: Target, b: Builder) -> Tensor | None:
    """[C, H, r, W, s] to [C, r, s, H, W] = conv(x, one-hot, kernel and stride r x s, C groups)"""
    if permutation_of(node) != [0, 1, 3, 5, 2, 4]:
        return None
    batch, channels, height, rows, width, columns = node.x.shape
    stacked = (batch, channels * rows * columns, height, width)
    if any(reader.kind != "Reshape" or reader.y.shape != stacked for reader in node.y.readers):
        return None
    affordable(channels, rows * columns, rows * columns)
    x = b.reshape(unmasked(node.x), batch, channels, height * rows, width * columns)
    weight = np.tile(np.eye(rows * columns), (channels, 1)).reshape(-1, 1, rows, columns)
    return b.reshape(b.Conv(x, weight, group=channels, strides=[rows, columns]), *node.y.shape)


@rule("DepthToSpace", repairs="op", ways=SHUFFLES, faster=True)
def depth_to_space_as_shuffle(node: Node, target: Target, b: Builder, way: str) -> Tensor:
    """DepthToSpace(x, n) interleaves n x n groups of channels."""
    n, order = node.attrs["blocksize"], np.arange(node.x.shape[1])
    by_channel = node.attrs["mode"] == "CRD"
    grid = order.reshape(-1, n, n).T if by_channel else order.reshape(n, n, -1).swapaxes(0, 1)
    return channels_to_space(b, take(b, node.x, 1, grid.ravel()), n, n, way)
