"""What each port of a decoder is, by what the graph does with it. Its sizes are still symbolic."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx
from onnx import helper, numpy_helper

from rknn_legalize.decoders.decoder import Cache
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.protos import assign, given_names, needed_nodes, reads
from rknn_legalize.ir.operators import RESHAPES

_KEEP_AXES = frozenset(("Identity", "Cast", "Slice", "Concat"))
_MOVE_ROWS = _KEEP_AXES.union(RESHAPES, ("Transpose", "Gather", "Split"))
_CARRY_IDS = frozenset((*RESHAPES, "Identity", "Cast", "Slice", "Expand", "Tile", "Add"))
_CARRY_ANGLES = _CARRY_IDS | {"Mul", "Div", "MatMul", "Einsum", "Transpose", "Concat"}


def free_axes(value: onnx.ValueInfoProto) -> list[int]:
    dims = value.type.tensor_type.shape.dim
    return [axis for axis, dim in enumerate(dims) if dim.dim_value <= 0]


@dataclass
class Wiring:
    source: Source

    @cached_property
    def inputs(self) -> dict[str, onnx.ValueInfoProto]:
        return {value.name: value for value in self.source.model.graph.input}

    @cached_property
    def makers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.source.model.graph.node for name in node.output}

    @cached_property
    def readers(self) -> dict[str, list[onnx.NodeProto]]:
        found = defaultdict(list)
        for node in self.source.model.graph.node:
            for name in reads(node):
                found[name].append(node)
        return found

    def _back(self, name: str) -> list[onnx.NodeProto]:
        """The moves that lead here from a Concat's first part, the last one first."""
        path: list[onnx.NodeProto] = []
        while (node := self.makers.get(name)) and node.op_type in _MOVE_ROWS and node not in path:
            path.append(node)
            name = node.input[0]
        return path

    def _cache_behind(self, output: str) -> Cache | None:
        path = self._back(output)
        joins = [node for node in path if node.op_type == "Concat" and node.input[1:]]
        if not joins or not (value := self.inputs.get(path[-1].input[0])):
            return None
        free, rank = free_axes(value), len(value.type.tensor_type.shape.dim)
        if all(node.op_type in _KEEP_AXES for node in path):
            axes = [helper.get_node_attr_value(joins[-1], "axis") % max(rank, 1)]
        else:  # keys and values in one tensor, behind a batch and heads
            axes = [axis for axis in free if axis > 1][-1:]
        return Cache(value.name, output, axes[0]) if set(axes) & set(free) else None

    @cached_property
    def caches(self) -> list[Cache]:
        """Each output that is an input, with rows joined to it along a symbolic axis."""
        found = (self._cache_behind(value.name) for value in self.source.model.graph.output)
        return list(filter(None, found))

    def uses(self, name: str, through: Collection[str]) -> Iterator[tuple[onnx.NodeProto, str]]:
        pending, seen = [name], {name}
        while pending:
            for node in self.readers.get(current := pending.pop(), ()):
                yield node, current
                fresh = [y for y in node.output if node.op_type in through and y not in seen]
                seen.update(fresh)
                pending += fresh

    def _table_shape(self, name: str) -> tuple[int, ...]:
        while (node := self.makers.get(name)) and node.op_type in ("Identity", "Cast"):
            name = node.input[0]
        return self.source.weights[name].shape if name in self.source.weights else ()

    def lookups(self, name: str) -> list[tuple[int, onnx.NodeProto]]:
        """Of the input, in tables of weights, each with the table's size."""
        gathers = (n for n, read in self.uses(name, _CARRY_IDS) if n.op_type == "Gather")
        tables = ((self._table_shape(node.input[0]), node) for node in gathers)
        return [(math.prod(shape), node) for shape, node in tables if shape[1:]]

    def table_size(self, name: str) -> int:
        return max((size for size, _ in self.lookups(name)), default=0)

    def is_position(self, name: str, token: str | None) -> bool:
        """It turns into angles, or picks a row of a smaller table that is added to the token's."""
        if any(node.op_type in ("Sin", "Cos") for node, _ in self.uses(name, _CARRY_ANGLES)):
            return True
        if not token or not 0 < self.table_size(name) < self.table_size(token):
            return False

        def sums(ids: str) -> set[str]:
            rows = (node.output[0] for _, node in self.lookups(ids))
            uses = (use for row in rows for use in self.uses(row, (*RESHAPES, "Cast", "Mul")))
            return {node.output[0] for node, _ in uses if node.op_type == "Add"}

        is_rotary = len(self.lookups(name)) > 1  # a table of sines, and one of cosines
        return is_rotary or not sums(name).isdisjoint(sums(token))


def _in_branch(source: Source, choice: onnx.NodeProto, branch: onnx.GraphProto) -> Source:
    source = source.copy()
    graph = source.model.graph
    renamed = dict(zip((value.name for value in branch.output), choice.output, strict=True))
    nodes = [node for node in graph.node if node != choice] + list(branch.node)
    nodes += [helper.make_node("Identity", [x], [y], y) for x, y in renamed.items() if x != y]
    source.weights |= {each.name: numpy_helper.to_array(each) for each in branch.initializer}
    assign(graph.node, nodes)
    assign(graph.node, needed_nodes(graph, [*given_names(graph), *source.weights]))
    read = {name for node in graph.node for name in reads(node)}
    assign(graph.input, [value for value in graph.input if value.name in read])
    source.weights = {name: array for name, array in source.weights.items() if name in read}
    return source


def with_its_cache(source: Source) -> Wiring | None:
    """A merged file has an If that an input decides: then the branch that reads a cache."""
    if (wiring := Wiring(source)).caches:
        return wiring
    for node in source.model.graph.node:
        if node.op_type == "If" and node.input[0] in wiring.inputs:
            for attribute in node.attribute:
                if (inner := Wiring(_in_branch(source, node, attribute.g))).caches:
                    return inner
    return None
