"""An end that selects rows, so that its lengths depend on the data. It is set apart as it is."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx

from rknn_legalize.csource.bounds import SELECTIONS
from rknn_legalize.formats.files import Source
from rknn_legalize.formats.importer import import_graph
from rknn_legalize.formats.protos import assign, given_names, needed_nodes
from rknn_legalize.formats.surgery import between
from rknn_legalize.ir.facts import is_exact_test
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, ancestors, descendants
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.ir.window import CONVOLUTIONS


class Halves(NamedTuple):
    front: Source  # it gives what the end reads, and the outputs that have a fixed size
    end: Source


def _has_weights(nodes: Collection[Node]) -> bool:
    products = (node for node in nodes if node.kind in (*CONVOLUTIONS, "MatMul", "Gemm"))
    return any(node.data(1) is not None for node in products)


def _only_arranges(node: Node, end: set[Node]) -> bool:
    """A Concat that joins what the end also reads alone is the end's own."""
    if node.kind == "Concat":
        return any(not end.isdisjoint(x.readers) for x in node.inputs)
    return node.kind in MOVES or node.kind == "ReduceMax"


def _end_of(graph: Graph) -> set[Node]:
    selections = [node for node in graph.nodes() if node.kind in SELECTIONS and not node.static]
    tests = [node for node in ancestors(each.y for each in selections) if is_exact_test(node)]
    if not selections or _has_weights(end := descendants(selections)):
        return set()
    for test in tests:
        end |= set() if _has_weights(after := descendants([test])) else after
    for node in reversed(graph.nodes()):
        readers = {reader for y in node.outputs for reader in y.readers}
        is_no_port = any(y.dtype != FLOAT or not y.name for y in node.outputs)
        if (readers & end and is_no_port) or (readers <= end and _only_arranges(node, end)):
            end.add(node)
    return end - {graph.sink}


def halves_of(source: Source, graph: Graph) -> Halves | None:
    """`graph` is the source's own, untouched."""
    return _halves(source, graph, _end_of(graph))


def around_sorting(part: Source, evaluate: Evaluate) -> Sequence[Source]:
    """Cut ahead of any TopK, where the last bit of a score decides a row's place."""
    if all(node.op_type != "TopK" for node in part.model.graph.node):
        return [part]
    graph = import_graph(part, evaluate).graph
    sortings = [node for node in graph.nodes() if node.kind == "TopK"]
    if not all(node.static for node in sortings):
        return [part]
    return _halves(part, graph, descendants(sortings) - {graph.sink}) or [part]


def _halves(source: Source, graph: Graph, end: set[Node]) -> Halves | None:
    read = (x for node in graph.nodes() if node in end for x in node.inputs)
    between_them = {x.name: x.type_proto() for x in read if x.producer and x.producer not in end}
    if not between_them:
        return None
    declared = {value.name: value.type for value in source.model.graph.output}
    pairs = zip(graph.output_names, graph.outputs, strict=True)
    of_end = {name: declared[name] for name, tensor in pairs if tensor.producer in end}
    front, names = source.copy(), [*between_them, *(n for n in declared if n not in of_end)]
    own = front.model.graph
    assign(own.output, [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names)])
    assign(own.node, needed_nodes(own, [*given_names(own), *front.weights]))
    return Halves(front, between(source, between_them, of_end))
