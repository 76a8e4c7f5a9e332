"""Layers with too many axes or too few, as layers on maps."""

import math
from itertools import pairwise

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import ALONG_ONE_AXIS, ELEMENTWISE, slices_of
from rknn_legalize.passes.blocks.maps import MODERATE_WIDTH, as_map, barrier, take
from rknn_legalize.passes.blocks.patterns import linear_step, picks_of
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


def _merged_axes(shapes: list[tuple[int, ...]]) -> list[list[int]]:
    """Runs of axes along which each operand is either whole or broadcast."""
    runs: list[list[int]] = []
    pattern: list[bool] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        whole = [size > 1 for size in sizes]
        if runs and (whole == pattern or not any(whole) or not any(pattern)):
            runs[-1].append(axis)
        else:
            runs.append([axis])
        pattern = whole if any(whole) else pattern if len(runs[-1]) > 1 else whole
    return runs


@rule(*sorted(ELEMENTWISE - {"BatchNormalization"}), repairs="tensor.rank")
def merge_axes(node: Node, target: Target, b: Builder) -> Tensor:
    """f(x, y) = Reshape(f(x', y')), with neighbouring axes that broadcast alike as one"""
    shape, operands = node.y.shape, list(node.inputs)
    spread = [index for index, x in enumerate(operands) if not x.absent and x.size > 1]
    if (
        len(runs := _merged_axes([shape, *(operands[i].shape_at_rank(len(shape)) for i in spread)]))
        > 4
    ):
        runs = [list(range(len(shape)))]
        for index in spread:
            operands[index] = b.Expand(operands[index], np.array(shape))
    while len(runs) < 4 and (longest := max(runs, key=len))[1:]:  # so that no axis grows long
        at, half = runs.index(longest), len(longest) // 2
        runs[at : at + 1] = [longest[:half], longest[half:]]
    for index, x in enumerate(operands):
        if x.rank and not x.absent:
            sizes = x.shape_at_rank(len(shape))
            merged_shape = [math.prod(sizes[axis] for axis in run) for run in runs]
            operands[index] = b.reshape(x, *merged_shape)
    return b.reshape(b.copy(node, *operands)[0], *shape)


@rule("Add", "Sub", "Mul", repairs="tensor.rank")
def spread_as_maps(node: Node, target: Target, b: Builder) -> Tensor | None:
    """f(column, row) = Reshape(f([1, 1, n, 1], [1, 1, 1, m]))"""
    if node.y.rank != 2:
        return None
    maps = (b.reshape(x, *x.shape_at_rank(4)) for x in node.inputs)
    return b.reshape(barrier(b, b.copy(node, *maps)[0], firm=True), *node.y.shape)


@rule("BatchNormalization", repairs="tensor.rank optimizer.pattern")
def normalize_as_conv(node: Node, target: Target, b: Builder) -> Tensor:
    """BatchNormalization(x) = depthwise(x as a map, scale) + shift"""
    require(step := linear_step(node), "its statistics are not constant")
    assert step
    x, scale, shift = step
    y = b.Conv(as_map(b, x), scale.reshape(-1, 1, 1, 1), shift.ravel(), group=scale.size)
    return b.reshape(y, *x.shape)


def _around(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.reshape(x, 1, math.prod(x.shape[:axis]), x.shape[axis], -1)


def _planes_taken(b: Builder, x: Tensor, axis: int, indices: range | np.ndarray) -> Tensor:
    """The last two axes stay a plane, and each index stands for a run of channels."""
    run = math.prod(x.shape[axis + 1 : -2])
    view = b.reshape(x, math.prod(x.shape[:axis]), -1, *x.shape[-2:])
    channels = np.asarray(indices)[:, None] * run + np.arange(run)
    y = take(b, barrier(b, view), 1, channels.ravel())
    return b.reshape(y, *x.shape[:axis], -1, *x.shape[axis + 1 :])


def _taken(b: Builder, x: Tensor, axis: int, indices: range | np.ndarray) -> Tensor:
    if axis < x.rank - 2 and math.prod(x.shape[axis + 1 :]) > MODERATE_WIDTH:
        return _planes_taken(b, x, axis, indices)
    is_last = axis == x.rank - 1  # the toolkit would turn a column, and fail to turn the cut
    view, at = (b.reshape(x, 1, -1, 1, x.shape[axis]), 3) if is_last else (_around(b, x, axis), 2)
    undone = x.rank == 1 or x.rank > 4  # the toolkit would drop the Reshapes, and then fail
    y = take(b, barrier(b, view) if undone else view, at, indices)
    return b.reshape(y, *x.shape[:axis], -1, *x.shape[axis + 1 :])


@rule("Slice", "Split", "Gather", repairs="tensor.rank")
def cut_as_map(node: Node, target: Target, b: Builder) -> Tensor | list[Tensor]:
    """x[.., i, ..] = Reshape([1, the axes before, that axis, the axes after][:, :, i])"""
    x = node.x
    if node.op == "Slice":
        require(kept := slices_of(node), "its parameters are not constant")
        for axis, indices in enumerate(kept or ()):
            x = x if indices == range(x.shape[axis]) else _taken(b, x, axis, indices)
        return x
    if node.op == "Gather":
        return b.reshape(_taken(b, x, *picks_of(node)), *node.y.shape)
    axis = node.attrs["axis"] % x.rank
    stops = np.cumsum([0, *(part.shape[axis] for part in node.outputs)]).tolist()
    return [_taken(b, x, axis, range(*cut)) for cut in pairwise(stops)]


@rule("Concat", repairs="tensor.rank")
def join_around_axis(node: Node, target: Target, b: Builder) -> Tensor:
    """Concat(x, y) = Reshape(Concat of each as [1, the axes before, that axis, the axes after])"""
    axis = node.attrs["axis"] % node.y.rank
    joined = b.concat([_around(b, part, axis) for part in node.inputs], 2)
    return b.reshape(barrier(b, joined), *node.y.shape)


@rule("LogSoftmax", "LpNormalization", repairs="model.spelling", quantized=True)
def count_axis_from_front(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """axis -n = axis rank - n"""
    return b.copy(node, axis=node.attrs["axis"] % node.x.rank)


@rule(*sorted(ALONG_ONE_AXIS - {"Slice"}), repairs="tensor.rank")
def fold_other_axes(node: Node, target: Target, b: Builder) -> Tensor:
    """f(x) along an axis = Reshape(f([1, the axes before, that axis, the axes after]))"""
    x, shape = node.x, node.y.shape
    if node.op == "MatMul":
        left, right = node.inputs
        alike = right.rank == 2 or (left.shape[:-2] == right.shape[:-2] and right.rank > 2)
        require(alike, "its operands are broadcast")
        if right.rank == 2 and left.size // left.shape[-1] <= target.bound("tensor.channels"):
            return b.reshape(b.MatMul(b.reshape(left, 1, -1, left.shape[-1]), right), *shape)
        operands = [t if t.rank == 2 else _around(b, t, t.rank - 2) for t in (left, right)]
        return b.reshape(b.MatMul(*operands), *shape)
    require(not node.outputs[1:], "its mean or deviation is used")
    axis = node.attrs["axis"] % x.rank
    if node.op != "LayerNormalization" and axis < x.rank - 1:
        return b.reshape(b.copy(node, _around(b, x, axis), axis=2)[0], *shape)
    rows = b.reshape(x, 1, 1, math.prod(shape[:axis]), -1)
    gains = [b.reshape(b.Expand(each, shape[axis:]), -1) for each in node.inputs[1:]]
    return b.reshape(b.copy(node, rows, *gains, axis=3)[0], *shape)
