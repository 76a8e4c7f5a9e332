"""A model as three graphs that run in turn, and that meet at tensors of the same name."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rknn_legalize.formats.export import name_everything
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor, ancestors
from rknn_legalize.ir.quantized import is_constant


@dataclass
class Parts:
    head: Graph | None
    main: Graph  # for the chip
    tail: Graph | None
    outputs: Sequence[str]  # of the whole
    original_names: frozenset[str] = frozenset()  # of its tensors

    @classmethod
    def whole(cls, graph: Graph) -> Parts:
        names = frozenset(tensor.name for node in graph.nodes() for tensor in node.outputs)
        return cls(None, graph, None, list(graph.output_names), names)

    @property
    def taken_names(self) -> set[str]:
        """Of the tensors that the host's parts hold, and that the original held."""
        nodes = (node for part in (self.head, self.tail) if part for node in part.nodes())
        on_host = {tensor.name for node in nodes for tensor in (*node.inputs, *node.outputs)}
        return on_host | self.original_names

    def ports_from(self, inputs: Collection[str]) -> set[str]:
        """The chip's inputs that are these, or that the head makes of these alone."""
        found = set(inputs)
        head = self.head or Graph([], [])
        for name, tensor in zip(head.output_names, head.outputs, strict=True):
            read = [x for x in _variables(ancestors([tensor])) if not x.producer]
            if read and all(x.name in inputs for x in read):
                found.add(name)
        return found

    def cut(self, head: Collection[Node], tail: Collection[Node], evaluate: Evaluate) -> Parts:
        """With these nodes of `main` on the host. Those that the chip still needs are in both."""
        if not head and not tail:
            return self
        name_everything(self.main, self.taken_names)
        return self.around(*_divided(self.main, set(head), set(tail), evaluate), evaluate)

    def around(
        self, head: Graph | None, main: Graph, tail: Graph | None, evaluate: Evaluate
    ) -> Parts:
        """With these three in the place of `main`."""
        last = in_turn([tail, self.tail], self.outputs, evaluate)
        read = [tensor.name for part in (main, last) if part for tensor in part.inputs]
        first = in_turn([self.head, head], [*read, *self.outputs], evaluate)
        return replace(self, head=first, main=main, tail=last)


def _variables(nodes: Iterable[Node]) -> list[Tensor]:
    read = (tensor for node in nodes for tensor in node.inputs)
    return [t for t in dict.fromkeys(read) if not t.absent and not is_constant(t)]


def _divided(
    graph: Graph, head: set[Node], tail: set[Node], evaluate: Evaluate
) -> tuple[Graph | None, Graph, Graph | None]:
    public = dict(zip(graph.output_names, graph.outputs, strict=True))
    for name, tensor in public.items():
        tensor.name = name if tensor.producer and tensor.name not in public else tensor.name
    given = [*graph.inputs, *(t for node in graph.nodes() if node in head for t in node.outputs)]

    def is_loose(name: str, tensor: Tensor) -> bool:
        """A constant, or an input under another name."""
        return is_constant(tensor) or (not tensor.producer and name != tensor.name)

    of_tail = {n: t for n, t in public.items() if t.producer in tail or (tail and is_loose(n, t))}
    of_head = {name: tensor for name, tensor in public.items() if tensor.producer in head}
    of_main = {
        name: tensor
        for name, tensor in public.items()
        if name not in of_tail | of_head and (tensor.producer or is_loose(name, tensor))
    }
    tail_nodes = [node for node in graph.nodes() if node in tail]
    passed = [t for t in of_tail.values() if t in graph.inputs]
    for_tail = [t for t in _variables(tail_nodes) if t.producer not in tail]
    for_tail += [tensor for tensor in dict.fromkeys(passed) if tensor not in for_tail]
    of_main |= {tensor.name: tensor for tensor in for_tail if tensor not in given}
    main_nodes = ancestors(of_main.values(), given)
    needed = {*_variables(main_nodes), *of_main.values()}
    for_main = [tensor for tensor in given if tensor in needed]
    of_head |= {t.name: t for t in (*for_main, *for_tail) if t.producer in head}
    read_by_head = _variables(ancestors(of_head.values()))
    for_head = [tensor for tensor in graph.inputs if tensor in read_by_head]
    twice = {tensor for node in main_nodes if node in tail for tensor in node.outputs}
    return (
        _copied(for_head, of_head, evaluate) if of_head else None,
        _copied(for_main, of_main, evaluate, nameless=twice),
        _copied(for_tail, of_tail, evaluate) if of_tail else None,
    )


def _copied(
    inputs: list[Tensor],
    outputs: Mapping[str, Tensor],
    evaluate: Evaluate,
    nameless: Collection[Tensor] = (),
) -> Graph:
    b, copies = Builder(evaluate, budget=1 << 30), {tensor: tensor.twin() for tensor in inputs}
    for node in ancestors(outputs.values(), inputs):
        results = b.copy(node, *(copies.get(tensor, tensor) for tensor in node.inputs))
        for old, new in zip(node.outputs, results, strict=True):
            copies[old] = new
            if not new.static:
                new.dtype, new.shape, new.static = old.dtype, old.shape, old.static
    for old, new in copies.items():
        new.name = "" if old in nameless else old.name
    return Graph([copies[t] for t in inputs], [copies.get(t, t) for t in outputs.values()], outputs)


def in_turn(
    parts: Sequence[Graph | None], wanted: Sequence[str], evaluate: Evaluate
) -> Graph | None:
    """One graph that runs them, and gives those of their outputs that are wanted."""
    graphs = [part for part in parts if part]
    if len(graphs) < 2:
        return graphs[0] if graphs else None
    inputs, results = dict[str, Tensor](), dict[str, Tensor]()
    for graph in graphs:
        copy = Copy(graph, evaluate)
        for tensor in graph.inputs:
            known = results.get(tensor.name) or inputs.setdefault(tensor.name, copy[tensor])
            copy.values[tensor] = known
        copy.run(lambda node: None)
        results |= zip(graph.output_names, map(copy.__getitem__, graph.outputs), strict=True)
    outputs = {name: results[name] for name in wanted if name in results}
    joined = Graph(list(inputs.values()), list(outputs.values()), outputs)
    owners = inputs | outputs
    for tensor in (t for node in joined.nodes() for t in (*node.inputs, *node.outputs)):
        if owners.setdefault(tensor.name, tensor) is not tensor:
            tensor.name = ""
    return joined
