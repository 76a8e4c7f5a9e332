"""How nodes are made: typed as they are added, and folded if their inputs are constant."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.folding import Evaluate, fold
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import RESHAPES, defaults_of, infer, permutation_of

MAX_ELEMENTS = 1 << 31
MAX_NEW_NODES = 20_000  # for one replacement


class Declined(Exception):
    """A rule cannot rewrite this node. The message says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


class Builder:
    """`b.Relu(x)` adds a node. Arrays, lists and numbers become constants; None is left out."""

    def __init__(self, evaluate: Evaluate, origin: str = "", budget: int = MAX_NEW_NODES) -> None:
        self.evaluate, self.origin, self.budget = evaluate, origin, budget
        self.nodes: list[Node] = []

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[0].isupper():
            raise AttributeError(op)
        return functools.partial(self.op, op)

    def op(self, op: str, *operands: Any, **attrs: Any) -> Tensor:
        return self.add(op, operands, attrs)[0]

    def add(
        self,
        op: str,
        operands: Sequence[Any],
        attrs: dict[str, Any],
        count: int = 1,
        domain: str = "",
    ) -> list[Tensor]:
        if len(self.nodes) >= self.budget:
            raise Declined(f"the replacement would have more than {self.budget} nodes")
        inputs = _tensors(operands)
        node = Node(op, inputs, attrs if domain else defaults_of(op) | attrs, domain, self.origin)
        results = infer(node, count)
        for result in results:
            if result.size > MAX_ELEMENTS:
                raise ModelError(
                    f'{op} "{self.origin}" gives a tensor of shape {list(result.shape)}, '
                    f"and the limit is {MAX_ELEMENTS} elements"
                )
        if (values := fold(node, results, self.evaluate)) is not None:
            node.inputs.clear()
            return [Tensor.constant(value) for value in values]
        node.outputs.extend(results)
        self.nodes.append(node)
        return results

    def copy(self, node: Node, *operands: Any, **attrs: Any) -> list[Tensor]:
        """The same operation, with its first inputs and some attributes replaced."""
        inputs = [*operands, *node.inputs[len(operands) :]]
        results = self.add(node.op, inputs, node.attrs | attrs, len(node.outputs), node.domain)
        if copied := results[0].producer:
            copied.captured, copied.source = node.captured, node.source
            copied.name, copied.origin = node.name, node.origin
        return results

    def inline(self, graph: Graph, actual: Sequence[Tensor], owner: Node) -> list[Tensor]:
        """A copy of one of `owner`'s subgraphs, applied to `actual`."""
        outer = owner.inputs[len(owner.inputs) - len(graph.captures) :]
        values = dict(zip([*graph.inputs, *graph.captures], [*actual, *outer], strict=True))
        for node in graph.nodes():
            results = self.copy(node, *(values.get(tensor, tensor) for tensor in node.inputs))
            values.update(zip(node.outputs, results, strict=True))
        return [values.get(tensor, tensor) for tensor in graph.outputs]

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        if -1 in shape:
            shape = tuple(x.size // -int(np.prod(shape)) if size < 0 else size for size in shape)
        assert math.prod(shape) == x.size, f"{x.shape} cannot become {shape}"
        while x.shape != shape and (earlier := x.made_by(*RESHAPES)):
            x = earlier.x
        return x if x.shape == shape else self.Reshape(x, np.array(shape, np.int64))

    def transpose(self, x: Tensor, *perm: int) -> Tensor:
        if list(perm) == sorted(perm):
            return x
        if earlier := x.made_by("Transpose"):
            return self.transpose(earlier.x, *(permutation_of(earlier)[axis] for axis in perm))
        moved = [axis for axis in perm if x.shape[axis] > 1]
        if moved == sorted(moved):
            return self.reshape(x, *(x.shape[axis] for axis in perm))
        return self.Transpose(x, perm=list(perm))

    def slice(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return x if (start, stop) == (0, x.shape[axis]) else self.Slice(x, [start], [stop], [axis])

    def split(self, x: Tensor, axis: int, sizes: Sequence[int]) -> list[Tensor]:
        return self.add("Split", [x, sizes], {"axis": axis}, len(sizes)) if sizes[1:] else [x]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.Concat(*parts, axis=axis) if parts[1:] else parts[0]

    def pad(self, x: Tensor, pads: Sequence[tuple[int, int]], value: float = 0.0) -> Tensor:
        """Pads the last axes. Negative amounts crop, in a Slice."""
        pads = [(0, 0)] * (x.rank - len(pads)) + list(pads)
        if cropped := [axis for axis, pair in enumerate(pads) if min(pair) < 0]:
            starts = [max(-pads[axis][0], 0) for axis in cropped]
            ends = [x.shape[axis] + min(pads[axis][1], 0) for axis in cropped]
            if any(start >= end for start, end in zip(starts, ends, strict=True)):
                raise Declined("nothing of the input would be left")
            x = self.Slice(x, starts, ends, cropped)
        amounts = [max(pair[side], 0) for side in (0, 1) for pair in pads]
        return self.Pad(x, amounts, np.array(value, x.dtype)) if any(amounts) else x

    def reduce(self, op: str, terms: Sequence[Tensor]) -> Tensor:
        """A balanced tree, in which int8 rounds each term fewer times than in a chain."""
        if len(terms) == 1:
            return terms[0]
        half = len(terms) // 2
        return self.op(op, self.reduce(op, terms[:half]), self.reduce(op, terms[half:]))


def _tensors(operands: Sequence[Any]) -> list[Tensor]:
    """Real constants take the type of the first real tensor, so that rules need not say it."""
    typed = (x.dtype for x in operands if isinstance(x, Tensor) and x.dtype is not None)
    real = next((dtype for dtype in typed if dtype.kind == "f"), FLOAT)
    tensors = []
    for operand in operands:
        if operand is None:
            operand = Tensor.omitted()
        elif not isinstance(operand, Tensor):
            array = np.asarray(operand)
            operand = Tensor.constant(array.astype(real) if array.dtype == float else array)
        tensors.append(operand)
    while tensors and tensors[-1].absent:
        tensors.pop()
    return tensors
