"""The small graphs that show a rewrite before and after."""

from collections.abc import Iterable

from rknn_legalize.ir.graph import Node
from rknn_legalize.records import PicturedNode

MAX_NODES = 24
Wiring = dict[Node, list[Node | None]]  # nodes, oldest first, with the producers of their inputs


def wiring(nodes: Iterable[Node]) -> Wiring:
    return {node: [tensor.producer for tensor in node.inputs] for node in list(nodes)[:MAX_NODES]}


def surroundings(node: Node) -> Wiring:
    """The node and its nearest ancestors, taken while they are still linked."""
    found: dict[Node, None] = {}

    def visit(each: Node | None, depth: int) -> None:
        if each and each not in found and depth < 6 and len(found) < MAX_NODES - 6:
            for tensor in each.inputs[:4]:
                visit(tensor.producer, depth + 1)
            found[each] = None

    visit(node, 0)
    return wiring(found)


def picture(nodes: Wiring) -> list[PicturedNode]:
    position = {node: index for index, node in enumerate(nodes)}
    return [
        PicturedNode(
            node.op, list(node.y.shape), sorted({position[r] for r in reads if r in position})
        )
        for node, reads in nodes.items()
    ]
