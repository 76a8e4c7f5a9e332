"""Rewrites that no limit asks for. A search tries them where the compiler fails."""

import math

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import BINARY, UNARY
from rknn_legalize.ir.window import WINDOW_OPS
from rknn_legalize.passes.blocks.maps import barrier, map_shape, pool_barrier
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

BARRIERS = ("plain", "firm", "pool")


def _behind_barrier(b: Builder, x: Tensor, kind: str) -> Tensor:
    if x.absent or x.data is not None or x.dtype != FLOAT:
        return x
    if kind == "pool":
        return b.reshape(pool_barrier(b, b.reshape(x, *map_shape(x.shape))), *x.shape)
    return barrier(b, x, firm=kind == "firm")


@rule(stage="remedy", ways=BARRIERS)
def shield_inputs(node: Node, target: Target, b: Builder, kind: str) -> list[Tensor] | None:
    """f(x, y) = f(1 x, 1 y), so that the toolkit merges f with nothing before it"""
    barriers = {x: _behind_barrier(b, x, kind) for x in node.inputs}
    return b.copy(node, *(barriers[x] for x in node.inputs)) if b.nodes else None


@rule(stage="remedy", ways=BARRIERS)
def shield_outputs(node: Node, target: Target, b: Builder, kind: str) -> list[Tensor] | None:
    """f(x) = 1 f(x), so that the toolkit merges f with nothing after it"""
    results = [_behind_barrier(b, y, kind) for y in b.copy(node)]
    return results if b.nodes[1:] else None


@rule(*sorted(UNARY | BINARY), "PRelu", "Where", stage="remedy", ways=("map", "row", "column"))
def compute_in_layout(node: Node, target: Target, b: Builder, layout: str) -> Tensor:
    """f(x, y) = Reshape(f(x', y')), with every operand spread to one map, row or column"""
    size, shape = node.y.size, map_shape(node.y.shape)
    view = {
        "map": (1, math.prod(shape[:2]), *shape[2:]),
        "row": (1, 1, 1, size),
        "column": (1, size, 1, 1),
    }[layout]
    require(node.y.dtype == FLOAT, "the tensor is not float32")
    operands = []
    for x in node.inputs:
        if x.absent or (x.size == 1 and x.data is not None):
            operands.append(b.reshape(x) if x.rank else x)
        else:
            spread = x if x.size == size else b.Expand(x, node.y.shape)
            operands.append(_behind_barrier(b, b.reshape(spread, *view), "plain"))
    return b.reshape(barrier(b, b.copy(node, *operands)[0]), *node.y.shape)


@rule(stage="remedy", ways=(0, 1, 2, 3))
def split_in_two(node: Node, target: Target, b: Builder, axis: int) -> Tensor | None:
    """f(x) = Concat(f(first half of x), f(second half)), along an axis that f leaves alone"""
    if node.outputs[1:] or axis >= node.y.rank or (size := node.y.shape[axis]) < 2:
        return None
    elementwise = node.kind in UNARY | BINARY
    layer = node.kind in (
        *WINDOW_OPS,
        "GlobalAveragePool",
        "GlobalMaxPool",
        "InstanceNormalization",
    )
    if not elementwise and not (layer and axis == 0):
        return None

    def half(x: Tensor, start: int, stop: int) -> Tensor:
        own = axis - (node.y.rank - x.rank)
        spans = not x.absent and own >= 0 and x.shape[own] == size
        return _behind_barrier(b, b.slice(x, own, start, stop), "plain") if spans else x

    operands = node.inputs if elementwise else node.inputs[:1]
    halves = [
        b.copy(node, *(half(x, *cut) for x in operands))[0]
        for cut in ((0, size // 2), (size // 2, size))
    ]
    return b.concat([_behind_barrier(b, each, "plain") for each in halves], axis)
