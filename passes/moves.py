"""Reshapes and Transposes: fewer of them, and in sizes that build."""

import math

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div
from rknn_legalize.ir.operators import (
    RESHAPES,
    merged,
    permutation_of,
    slices_of,
)
from rknn_legalize.ir.window import window_attributes, window_of
from rknn_legalize.passes.blocks.maps import barrier, map_shape, pool_barrier
from rknn_legalize.passes.layout.routes import between_barriers, block_turns, matrix_turns
from rknn_legalize.passes.layout.steps import written
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target
from rknn_legalize.targets.transposes import (
    BATCH_TO_ROWS,
    UNTURNED_BATCH,
    reshape_fits,
    transpose_fits,
)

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


@rule("Gather", stage="simplify")
def gather_as_transpose(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x[j n + i] for all i and j = x in rows of n, transposed, as where Unfold cuts patches"""
    indices, axis, shape = node.data(1), node.attrs["axis"] % node.x.rank, node.x.shape
    if indices is None or indices.ndim != 2 or node.y.dtype.kind != "f":
        return None
    if not np.array_equal(indices.T.ravel(), np.arange(shape[axis])):
        return None
    rows = b.reshape(node.x, *shape[:axis], *indices.T.shape, *shape[axis + 1 :])
    return b.transpose(rows, *range(axis), axis + 1, axis, *range(axis + 2, rows.rank))


@rule("Slice", "Concat", "Split", "Pad", "Tile", stage="simplify")
def drop_whole_copy(node: Node, target: Target, b: Builder) -> Tensor | None:
    """A Slice, Concat, Split, Pad or Tile that neither adds nor removes anything is its input."""
    if node.outputs[1:] or node.x.shape != node.y.shape:
        return None
    if node.op == "Slice" and slices_of(node) != [range(size) for size in node.x.shape]:
        return None
    return node.x if node.op != "Pad" or node.inputs[1].scalar == 0 else None


@rule("Transpose", repairs="transpose.size optimizer.batch")
def transpose_as_matrices(node: Node, target: Target, b: Builder) -> Tensor:
    """Any Transpose is a few of [N, A, 1, B] to [N, B, 1, A], each between barriers."""
    y = node.x
    for turn in matrix_turns(*merged(node.x.shape, permutation_of(node))):
        batch, rows, _, columns = turn.view
        require(max(rows, columns) <= target.bound("tensor.channels"), "a matrix is too large")
        require(batch <= UNTURNED_BATCH, "the toolkit would fold the batch into another Transpose")
        if reshape_fits((1, batch, rows, columns), turn.view, target):
            y = written(b, y, between_barriers([turn]), turn.result)
        else:
            one = turn._replace(view=(1, rows, 1, columns))
            matrices = b.split(b.reshape(y, 1, batch, rows, columns), 1, [1] * batch)
            y = b.concat([written(b, x, between_barriers([one]), one.result) for x in matrices], 1)
    return b.reshape(y, *node.y.shape)


@rule("Transpose", repairs="optimizer.batch")
def transpose_by_steps(node: Node, target: Target, b: Builder) -> Tensor:
    """Any Transpose is a few of [N, A, B, C] to [N, B, A, C], each between barriers."""
    turns = block_turns(*merged(node.x.shape, permutation_of(node)))
    return written(b, node.x, between_barriers(turns), node.y.shape)


@rule("Transpose", repairs="transpose.size", ways=(0, 1, 2, 3))
def tile_transpose(node: Node, target: Target, b: Builder, axis: int) -> Tensor | None:
    """Transpose(x) = Concat of Transposes of slices of x, each between barriers"""
    perm, shape = permutation_of(node), list(node.x.shape)
    if axis >= len(shape):
        return None

    def fits(size: int) -> bool:
        return transpose_fits([*shape[:axis], size, *shape[axis + 1 :]], perm, target)

    sizes = (ceil_div(shape[axis], count) for count in range(2, min(shape[axis], MAX_TILES) + 1))
    size = next((n for n in sizes if fits(n) and fits(shape[axis] % n or n)), None)
    require(size, "no tile is small enough")
    assert size
    moves_batch = tuple(perm) == BATCH_TO_ROWS  # the toolkit does so across any 1x1 Conv

    def parted(x: Tensor) -> Tensor:
        """The toolkit can turn a batch of rows for any Conv, and would merge the tiles again."""
        return pool_barrier(b, x) if moves_batch and x.shape[2] == 1 else x

    tiles = []
    for start in range(0, shape[axis], size):
        tile = parted(b.slice(node.x, axis, start, min(start + size, shape[axis])))
        tile = b.transpose(barrier(b, tile, firm=moves_batch), *perm)
        tiles.append(parted(barrier(b, tile, firm=moves_batch)))
    return b.concat(tiles, perm.index(axis))


@rule(
    *RESHAPES,
    repairs="optimizer.batch optimizer.reshape transpose.size",
    ways=("row", "rows", "channels", "signal"),
)
def reshape_by_detour(node: Node, target: Target, b: Builder, way: str) -> Tensor:
    """Reshape(x) = Reshape(1 Reshape(x)), by way of a shape that is a Transpose of neither"""
    batched = max(map_shape(node.x.shape), map_shape(node.y.shape))
    detour = {
        "row": (1, 1, 1, -1),
        "rows": (1, 1, -1, max(node.x.shape)),
        "channels": (1, -1, *batched[2:]),
        "signal": (batched[0], -1, 1, next((n for n in reversed(node.x.shape) if n > 1), 1)),
    }[way]
    require(node.x.size % math.prod(size for size in detour if size > 0) == 0, "no such shape")
    between = b.reshape(node.x, *detour)
    require(between.shape not in (node.x.shape, node.y.shape), "that is no detour")
    y = b.reshape(barrier(b, between, firm=True), *node.y.shape)
    is_turned = any(reader.kind == "Transpose" for reader in node.y.readers)
    return barrier(b, y, firm=True) if is_turned else y  # or the toolkit merges the two


@rule("Reshape", repairs="optimizer.pattern")
def reshape_through_batch(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Reshape(x, [N, C, H, W]) = Reshape(1 Reshape(x, [N C, 1, H, W]))"""
    if node.y.rank != 4 or node.y.shape[1] == 1:
        return None
    planes = barrier(b, b.reshape(node.x, -1, 1, *node.y.shape[2:]), firm=True)
    return b.reshape(planes, *node.y.shape)


@rule("Conv", repairs="optimizer.batch")
def lay_columns_flat(node: Node, target: Target, b: Builder) -> Tensor | None:
    """conv(x, w) on maps of width 1 = conv(x', w') on maps of height 1"""
    if node.x.shape[3:] != (1,):
        return None
    x, weight = (b.transpose(each, 0, 1, 3, 2) for each in node.inputs[:2])
    attrs = window_attributes(window_of(node).axes[::-1])
    y = b.copy(node, x, weight, auto_pad="NOTSET", **attrs)[0]
    return b.transpose(y, 0, 1, 3, 2)
