"""Takes the mean off attention's keys and values, which costs no cycle.

int8 rounds most small weights to 0, so their sum falls short of 1, and a constant part of the
values turns that into an error. A constant part of the keys only widens the scores' range.
"""

from dataclasses import dataclass, field

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.channels import channel_axes, moved_labels

_REORDERING = (*RESHAPES, "Transpose")
_MOVES = (*_REORDERING, "Slice", "Split", "Gather")


def _is_move(node: Node) -> bool:
    is_fixed = all(each.absent or each.data is not None for each in node.inputs[1:])
    return node.kind in _MOVES and node.static and is_fixed


def _is_even_along(labels: np.ndarray, axis: int) -> bool:
    return bool((labels == labels.take([0], axis)).all())


def _rows(tensor: Tensor, axis: int) -> np.ndarray:
    """A number for each row along that axis."""
    shape = list(tensor.shape)
    shape[axis] = 1
    return np.broadcast_to(np.arange(np.prod(shape), dtype=np.int32).reshape(shape), tensor.shape)


def _sums_to_one(b: Builder, weights: Tensor, axis: int) -> bool:
    moves = []
    while (move := weights.made_by(*_REORDERING)) and _is_move(move):
        moves.append(move)
        weights = move.x
    if not (softmax := weights.made_by("Softmax")):
        return False
    rows = _rows(weights, softmax.attrs["axis"])
    for move in reversed(moves):
        (rows,) = moved_labels(b, move, rows)
    return rows.shape[axis] == weights.shape[softmax.attrs["axis"]] and _is_even_along(rows, axis)


def _way_to_softmax(b: Builder, scores: Tensor, axis: int) -> list[Tensor]:
    """The tensors ahead of one that ignores what is added to a whole row. Empty without that."""
    way, rows = [scores], _rows(scores, axis)
    while len(readers := way[-1].readers) == 1 and (node := readers[0]).static:
        if node.kind == "Softmax":
            return way if _is_even_along(rows, node.attrs["axis"]) else []
        if node.kind in _REORDERING and _is_move(node):
            (rows,) = moved_labels(b, node, rows)
        else:
            is_scaling = node.kind in ("Mul", "Div") and node.inputs[1].scalar is not None
            if not (is_scaling or node.kind == "Add") or node.y.shape != rows.shape:
                break
        way.append(node.y)
    return []


def _is_pointwise_layer(node: Node) -> bool:
    if node.kind != "Conv" or not node.static or node.y.dtype != FLOAT or not channel_axes(node):
        return False
    is_plain = node.attrs["group"] == 1 and not any(node.attrs.get("pads") or ())
    return is_plain and set(node.inputs[1].shape[2:]) == {1} and not node.tested


@dataclass
class _Projection:
    """Where an offset on a layer's channels goes. Labels say which channel each value is from."""

    b: Builder
    layer: Node
    attended: set[int] = field(default_factory=set)  # channels that are keys or values
    pinned: set[int] = field(default_factory=set)  # those that also go anywhere else
    shifted: list[Tensor] = field(default_factory=list)
    restorers: dict[Node, np.ndarray] = field(default_factory=dict)  # with each input's label

    def __post_init__(self) -> None:
        y = self.layer.y
        channels = np.arange(y.shape[1], dtype=np.int32).reshape(-1, *[1] * (y.rank - 2))
        self._follow(y, np.broadcast_to(channels, y.shape))

    @property
    def free(self) -> list[int]:
        return sorted(self.attended - self.pinned)

    def _follow(self, tensor: Tensor, labels: np.ndarray) -> None:
        self.shifted.append(tensor)
        for node in tensor.readers:
            if _is_move(node):
                for pair in zip(node.outputs, moved_labels(self.b, node, labels), strict=True):
                    self._follow(*pair)
            elif node.kind == "MatMul" and self._passes_attention(node, tensor, labels):
                self.attended.update(np.unique(labels).tolist())
            elif not (_is_pointwise_layer(node) and self._is_restored(node, labels)):
                self.pinned.update(np.unique(labels).tolist())

    def _is_restored(self, layer: Node, labels: np.ndarray) -> bool:
        by_channel = np.moveaxis(labels, 1, 0).reshape(labels.shape[1], -1)
        if not _is_even_along(by_channel, 1):
            return False
        self.restorers[layer] = by_channel[:, 0]
        return True

    def _passes_attention(self, product: Node, tensor: Tensor, labels: np.ndarray) -> bool:
        left, right = product.inputs
        if not product.static or left is right or min(left.rank, right.rank) < 2:
            return False
        other, summed, kept = (right, -1, -2) if tensor is left else (left, -2, -1)
        if _is_even_along(labels, summed) and _sums_to_one(self.b, other, kept):
            self._follow(product.y, np.broadcast_to(labels.take([0], summed), product.y.shape))
            return True
        way = _way_to_softmax(self.b, product.y, kept) if _is_even_along(labels, kept) else []
        self.shifted += way
        return bool(way)


def _projections(graph: Graph, evaluate: Evaluate) -> list[_Projection]:
    nodes, b = graph.nodes(), Builder(evaluate)
    operands = (tensor for node in nodes if node.kind == "MatMul" for tensor in node.inputs)
    makers = dict.fromkeys(tensor.behind(*_MOVES).producer for tensor in operands)
    found = (_Projection(b, each) for each in makers if each and _is_pointwise_layer(each))
    return [each for each in found if each.free]


def has_attention(graph: Graph, evaluate: Evaluate) -> bool:
    """That can be centred."""
    return bool(_projections(graph, evaluate))


def centred(graph: Graph, bench: Bench) -> Graph:
    """Softmax(q k') v W = Softmax(q (k - c)') (v - m) W + m W"""
    if not (projections := _projections(graph, bench.runtime.evaluate)):
        return graph
    rows = bench.values(graph, [each.layer.y for each in projections])
    means = [[y.swapaxes(0, 1).reshape(y.shape[1], -1).mean(axis=1) for y in row] for row in rows]
    copy, changes = Copy(graph, bench.runtime.evaluate), dict[Node, np.ndarray]()
    for projection, seen in zip(projections, zip(*means, strict=True), strict=True):
        offsets, mean = np.zeros(len(seen[0])), np.mean(seen, axis=0)
        offsets[projection.free] = np.where(np.isfinite(mean), mean, 0)[projection.free]
        copy.altered.update(projection.shifted)
        changes[projection.layer] = changes.get(projection.layer, 0) - offsets
        for layer, labels in projection.restorers.items():
            weight = layer.inputs[1].array.reshape(-1, len(labels))
            changes[layer] = changes.get(layer, 0) + weight @ offsets[labels]

    def change(node: Node) -> list[Tensor] | None:
        if node not in changes:
            return None
        bias = (node.inputs[2].array if node.input(2) else 0) + changes[node]
        return copy.same(node, copy[node.x], copy[node.inputs[1]], bias.astype(FLOAT))

    return copy.finish(change)
