"""Room for tensors whose length depends on the data: the most that they can have.

The graph is traced with each selection at its most, and at a few small counts. An axis that differs
between the traces gets a variable in C, and its greatest length in memory.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from itertools import count, repeat

import numpy as np

from rknn_legalize.errors import ModelError, UsageError
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES

SELECTIONS = ("NonZero", "NonMaxSuppression")
# These work out the lengths of their results. Any other takes them from its operands.
MEASURING = (*SELECTIONS, *RESHAPES, *"TopK Slice Pad Concat Range Expand ConstantOfShape".split())


class NoKernel(UsageError):
    """The model has an operator that is not written as C here."""


class Length(int):
    """As a number it is the most, and as text the C variable that holds it."""

    name: str
    traced: tuple[int, ...]
    owner: Node  # whose kernel sets it

    @classmethod
    def of(cls, name: str, traced: tuple[int, ...], owner: Node) -> Length:
        grows_with_the_rows = traced[0] == max(traced)
        length = cls(traced[0] if grows_with_the_rows else sum(traced))
        length.name, length.traced, length.owner = name, traced, owner
        return length

    def __format__(self, spec: str) -> str:
        return self.name


def lengths_in(shape: Sequence[int]) -> list[Length]:
    return [size for size in shape if isinstance(size, Length)]


def _selected(node: Node, operands: list[Tensor], rows: int | None) -> Tensor:
    if node.kind == "NonZero":
        return Tensor(
            np.dtype("int64"), (operands[0].rank, operands[0].size if rows is None else rows)
        )
    *lists, boxes = operands[1].shape
    most = operands[2].scalar if node.input(2) else 0
    for_each = boxes if most is None else min(boxes, int(most))
    return Tensor(np.dtype("int64"), (math.prod(lists) * for_each if rows is None else rows, 3))


def _traced(graph: Graph, counts: Iterator[int | None], evaluate: Evaluate) -> dict[Tensor, Tensor]:
    b, known = Builder(evaluate), dict[Tensor, Tensor]()
    for node in (
        node for node in graph.nodes() if not node.static or known.keys() & set(node.inputs)
    ):
        operands = [known.get(x) or _unlinked(x) for x in node.inputs]
        if node.kind in SELECTIONS:
            results = [_selected(node, operands, next(counts))]
        else:
            results = b.copy(node, *operands)
        if not all(each.static for each in results):
            raise NoKernel(f'there is no bound on the size of {node.op} "{node.origin}"')
        known.update(zip(node.outputs, results, strict=True))
    return known


def _unlinked(tensor: Tensor) -> Tensor:
    if tensor.absent:
        return Tensor.omitted()
    return tensor.twin() if tensor.data is None else Tensor.constant(tensor.data)


def _is_constant(twins: list[Tensor]) -> bool:
    return all(e.data is not None and np.array_equal(e.data, twins[0].array) for e in twins)


def bound(graph: Graph, evaluate: Evaluate) -> list[Length]:
    """Gives each of the graph's tensors a shape, and returns the lengths that vary."""
    if all(node.static for node in graph.nodes()):
        return []
    try:
        # Not at 1, which would be broadcast.
        traces = [_traced(graph, each, evaluate) for each in (repeat(None), repeat(2), count(3))]
    except (ModelError, IndexError) as error:
        raise NoKernel(f"the lengths that depend on the data have no bound: {error}") from None
    with contextlib.suppress(ModelError, IndexError, NoKernel):  # some graphs need a row
        traces.append(_traced(graph, repeat(0), evaluate))
    made: list[Length] = []

    def length(node: Node, traced: tuple[int, ...]) -> int:
        if len(set(traced)) == 1:
            return traced[0]
        given = (each for x in (*node.inputs, *node.outputs) for each in lengths_in(x.shape))
        same = next((each for each in given if each.traced == traced), None)
        if same is not None and node.kind not in SELECTIONS:
            return same
        if node.kind not in MEASURING:
            raise NoKernel(f'there is no C for {node.op} "{node.origin}" on rows that vary')
        made.append(Length.of(f"n{len(made)}", traced, node))
        return made[-1]

    for node in graph.nodes():
        for y in (each for each in node.outputs if each in traces[0]):
            twins = [trace[y] for trace in traces]
            if len({each.rank for each in twins}) > 1:
                raise NoKernel(f'the axes of {node.op} "{node.origin}" depend on the data')
            sizes = zip(*(each.shape for each in twins), strict=True)
            y.shape = tuple(length(node, traced) for traced in sizes)
            y.dtype, y.static, y.partial_type = twins[0].dtype, True, None
            if _is_constant(twins) and len(node.outputs) == 1:
                y.data = twins[0].data
                y.inputs.clear()
    return made
