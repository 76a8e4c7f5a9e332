"""Walks over ONNX protobuf graphs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

from rknn_legalize.errors import ModelError

MAX_NESTING = 16


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def graphs(graph: onnx.GraphProto, depth: int = 0) -> Iterator[onnx.GraphProto]:
    """The graph and all that are nested in it."""
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep, which is the limit")
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner, depth + 1)


def stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for scope in graphs(graph):
        yield from scope.initializer
        for node in scope.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def given_names(graph: onnx.GraphProto) -> set[str]:
    return {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}


def reads(node: onnx.NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for inner in subgraphs(node):
        local = given_names(inner).union(*(each.output for each in inner.node))
        used = [name for each in inner.node for name in reads(each)]
        names += [name for name in used + [v.name for v in inner.output] if name not in local]
    return names


def needed_nodes(graph: onnx.GraphProto, given: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after those that it reads."""
    nodes, done, order = list(graph.node), set(given), []
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise ModelError(f'two nodes write the tensor "{name}"')
    entered: set[int] = set()
    stack: list[tuple[str, bool]] = [(value.name, False) for value in graph.output][::-1]
    while stack:
        name, ready = stack.pop()
        if name in done:
            continue
        if name not in producers:
            raise ModelError(f'the tensor "{name}" is read, but nothing produces it')
        node = nodes[producers[name]]
        if ready:
            done.update(node.output)
            order.append(node)
        elif producers[name] in entered:
            raise ModelError(f'the graph has a cycle through the tensor "{name}"')
        else:
            entered.add(producers[name])
            stack += [(name, True), *((each, False) for each in reversed(reads(node)))]
    return order


def assign(field: Any, items: Sequence[Any]) -> None:
    """Replaces a repeated field's content with `items`, which may come from it."""
    del field[:]
    field.extend(items)


class Names:
    """Hands out names that differ from each other and from those already taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 1
        return name
