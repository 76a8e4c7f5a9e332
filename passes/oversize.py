"""Tensors that are too wide, too high or too many."""

import math
from dataclasses import replace

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import even_parts, largest_divisor
from rknn_legalize.ir.operators import ELEMENTWISE, pads_of, slices_of
from rknn_legalize.ir.window import WINDOW_OPS, Axis, window_attributes, window_of
from rknn_legalize.legality.sizes import LAYERS, blocks_beside_sum, has_heads
from rknn_legalize.passes.blocks.maps import MAX_PIECES, MODERATE_WIDTH, barrier, over_channels
from rknn_legalize.passes.blocks.patterns import with_constant
from rknn_legalize.passes.layout import layouts
from rknn_legalize.passes.layout.steps import Cut, written
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, chips, traps
from rknn_legalize.targets.transposes import UNTURNED_BATCH

WIDTH = "tensor.width tensor.copy_width tensor.pool_width pool.width"
MAX_ROWS = 64  # that are turned one by one; each takes a layer


def _upright(b: Builder, x: Tensor, rank: int) -> Tensor:
    shape = (1,) * (rank - x.rank) + x.shape
    return b.transpose(b.reshape(x, *shape[:2], -1, shape[-1]), 0, 1, 3, 2)


def _can_stand(node: Node, target: Target) -> bool:
    rows = math.prod(node.y.shape[2:-1])
    return rows <= MAX_ROWS and not target.has_trap(traps.HIGH_MAP)


@rule(*LAYERS, repairs=WIDTH)
def stand_upright(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """f(x) = f'(x')', where ' swaps height and width: the height can be far larger"""
    rank = node.y.rank
    require(_can_stand(node, target), "it is high as well as wide, or would build too slowly")

    def moved(axis: int) -> int:
        return {rank - 1: 2, 2: 3}[axis % rank] if axis % rank > 1 and rank == 4 else axis % rank

    def turned(values: list, neutral: object) -> list:
        return [*values, neutral] if rank == 3 else [*values[:-2], values[-1], values[-2]]

    x = _upright(b, node.x, rank)
    if node.op in WINDOW_OPS:
        axes = list(window_of(node).axes)
        attrs = {"group": node.attrs["group"]} if "group" in node.attrs else {}
        attrs |= {k: v for k, v in node.attrs.items() if k in ("ceil_mode", "count_include_pad")}
        attrs |= window_attributes(tuple(turned(axes, Axis(1, transposed=axes[0].transposed))))
        require(not node.outputs[1:], "its indices are used")
        weights = [_upright(b, weight, rank) for weight in node.inputs[1:2]]
        results = [b.op(node.op, x, *weights, *node.inputs[2:], **attrs)]
    elif node.op == "Pad":
        require(pads := pads_of(node), "its amounts are not constant")
        results = [
            b.Pad(x, np.array(turned(pads or [], (0, 0))).T.ravel(), node.input(2), **node.attrs)
        ]
    elif node.op == "Slice":
        kept = slices_of(node)
        require(kept and all(each.step == 1 for each in kept), "it has steps")
        sizes = zip(turned(kept or [], range(1)), x.shape, strict=True)
        results = [b.pad(x, [(-each.start, each.stop - size) for each, size in sizes])]
    elif node.op in ("Split", "Concat"):
        parts = [x] if node.op == "Split" else [_upright(b, t, rank) for t in node.inputs]
        results = b.copy(node, *parts, axis=moved(node.attrs["axis"]))
    elif node.op in ("BatchNormalization", "Clip"):
        results = b.copy(node, x)
    else:
        results = b.copy(node, *(_upright(b, t, rank) if t.rank else t for t in node.inputs))
    pairs = zip(results, node.outputs, strict=True)
    return [b.reshape(b.transpose(new, 0, 1, 3, 2), *old.shape) for new, old in pairs]


@rule("Transpose", repairs="transpose.size")
def transpose_by_rows(node: Node, target: Target, b: Builder) -> Tensor | None:
    """A few long rows become columns by a Split and a Concat, with no Transpose."""
    if list(node.attrs.get("perm", ())) != [0, 1, 3, 2] or min(node.x.shape[2:]) > MAX_ROWS:
        return None
    n, c, h, w = node.x.shape
    cut = Cut((n, c, h * w, 1), h, layouts.HEIGHT) if h < w else Cut(node.x.shape, w, layouts.WIDTH)
    return written(b, node.x, [cut], node.y.shape)


@rule("Pad", repairs="tensor.height tensor.pool_width")
def pad_the_ends(node: Node, target: Target, b: Builder) -> Tensor:
    """Pad(x) = Concat of Pads of tiles of x"""
    pads, axis = pads_of(node), max(range(2, node.y.rank), key=node.y.shape.__getitem__)
    require(pads and node.attrs["mode"] == "constant", "it is not a constant Pad")
    assert pads
    limit = "tensor.pool_width" if axis == node.y.rank - 1 else "tensor.height"
    size, most = node.x.shape[axis], target.usual_bound(limit) - sum(pads[axis])
    require(most > 0, "its amounts are too large")
    cuts = even_parts(size, most)
    if size > 2 and not any(map(any, pads[:axis] + pads[axis + 1 :])):
        cuts = [(0, 1), (1, size - 1), (size - 1, size)]
    value, tiles = (fill := node.input(2)) and fill.scalar or 0, []
    for start, stop in cuts:
        before, after = pads[axis]
        own = before if start == 0 else 0, after if stop == size else 0
        tile = b.slice(node.x, axis, start, stop)
        tiles.append(b.pad(tile, [*pads[:axis], own, *pads[axis + 1 :]], value))
    return b.concat(tiles, axis)


@rule(*WINDOW_OPS, repairs=f"{WIDTH} tensor.height")
def tile_window(node: Node, target: Target, b: Builder) -> Tensor | None:
    """f(x) = Concat of f(tile of x with its halo)"""
    axes = window_of(node).axes
    position = max(range(len(axes)), key=lambda index: axes[index].size)
    axis, tiles = axes[position], []
    if axis.transposed or node.outputs[1:] or node.attrs.get("ceil_mode"):
        return None
    along_width = position == len(axes) - 1
    limits = WIDTH.split() if along_width else ["tensor.height"]
    limits = [limit for limit in limits if limit != "pool.width" or node.op != "Conv"]
    most = (min(map(target.usual_bound, limits)) - axis.span) // axis.stride
    require(0 < most < axis.out, "it cannot be cut into tiles")
    for start, stop in even_parts(axis.out, most):
        low = start * axis.stride - axis.before
        high = (stop - 1) * axis.stride + axis.span - axis.before
        x = barrier(b, b.slice(node.x, 2 + position, max(low, 0), min(high, axis.size)))
        own = replace(axis, before=max(-low, 0), after=max(high - axis.size, 0))
        attrs = window_attributes((*axes[:position], own, *axes[position + 1 :]))
        tiles.append(barrier(b, b.copy(node, x, auto_pad="NOTSET", **attrs)[0]))
    return b.concat(tiles, 2 + position)


@rule(
    *sorted(ELEMENTWISE - {"BatchNormalization"}),
    repairs="tensor.batch tensor.channels tensor.width",
)
def refold_elementwise(node: Node, target: Target, b: Builder) -> Tensor | None:
    """f(x) = Reshape(f(Reshape(x))), in a shape of moderate sizes"""
    if node.y.shape[-1] > target.bound("tensor.width") and _can_stand(node, target):
        return None  # upright, it joins its neighbours
    size, operands = node.y.size, []
    channels = largest_divisor(size, chips.CHANNEL_BLOCK)
    width = largest_divisor(size // channels, min(math.isqrt(size // channels), MODERATE_WIDTH))
    for tensor in node.inputs:
        if tensor.absent or tensor.size == 1:
            operands.append(tensor if not tensor.rank else b.reshape(tensor, 1))
            continue
        if tensor.data is not None:
            tensor = b.Expand(tensor, node.y.shape)
        require(tensor.size == size, "one of its operands is broadcast")
        folded = b.reshape(tensor, 1, channels, -1, width)
        operands.append(barrier(b, folded) if folded.made_by("Reshape") else folded)
    return b.reshape(barrier(b, b.copy(node, *operands)[0]), *node.y.shape)


def _deepest(product: Node, target: Target) -> int:
    deepest, block = target.bound("matmul.depth"), chips.CHANNEL_BLOCK
    if not has_heads(product):
        return deepest
    blocks = target.bound("matmul.head_depth") // blocks_beside_sum(product) // block
    return min(deepest, max(blocks, 1) * block)


def _apart(b: Builder, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A Slice of a factor, or the toolkit turns the whole on the CPU."""
    return over_channels(b, x, axis, lambda image: barrier(b, b.slice(image, 1, start, stop)))


@rule("MatMul", "Gemm", repairs="matmul")
def split_matmul(node: Node, target: Target, b: Builder) -> Tensor:
    """x [A B] = [x A, x B], and [x y] [A; B] = x A + y B"""
    x, matrix, attrs = node.x, node.inputs[1], node.attrs
    require(matrix.rank > 1, "its second operand is a vector")
    x = b.transpose(x, 1, 0) if attrs.get("transA") else x
    matrix = b.transpose(matrix, 1, 0) if attrs.get("transB") else matrix
    depth, columns = matrix.shape[-2:]
    steps = even_parts(depth, _deepest(node, target) if matrix.data is None else depth)
    alpha, bias = attrs.get("alpha", 1.0), node.input(2)
    bias = bias and b.Expand(b.Mul(bias, attrs["beta"]), np.array([columns]))
    parts = []
    for span in even_parts(columns, target.bound("matmul.columns")):
        block = b.slice(matrix, -1, *span)
        cut = _apart if steps[1:] and has_heads(node) else Builder.slice
        factors = [(cut(b, x, -1, *step), cut(b, block, -2, *step)) for step in steps]
        part = b.reduce("Add", [b.MatMul(*pair) for pair in factors])
        part = part if alpha == 1 else b.Mul(part, alpha)
        parts.append(b.Add(part, b.slice(bias, -1, *span)) if bias else part)
    if parts[1:]:  # or the toolkit joins them as channels, and transposes them all at once
        parts = [
            b.reshape(barrier(b, b.reshape(p, 1, -1, 1, p.shape[-1])), *p.shape) for p in parts
        ]
    return b.concat(parts, -1)


@rule("Add", stage="simplify")
def bias_wide_layer(node: Node, target: Target, b: Builder) -> Tensor | None:
    """x W + c = Gemm(x, W, c), where W must be split, so that c is split with it"""
    if not (pair := with_constant(node)) or not (layer := pair[0].only_from("MatMul")):
        return None
    if layer.x.rank != 2 or layer.inputs[1].rank != 2:
        return None
    is_wide = node.y.shape[1] > target.bound("matmul.columns")
    return b.Gemm(*layer.inputs, pair[1]) if is_wide else None


@rule("Conv", repairs="matmul.columns tensor.channels")
def split_filters(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x, [A; B]) = Concat(conv(x, A), conv(x, B))"""
    group, filters = node.attrs["group"], node.y.shape[1]
    most = min(map(target.usual_bound, ("matmul.columns", "tensor.channels")))
    require(group == 1 or group == filters == node.x.shape[1], "it is neither dense nor depthwise")
    parts = []
    for start, stop in even_parts(filters, most):
        x = node.x if group == 1 else b.slice(node.x, 1, start, stop)
        weights = [b.slice(each, 0, start, stop) for each in node.inputs[1:]]
        parts += b.copy(node, x, *weights, group=min(group, stop - start))
    return b.concat(parts, 1)


@rule("Conv", repairs="optimizer.batch")
def split_batch(node: Node, target: Target, b: Builder) -> Tensor:
    """conv(x) = Concat of conv(a few items of x)"""
    sizes = [stop - start for start, stop in even_parts(node.x.shape[0], UNTURNED_BATCH)]
    require(len(sizes) <= MAX_PIECES, "there would be too many layers")
    return b.concat([b.copy(node, part)[0] for part in b.split(node.x, 0, sizes)], 0)
