"""Writes each layer on maps [N, C, H, W], in layouts that are chosen for a whole region."""

import functools

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor, ancestors
from rknn_legalize.passes.layout.assignment import Assignment, before
from rknn_legalize.passes.layout.layer import Layer, computed
from rknn_legalize.passes.layout.layouts import Layout, laid_out, plain
from rknn_legalize.passes.layout.recognition import is_move, layer_of
from rknn_legalize.passes.layout.routes import moved
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


def _region(seed: Node, target: Target) -> tuple[dict[Node, Layer], list[Node]]:
    """The layers and moves that hang together with this one. Any other node is a border."""
    layers: dict[Node, Layer] = {}
    moves: list[Node] = []
    seen, pending = {seed}, [seed]
    while pending:
        node = pending.pop()
        if is_move(node, target):
            moves.append(node)
        elif layer := layer_of(node, target):
            layers[node] = layer
        else:
            continue
        for x in computed([*node.inputs, *node.outputs]):
            neighbours = [n for n in dict.fromkeys((x.producer, *x.readers)) if n and n not in seen]
            seen.update(neighbours)
            pending += neighbours
    return layers, moves


def _members(seed: Node, target: Target) -> list[Node]:
    layers, moves = _region(seed, target)
    return [seed, *layers, *moves]


@rule(stage="layout", region=_members)
def lay_out(node: Node, target: Target, b: Builder) -> dict[Tensor, Tensor] | None:
    """f(moves(x)) = moves'(f'(map)), where f' is a known layer on a map, and moves cancel"""
    layers, moves = _region(node, target)
    members = [*layers, *moves]
    if not members:
        return None
    inside = set(members)
    borders = [x for each in members for x in each.inputs if x.producer not in inside]
    results = [y for each in members for y in each.outputs]
    ordered = ancestors(results, borders)
    exits = [y for n in ordered for y in n.outputs if not inside.issuperset(y.readers)]
    assignment = Assignment([layers[n] for n in ordered if n in layers], set(moves), exits, target)
    assignment.solve()
    maps: dict[Tensor, Tensor] = {}

    @functools.cache
    def fetch(x: Tensor, layout: Layout) -> Tensor:
        if x.data is not None:
            return Tensor.constant(laid_out(x.data, layout))
        if (move := x.producer) and move in assignment.moves:
            if earlier := before(move, layout):
                return fetch(move.x, earlier)
            return moved(b, fetch(x, plain(x.shape)), plain(x.shape), layout, target)
        return moved(b, maps.get(x, x), assignment.layout_of(x), layout, target)

    for layer in assignment.layers:
        arrangement, b.origin = assignment.chosen[layer], layer.node.origin
        operands = list(map(fetch, layer.operands, layer.layouts(arrangement)))
        maps.update(zip(layer.node.outputs, layer.write(b, arrangement, operands), strict=True))
    return {y: b.reshape(fetch(y, plain(y.shape)), *y.shape) for y in exits}
