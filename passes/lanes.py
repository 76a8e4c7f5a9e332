"""Narrow recurrent layers that run side by side, as one: unrolled, each step is then there once."""

from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor, ancestors
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target, chips
from rknn_legalize.targets.forms import form_of, placement_of

_PARTINGS = ("Transpose", "Slice", "Split", *RESHAPES)
_STATES = (5, 6)  # the inputs that hold the first h and c


class Lane(NamedTuple):
    """One direction of one layer."""

    node: Node
    direction: int

    def in_its_order(self, b: Builder, steps: Tensor) -> Tensor:
        is_backward = self.direction == 1 or self.node.attrs["direction"] == "reverse"
        return b.Gather(steps, np.arange(steps.shape[0])[::-1]) if is_backward else steps

    def by_gate(self, index: int) -> np.ndarray:
        """W, R or B, as [gates, hidden, columns]."""
        _, rows, hidden = self.node.inputs[2].shape
        values = self.node.data(index)
        own = np.zeros(2 * rows, "f") if values is None else values[self.direction]
        return own.reshape(len(own) // hidden, hidden, -1)

    def state(self, b: Builder, index: int) -> Tensor:
        if state := self.node.input(index):
            return b.slice(state, 0, self.direction, self.direction + 1)
        return Tensor.constant(np.zeros((1, *self.node.y.shape[2:]), "f"))


def _signature(node: Node) -> object:
    """What layers must share to run as one; None for a layer that has anything rare."""
    has_weights = all(not node.input(i) or node.data(i) is not None for i in (1, 2, 3))
    is_plain = form_of(node) == node.op and "activations" not in node.attrs and not node.input(4)
    if not node.static or not has_weights or not is_plain:
        return None
    return node.op, node.x.shape[:2], node.y.shape[2:], node.attrs.get("linear_before_reset")


def _beside(node: Node) -> list[Node]:
    """The layers that read parts of the same tensor as this one, itself first."""
    found, pending = [node], [node.x.behind(*_PARTINGS)]
    while pending:
        for reader in pending.pop().readers:
            if reader.kind in _PARTINGS:
                pending += reader.outputs
            elif reader.kind == node.kind and reader not in found:
                found += [reader] if _signature(reader) == _signature(node) else []
    earlier = set(ancestors(x for each in found for x in each.inputs))
    return found if earlier.isdisjoint(found) else [node]


def _diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    """Gate by gate, each lane's rows see its own columns alone."""
    edges = np.cumsum([0, *(block.shape[2] for block in blocks)])
    rows = [
        np.pad(block, ((0, 0), (0, 0), (start, edges[-1] - stop)))
        for block, start, stop in zip(blocks, edges, edges[1:], strict=False)
    ]
    return np.concatenate(rows, 1).reshape(1, -1, edges[-1])


@rule("LSTM", "GRU", stage="simplify")
def join_lanes(node: Node, target: Target, b: Builder) -> dict[Tensor, Tensor] | None:
    """[f(x, W), f(y, V)] = f([x y], diag(W, V)), where a backward layer has its steps reversed"""
    if not _signature(node) or node.x.shape[0] == 1 or placement_of(node, target) != "none":
        return None
    layers, hidden = _beside(node), node.y.shape[3]
    lanes = [Lane(each, direction) for each in layers for direction in range(each.y.shape[1])]
    # Within one block of channels, the zeros cost nothing.
    if len(lanes) == 1 or len(lanes) * hidden > chips.CHANNEL_BLOCK:
        return None
    x = b.concat([lane.in_its_order(b, lane.node.x) for lane in lanes], 2)
    weights = [_diagonal([lane.by_gate(index) for lane in lanes]) for index in (1, 2)]
    bias = np.concatenate([lane.by_gate(3) for lane in lanes], 1).reshape(1, -1)
    kinds = _STATES if node.op == "LSTM" else _STATES[:1]
    states = [b.concat([lane.state(b, index) for lane in lanes], 2) for index in kinds]
    attrs = node.attrs | {"direction": "forward", "hidden_size": len(lanes) * hidden}
    joined = b.add(node.op, [x, *weights, bias, None, *states], attrs, 1 + len(states))

    def result(lane: Lane, index: int) -> Tensor:
        start = lanes.index(lane) * hidden
        part = b.slice(joined[index], -1, start, start + hidden)
        return part if index else lane.in_its_order(b, part)

    return {
        y: b.concat([result(lane, index) for lane in lanes if lane.node is each], -3)
        for each in layers
        for index, y in enumerate(each.outputs)
        if y.readers
    }
