"""What a result relies on that an older runtime lacks."""

from rknn_legalize.ir.graph import Graph
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of


def runtime_warnings(graph: Graph, target: Target) -> list[str]:
    warnings = []
    on_cpu = [node for node in graph.nodes() if placement_of(node, target) == "cpu"]
    for older in target.older_releases:
        newer = ", ".join(sorted(target.cpu_layers - older.cpu_layers))
        lacking = [node for node in on_cpu if placement_of(node, older) == "none"]
        warnings += [
            f'{node.op} "{node.name or node.origin}" runs as a CPU {newer}, which the runtime has '
            f"only from {target.toolkit} ({len(lacking)} in all). For a board with {older.toolkit} "
            f"or older, use --toolkit {older.toolkit}."
            for node in lacking[:1]
            if newer
        ]
    return warnings
