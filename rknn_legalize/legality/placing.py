"""Where the nodes of a graph will run, and in which groups."""

from dataclasses import dataclass

from rknn_legalize.ir.graph import Graph
from rknn_legalize.legality.fusion import fused_groups
from rknn_legalize.legality.releases import runtime_warnings
from rknn_legalize.records import FusedGroup
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of

SLOW_TO_BUILD = 1500  # operators; unrolled networks of 1,800 and 3,700 took 1 and 4 minutes


@dataclass(frozen=True)
class Placing:
    places: dict[str, str]
    fused: list[FusedGroup]
    warnings: list[str]
    notes: list[str]


def placing_of(graph: Graph, target: Target) -> Placing:
    nodes = graph.nodes()
    found = {node.name or node.origin: placement_of(node, target) for node in nodes}
    places = {name: "unsupported" if place == "none" else place for name, place in found.items()}
    slow = f"The compiler may take minutes on these {len(nodes):,} operators."
    notes = [slow] if len(nodes) > SLOW_TO_BUILD else []
    return Placing(places, fused_groups(graph, target), runtime_warnings(graph, target), notes)
