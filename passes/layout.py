"""Reshapes and Transposes: fewer of them, and in sizes that build."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.operators import (
    ALONG_ONE_AXIS,
    ELEMENTWISE,
    RESHAPES,
    merged,
    permutation_of,
    slices_of,
)
from rknn_legalize.passes.blocks.maps import barrier, take
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.transposes import transpose_fits

MAX_TILES = 128


@rule(*RESHAPES, "Expand", stage="simplify")
def merge_reshapes(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Reshape(Reshape(x)) = Reshape(x)"""
    if not node.y.size or node.x.size != node.y.size:
        return None
    if node.x.shape == node.y.shape or node.x.made_by(*RESHAPES) or node.op == "Expand":
        return b.reshape(node.x, *node.y.shape)
    return None


@rule("Transpose", stage="simplify")
def merge_transposes(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Transposes with nothing but Reshapes between them, which undo each other, are a Reshape."""
    perm = permutation_of(node)
    if node.y.size and (node.x.made_by("Transpose") or len(merged(node.x.shape, perm)[0]) < 2):
        return b.transpose(node.x, *perm)
    earlier = (reshape := node.x.made_by(*RESHAPES)) and reshape.x.made_by("Transpose")
    if not earlier:
        return None
    sizes, order = merged(earlier.x.shape, permutation_of(earlier))
    undoing = [sizes[axis] for axis in order], np.argsort(order).tolist()
    return b.reshape(earlier.x, *node.y.shape) if merged(node.x.shape, perm) == undoing else None


@rule("Slice", "Concat", "Split", "Pad", "Tile", stage="simplify")
def drop_whole_copy(node: Node, target: Target, b: Builder) -> Tensor | None:
    """A Slice, Concat, Split, Pad or Tile that neither adds nor removes anything is its input."""
    if node.outputs[1:] or node.x.shape != node.y.shape:
        return None
    if node.op == "Slice" and slices_of(node) != [range(size) for size in node.x.shape]:
        return None
    return node.x if node.op != "Pad" or node.inputs[1].scalar == 0 else None


def _swapped(b: Builder, x: Tensor, batch: int, rows: int) -> Tensor:
    """Matrices transposed in the one form that every family builds at any size."""
    x = barrier(b, b.reshape(x, batch, rows, 1, -1), firm=True)
    return barrier(b, b.transpose(x, 0, 3, 2, 1), firm=True)


@rule("Transpose", repairs="transpose.size")
def transpose_as_matrices(node: Node, target: Target, b: Builder) -> Tensor:
    """Any Transpose is a few of [N, A, 1, B] to [N, B, 1, A], each between identity layers."""
    sizes, wanted = merged(node.x.shape, permutation_of(node))
    y, order = node.x, list(range(len(sizes)))
    for place, axis in enumerate(wanted):
        if (at := order.index(axis)) > place:
            batch, rows = (
                math.prod(sizes[a] for a in run) for run in (order[:place], order[place:at])
            )
            longest = max(rows, y.size // (batch * rows))
            require(longest <= target.bound("tensor.channels"), "a matrix would be too large")
            require(batch <= 16, "the toolkit would fold the batch into another Transpose")
            y, order = _swapped(b, y, batch, rows), order[:place] + order[at:] + order[place:at]
    return b.reshape(y, *node.y.shape)


@rule("Transpose", repairs="transpose.size", ways=(1, 2, 3))
def tile_transpose(node: Node, target: Target, b: Builder, axis: int) -> Tensor | None:
    """Transpose(x) = Concat of Transposes of slices of x, each between identity layers"""
    perm, shape = permutation_of(node), list(node.x.shape)
    if axis >= len(shape):
        return None

    def fits(size: int) -> bool:
        return transpose_fits([*shape[:axis], size, *shape[axis + 1 :]], perm, target)

    sizes = (ceil_div(shape[axis], count) for count in range(2, min(shape[axis], MAX_TILES) + 1))
    size = next((n for n in sizes if fits(n) and fits(shape[axis] % n or n)), None)
    require(size, "no tile is small enough")
    assert size
    tiles = []
    for start in range(0, shape[axis], size):
        tile = barrier(b, b.slice(node.x, axis, start, min(start + size, shape[axis])))
        tiles.append(barrier(b, b.transpose(tile, *perm)))
    return b.concat(tiles, perm.index(axis))


@rule("Concat", repairs="optimizer.gather")
def keep_pieces_apart(node: Node, target: Target, b: Builder) -> Tensor:
    """Concat(a, b) = Concat(a, 1 b), or the toolkit turns a reordering of slices into a Gather"""
    smallest = min(node.inputs, key=lambda tensor: tensor.size)
    return b.copy(node, *(barrier(b, t) if t is smallest else t for t in node.inputs))[0]


@rule("Reshape", "MatMul", repairs="optimizer.pattern")
def shield_result(node: Node, target: Target, b: Builder) -> Tensor:
    """y = 1 y, so that the toolkit does not see what follows y"""
    return barrier(b, b.copy(node)[0])


@rule("Relu", "Conv", "Pad", "MaxPool", "Softmax", repairs="optimizer.pattern")
def isolate_layer(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """f(x) = f(1 x), so that the toolkit does not merge f with what comes before it"""
    return b.copy(node, barrier(b, node.x))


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


@rule("Concat", repairs="optimizer.repeat")
def join_repeats_as_maps(node: Node, target: Target, b: Builder) -> Tensor:
    """Concat(x, x) = Concat(x, 1 x), as maps"""
    axis, shape = node.attrs["axis"] % node.y.rank, node.y.shape
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    latest, parts = dict[Tensor, Tensor](), []
    for x in node.inputs:
        view = x if node.y.rank == 4 else b.reshape(x, 1, outer, -1, inner)
        # Each copy is made from the last, or the toolkit would make them one again.
        latest[x] = barrier(b, latest[x]) if x in latest and x.data is None else view
        parts.append(latest[x])
    return b.reshape(b.concat(parts, axis if node.y.rank == 4 else 2), *shape)


@rule(*sorted(ALONG_ONE_AXIS), repairs="tensor.rank")
def fold_other_axes(node: Node, target: Target, b: Builder) -> Tensor:
    """f(x) along an axis = Reshape(f([1, the axes before, that axis, the axes after]))"""
    x, shape = node.x, node.y.shape

    def around(tensor: Tensor, axis: int) -> Tensor:
        return b.reshape(tensor, 1, math.prod(tensor.shape[:axis]), tensor.shape[axis], -1)

    if node.op == "Slice":
        require(kept := slices_of(node), "its parameters are not constant")
        for axis, indices in enumerate(kept or ()):
            if indices != range(x.shape[axis]):
                x = b.reshape(
                    take(b, around(x, axis), 2, indices), *x.shape[:axis], -1, *x.shape[axis + 1 :]
                )
        return x
    if node.op == "MatMul":
        left, right = node.inputs
        alike = right.rank == 2 or (left.shape[:-2] == right.shape[:-2] and right.rank > 2)
        require(alike, "its operands are broadcast")
        operands = [t if t.rank == 2 else around(t, t.rank - 2) for t in (left, right)]
        return b.reshape(b.MatMul(*operands), *shape)
    require(not node.outputs[1:], "its mean or deviation is used")
    axis = node.attrs["axis"] % x.rank
    if node.op != "LayerNormalization" and axis < x.rank - 1:
        return b.reshape(b.copy(node, around(x, axis), axis=2)[0], *shape)
    rows = b.reshape(x, 1, 1, math.prod(shape[:axis]), -1)
    gains = [b.reshape(b.Expand(each, shape[axis:]), -1) for each in node.inputs[1:]]
    return b.reshape(b.copy(node, rows, *gains, axis=3)[0], *shape)
