"""Finds the channels that can be scaled without changing the result.

A layer with weights gives each of its channels a label. Labels travel through what commutes with a
positive factor, and those that are added together become one. A label that reaches anything else,
or an output, is pinned: it becomes label 0, whose factor is 1.
A port that the host can scale is free.
"""

from collections.abc import Collection

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, pads_of, reduced_axes
from rknn_legalize.ir.window import CONVOLUTIONS

GATES = ("HardSwish", "Swish")  # x g(x), of which x can be scaled if g gets it back
_HOMOGENEOUS = frozenset("Relu LeakyRelu PRelu Neg Abs".split())
_SPATIAL = frozenset("MaxPool AveragePool GlobalAveragePool GlobalMaxPool Resize Pad".split())
_MOVES = frozenset((*RESHAPES, "Transpose", "Slice", "Split", "Gather", "DepthToSpace"))


def _compact(labels: np.ndarray) -> np.ndarray:
    """With size 1 on each axis along which they do not vary."""
    for axis in range(labels.ndim):
        first = labels.take([0], axis)
        labels = first if labels.shape[axis] > 1 and (labels == first).all() else labels
    return labels


def moved_labels(b: Builder, move: Node, labels: np.ndarray) -> list[np.ndarray]:
    """What it makes of them in place of its input."""
    rest = (Tensor.omitted() if t.absent else Tensor.constant(t.array) for t in move.inputs[1:])
    numbered = labels.astype("f" if move.kind == "DepthToSpace" else np.int32)
    return [each.array.astype(np.int32) for each in b.copy(move, numbered, *rest)]


def channel_axes(layer: Node) -> tuple[int, int] | None:
    """The axes of its input's and its result's channels, if it is a layer with constant weights."""
    if not layer.inputs[1:] or layer.x.data is not None:
        return None
    if not all(tensor.absent or tensor.data is not None for tensor in layer.inputs[1:]):
        return None
    if layer.kind in CONVOLUTIONS:
        return 1, 1
    plain = (
        layer.kind in ("MatMul", "Gemm")
        and layer.inputs[1].rank == 2
        and not layer.attrs.get("transA")
    )
    return (layer.x.rank - 1, layer.y.rank - 1) if plain else None


def _channel_axis_of_input(tensor: Tensor) -> int:
    for reader in tensor.ahead(*_HOMOGENEOUS).readers:
        if axes := channel_axes(reader):
            return axes[0]
    return 1 if tensor.rank == 4 else tensor.rank - 1


class Channels:
    def __init__(
        self, graph: Graph, evaluate: Evaluate, gates: tuple[str, ...], free: Collection[Tensor]
    ) -> None:
        self.b, self.gates = Builder(evaluate), gates
        self._parents = [0]
        self._labels: dict[Tensor, np.ndarray] = {}
        self.squares: set[Tensor] = set()  # x x, which holds the square of x's factor
        for tensor in graph.inputs:
            if tensor in free:
                self._label(tensor, _channel_axis_of_input(tensor))
        for node in graph.nodes():
            real = node.static and all(t.dtype == FLOAT and t.size for t in node.outputs)
            if not (real and not node.tested and self._passes(node)):
                self._pin(*node.inputs)
        self._pin(*(t for t in graph.outputs if t not in free or t in self.squares))
        roots = np.array([self._root(label) for label in range(len(self._parents))])
        self.count = len(roots)
        resolved = {tensor: roots[labels] for tensor, labels in self._labels.items()}
        self.labels = {tensor: labels for tensor, labels in resolved.items() if labels.any()}

    def _label(self, tensor: Tensor, axis: int) -> None:
        first, count = len(self._parents), tensor.shape[axis]
        self._parents += range(first, first + count)
        shape = [count if each == axis else 1 for each in range(tensor.rank)]
        self._labels[tensor] = np.arange(first, first + count, dtype=np.int32).reshape(shape)

    def _root(self, label: int) -> int:
        while (parent := self._parents[label]) != label:
            self._parents[label] = label = self._parents[parent]
        return label

    def _of(self, tensor: Tensor) -> np.ndarray:
        return self._labels.get(tensor, np.zeros([1] * tensor.rank, np.int32))

    def _join(self, one: np.ndarray, other: np.ndarray) -> None:
        for pair in np.unique(np.stack(np.broadcast_arrays(one, other)).reshape(2, -1), axis=1).T:
            low, high = sorted(map(self._root, pair.tolist()))
            self._parents[high] = low

    def _pin(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if tensor in self._labels:
                self._join(self._labels[tensor], np.zeros((), np.int32))

    def _varies_only_along(self, tensor: Tensor, axes: set[int]) -> bool:
        return all(size == 1 or axis in axes for axis, size in enumerate(self._of(tensor).shape))

    def _passes(self, node: Node) -> bool:
        """Labels the node's results, if it can take its inputs scaled."""
        variables = [t for t in node.inputs if t.data is None and not t.absent]
        if axes := channel_axes(node):
            if not self._varies_only_along(node.x, {axes[0]}):
                self._pin(node.x)
            self._label(node.y, axes[1])
            return True
        if not any(tensor in self._labels for tensor in variables) or self.squares.intersection(
            variables
        ):
            return False
        if variables == [node.x] and self._keeps_labels(node):
            self._labels[node.y] = self._of(node.x)
        elif node.kind in (*_MOVES, "Concat") and (node.kind == "Concat" or variables == [node.x]):
            self._move(node)
        elif node.kind in ("Add", "Sub", "Max", "Min") and len(node.inputs) == 2:
            self._join(self._of(variables[0]), self._of(variables[-1]))
            self._give(node, max(variables, key=lambda tensor: tensor.size))
        elif node.kind == "Mul" or (node.kind == "Div" and variables == [node.x]):
            self._multiply(node, variables)
        elif (
            node.kind == "MatMul"
            and self._varies_only_along(node.inputs[1], {*range(node.y.rank)} - {node.y.rank - 2})
            and node.inputs[1].rank == node.y.rank
        ):
            self._pin(node.x)  # as the values of attention
            self._give(node, node.inputs[1])
        else:
            return False
        return True

    def _keeps_labels(self, node: Node) -> bool:
        if node.kind in ("ReduceMean", "ReduceSum", "ReduceMax") and node.attrs["keepdims"]:
            summed = reduced_axes(node) or ()
            return self._varies_only_along(node.x, {*range(node.x.rank)}.difference(summed))
        if node.kind == "Pad" and (
            not (pads := pads_of(node)) or any(pads[1]) or ((fill := node.input(2)) and fill.scalar)
        ):
            return False
        if node.kind in _SPATIAL or node.kind in self.gates:
            per_channel = (
                node.x.rank > 2 and node.x.shape[1] == node.y.shape[1] and not node.outputs[1:]
            )
            return per_channel and self._varies_only_along(node.x, {1})
        return node.kind in _HOMOGENEOUS

    def _give(self, node: Node, source: Tensor) -> None:
        labels = self._of(source)
        self._labels[node.y] = labels.reshape((1,) * (node.y.rank - labels.ndim) + labels.shape)

    def _move(self, node: Node) -> None:
        parts = node.inputs if node.kind == "Concat" else [node.x]
        spread = [np.broadcast_to(self._of(part), part.shape) for part in parts]
        if node.kind == "Concat":
            self._join_constants(node, spread)
            moved = [np.concatenate(spread, node.attrs["axis"])]
        else:
            moved = moved_labels(self.b, node, spread[0])
        self._labels.update(zip(node.outputs, map(_compact, moved), strict=True))

    def _join_constants(self, concat: Node, spread: list[np.ndarray]) -> None:
        """Parts that lie end to end share their channels, as a class token does with the rest."""
        axis = concat.attrs["axis"] % concat.y.rank
        variables = [self._of(part) for part in concat.inputs if part.data is None]
        if (
            all(each.shape[axis] == 1 for each in variables)
            and max(each.size for each in variables) > 1
        ):
            for each in variables:
                self._join(each, variables[0])
            spread[:] = [np.broadcast_to(variables[0], part.shape) for part in concat.inputs]

    def _multiply(self, node: Node, variables: list[Tensor]) -> None:
        def is_gate(tensor: Tensor) -> bool:
            return bool(tensor.made_by("Sigmoid", "HardSigmoid", "Clip", "Tanh", "Pow"))

        carrier = max(variables, key=lambda t: (t.size, not is_gate(t), t in self._labels))
        if len(variables) == 2 and variables[0] is variables[1]:
            self.squares.add(node.y)
        self._pin(*(each for each in variables if each is not carrier))
        self._give(node, carrier)
