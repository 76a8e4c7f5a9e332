"""Copies of a whole graph, for changes that reach further than one node."""

from collections.abc import Callable, Mapping, Sequence

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor

Change = Callable[[Node], Sequence[Tensor] | None]  # a node's new results, or None for the same


class Copy:
    """A copy in the making. `copy[tensor]` is what stands for one of the original's tensors."""

    def __init__(self, graph: Graph, evaluate: Evaluate) -> None:
        self.b, self.original = Builder(evaluate, budget=1 << 30), graph
        self.inputs = [self._named(tensor.twin(), tensor) for tensor in graph.inputs]
        self.values = dict(zip(graph.inputs, self.inputs, strict=True))
        self.altered: set[Tensor] = set()  # these hold other values now, and so lose their names

    @staticmethod
    def _named(new: Tensor, old: Tensor) -> Tensor:
        new.name = new.name or old.name
        return new

    def __getitem__(self, tensor: Tensor) -> Tensor:
        if tensor not in self.values:  # a constant, which must not gain readers in the original
            fresh = Tensor.omitted() if tensor.absent else Tensor.constant(tensor.array)
            self.values[tensor] = self._named(fresh, tensor)
        return self.values[tensor]

    def same(self, node: Node, *operands: object) -> list[Tensor]:
        """The node again, with its first inputs replaced."""
        rest = (self[tensor] for tensor in node.inputs[len(operands) :])
        results = self.b.copy(node, *operands, *rest)
        for old, new in zip(node.outputs, results, strict=True):
            if not new.static:
                new.dtype, new.shape, new.static = old.dtype, old.shape, old.static
        return results

    def run(self, change: Change) -> None:
        for node in self.original.nodes():
            self.b.origin = node.origin
            for old, new in zip(node.outputs, change(node) or self.same(node), strict=True):
                self.values[old] = new if old in self.altered else self._named(new, old)

    def graph(self, outputs: Mapping[str, Tensor]) -> Graph:
        graph = Graph(self.inputs, list(outputs.values()), outputs)
        for node in reversed(self.b.nodes):
            node.release()
        return graph

    def finish(self, change: Change = lambda node: None) -> Graph:
        self.run(change)
        pairs = zip(self.original.output_names, self.original.outputs, strict=True)
        return self.graph({name: self[tensor] for name, tensor in pairs})
