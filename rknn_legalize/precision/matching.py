"""Our graph as the toolkit's layers. It renames and fuses, so the two are matched.

A tensor is recognized by its least and greatest value on the calibration samples, and a layer by
its name, to which the toolkit only adds.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.rounding import KEEP_THEIR_SCALE, is_fused
from rknn_legalize.toolkit.calibration import CONVERSION, Calibration, Operator
from rknn_legalize.toolkit.recipe import Range

ALIKE = 2e-4  # of a tensor's span, by which the toolkit's float arithmetic may differ from ours


class Layers:
    """A layer goes by one of its nodes."""

    def __init__(self, graph: Graph, bench: Bench, calibration: Calibration) -> None:
        self.graph, self.calibration = graph, calibration
        nodes = graph.nodes()
        results = (tensor for node in nodes for tensor in node.outputs)
        real = [t for t in (*graph.inputs, *results) if t.static and t.size and t.dtype == FLOAT]
        self.extremes = bench.extremes(graph, real)
        stored = {
            tensor: name
            for tensor, span in self.extremes.items()
            if (name := _stored_as(tensor, span, calibration))
        }
        self._leaders = {node: node for node in nodes}
        for node in nodes:
            for tensor in node.outputs:
                if tensor not in stored or is_fused(tensor):
                    for reader in filter(self._leaders.__contains__, tensor.readers):
                        self._leaders[self.layer_of(node)] = self.layer_of(reader)
        self.ranges: dict[Tensor, Range] = {
            tensor: calibration.range_of(name)
            for tensor, name in stored.items()
            if calibration.is_int8(name)
            and not is_fused(tensor)
            and not tensor.made_by(*KEEP_THEIR_SCALE)
        }
        self._by_name = {node.name: node for node in nodes}

    def layer_of(self, node: Node) -> Node:
        while (leader := self._leaders[node]) is not node:
            self._leaders[node] = node = self._leaders[leader]
        return node

    def named(self, name: str) -> Node | None:
        """The layer that one of the toolkit's stems from."""
        prefixes = (name[:end] for end in range(len(name), 0, -1))
        node = next((self._by_name[each] for each in prefixes if each in self._by_name), None)
        return node and self.layer_of(node)

    def sharing(self, tensor: Tensor) -> list[Node]:
        """The nodes that make it and read it, through any that only pass its values on."""
        nodes, pending = [tensor.producer] if tensor.producer else [], [tensor]
        while pending:
            for reader in pending.pop().readers:
                if reader in self._leaders:
                    nodes.append(reader)
                    pending += reader.outputs if reader.kind in KEEP_THEIR_SCALE else ()
        return nodes

    def operators_in(self, layers: Collection[Node]) -> list[Operator]:
        """The toolkit's, with the moves that it put between them."""
        operators = [each for each in self.calibration.operators if each.op != CONVERSION]
        inside = [o for o in operators if o.op not in MOVES and self.named(o.name) in layers]
        made = {name for each in inside for name in each.outputs}
        read = {name for each in inside for name in each.inputs}
        between = [o for o in operators if o.op in MOVES or not self.named(o.name)]
        for each in between:
            made.update(each.outputs if made.intersection(each.inputs) else ())
        for each in reversed(between):
            if read.intersection(each.outputs) and made.intersection(each.outputs):
                read.update(each.inputs)
                inside.append(each)
        return inside

    def stored_ranges(self, changed: Mapping[Range, Range]) -> dict[str, Range]:
        """By the toolkit's names. Tensors that it gives one range must keep one."""
        alike = defaultdict(list)
        for name in filter(self.calibration.is_int8, self.calibration.extremes):
            alike[self.calibration.range_of(name)].append(name)
        return {name: new for old, new in changed.items() for name in alike[old]}


def _stored_as(tensor: Tensor, span: Range, calibration: Calibration) -> str | None:
    """Of the toolkit's tensors with these extremes, the one whose name is nearest."""
    names, table = calibration.extreme_table
    gaps = np.abs(table - span).max(axis=1, initial=0)
    width = max(abs(span[0]), abs(span[1]))
    matches = [names[index] for index in np.flatnonzero(gaps <= ALIKE * width)]
    return max(
        matches,
        key=lambda name: (name.startswith(tensor.name), calibration.is_int8(name), -len(name)),
        default=None,
    )
