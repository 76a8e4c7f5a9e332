"""A detector's tail for one anchor alone, so that the host decodes only those that score."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.builder import Builder, Declined, require
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import (
    ELEMENTWISE,
    MOVES,
    RESHAPES,
    permutation_of,
    reduced_axes,
    slices_of,
)

NO_GATE = -1


class Anchors(NamedTuple):
    """Where they lie in one tensor, which may have those of other levels too."""

    tensor: Tensor
    total: int
    stride: int  # in the flattened tensor
    first: int  # of this level

    @property
    def axes(self) -> range:
        shape = self.tensor.shape
        tails = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
        require({self.stride, self.total * self.stride} <= set(tails), "the anchors have no axis")
        start = len(tails) - 1 - tails[::-1].index(self.total * self.stride)
        return range(start, tails.index(self.stride, start))

    @property
    def column_shape(self) -> list[int]:
        return [1 if axis in self.axes else size for axis, size in enumerate(self.tensor.shape)]

    @property
    def places(self) -> np.ndarray:
        """Of the first anchor's values, in the flattened tensor."""
        numbered = np.arange(self.tensor.size).reshape(-1, self.total, self.stride)
        return numbered[:, self.first].ravel()

    def on(self, tensor: Tensor, stop: int) -> "Anchors":
        """In another tensor, whose axes from `stop` on lie within an anchor."""
        return self._replace(tensor=tensor, stride=math.prod(tensor.shape[stop:]))


@dataclass(frozen=True)
class Level:
    """Anchors that are decoded alike."""

    cells: int
    ports: list[Anchors]  # what it reads of the chip's outputs
    graph: Graph  # from a column of each port, and the number of the cell, to the output's column


def _working_axes(node: Node) -> list[int]:
    match node.kind:
        case "Softmax" | "Concat" | "Split":
            return [node.attrs["axis"] % node.x.rank]
        case "Slice":
            kept = zip(slices_of(node) or (), node.x.shape, strict=False)
            return [axis for axis, (run, size) in enumerate(kept) if run != range(size)]
        case "Conv" if (
            math.prod(node.inputs[1].shape[2:]) == 1 and node.x.shape[2:] == node.y.shape[2:]
        ):
            return [1]
        case kind if kind.startswith("Reduce") and node.x.rank == node.y.rank:
            return reduced_axes(node) or []
    raise Declined(f"{node.op} is not known to work on each anchor alone")


@dataclass
class _Column:
    b: Builder
    cells: int  # it shrinks at each Concat of levels
    cell: Tensor = field(default_factory=lambda: Tensor(np.dtype("int64"), (1,)))
    ports: list[Anchors] = field(default_factory=list)
    known: dict[Anchors, Tensor] = field(default_factory=dict)

    def __getitem__(self, at: Anchors) -> Tensor:
        if at not in self.known:
            self.cells = min(self.cells, at.total - at.first)
            self.known[at] = self.b.reshape(self._made(at), *at.column_shape)
        return self.known[at]

    def _made(self, at: Anchors) -> Tensor:
        b, node = self.b, at.tensor.producer
        if at.tensor.data is not None:
            table = at.tensor.data.reshape(-1, at.total, at.stride)[:, at.first :][:, : self.cells]
            is_uniform = (table == table[:, :1]).all()
            return (
                Tensor.constant(table[:, :1]) if is_uniform else b.Gather(table, self.cell, axis=1)
            )
        if not node:
            self.ports.append(at)
            return Tensor(FLOAT, at.column_shape)
        if node.kind in (*RESHAPES, "Identity"):
            return self[at._replace(tensor=node.x)]
        if node.kind == "Transpose":
            before = [permutation_of(node)[axis] for axis in at.axes]
            require(before and (np.diff(before) == 1).all(), "it reorders the anchors")
            return b.copy(node, self[at.on(node.x, before[-1] + 1)])[0]
        if node.kind in ELEMENTWISE:
            return b.copy(node, *(self._operand(x, at) for x in node.inputs))[0]
        if set(working := _working_axes(node)).isdisjoint(at.axes):
            parts = node.inputs if node.kind == "Concat" else [node.x]
            results = b.copy(node, *(self[at.on(x, at.axes.stop)] for x in parts))
            return results[node.outputs.index(at.tensor)]
        require(node.kind == "Concat" and working == list(at.axes), "it mixes the anchors")
        first = at.first
        for part in node.inputs:
            if first < (count := part.shape[working[0]]):
                break
            first -= count
        return self[Anchors(part, count, at.stride, first)]

    def _operand(self, x: Tensor, at: Anchors) -> Tensor:
        shape = x.shape_at_rank(at.tensor.rank)
        if x.absent or (x.data is not None and all(shape[axis] == 1 for axis in at.axes)):
            return x
        return self[at.on(x, at.axes.stop - (at.tensor.rank - x.rank))]


def levels_of(output: Tensor, evaluate: Evaluate) -> list[Level]:
    """For an output [1, values, anchors]. Raises Declined."""
    levels, first, count = [], 0, output.shape[-1]
    while first < count:
        at = Anchors(output, count, 1, first)
        (survey := _Column(Builder(evaluate), count))[at]
        result = (column := _Column(Builder(evaluate), survey.cells))[at]
        inputs = [column.known[port].behind(*RESHAPES) for port in column.ports]
        for number, tensor in enumerate((*inputs, column.cell)):
            tensor.name = f"in{number}"
        levels.append(
            Level(column.cells, column.ports, Graph([*inputs, column.cell], [result], ["out"]))
        )
        first += column.cells
    return levels


def _rising(node: Node, sources: list[np.ndarray]) -> np.ndarray | None:
    """The same sources, where the result rises with its one computed operand."""
    computed = [index for index, x in enumerate(node.inputs) if x.data is None]
    if node.kind == "Sigmoid":
        return sources[0]
    if len(computed) != 1 or (node.kind in ("Sub", "Div") and computed != [0]):
        return None
    if node.kind in ("Add", "Sub"):
        return sources[computed[0]]
    factor = node.inputs[1 - computed[0]].data if node.kind in ("Mul", "Div") else None
    return None if factor is None else np.where(factor > 0, sources[computed[0]], NO_GATE)


def gates_of(level: Level, evaluate: Evaluate) -> np.ndarray:
    """For each value of the result: the one among the ports' values that it rises with."""
    b, sources, start = Builder(evaluate), dict[Tensor, np.ndarray](), 0
    for x in level.graph.inputs[:-1]:
        sources[x] = np.arange(start, start := start + x.size).reshape(x.shape)
    for node in level.graph.nodes():
        given = [sources.get(x, np.full(x.shape, NO_GATE)) for x in node.inputs]
        if node.kind == "Concat" or (node.kind in MOVES and node.x in sources):
            moved = b.copy(node, *(given if node.kind == "Concat" else given[:1]))
            sources.update(zip(node.outputs, (each.array for each in moved), strict=True))
        elif (same := _rising(node, given)) is not None:
            sources[node.y] = np.broadcast_to(same, node.y.shape)
    (result,) = level.graph.outputs
    return sources.get(result, np.full(result.shape, NO_GATE)).ravel()
