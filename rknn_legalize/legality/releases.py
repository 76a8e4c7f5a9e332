"""What a result relies on that an older runtime lacks."""

from rknn_legalize.ir.graph import Graph, Node
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of
from rknn_legalize.targets.runtimes import STOCK_FAMILY, STOCK_LAYERS, STOCK_RELEASE, layer_named


def _past_the_stock_runtime(on_cpu: list[Node], target: Target) -> list[str]:
    needing = [
        node
        for node in on_cpu
        if layer_named(node.kind) not in STOCK_LAYERS or (node.y.is_output and node.y.rank == 4)
    ]
    if target.family != STOCK_FAMILY or not needing:
        return []
    ops = " and ".join(dict.fromkeys(node.op for node in needing))
    return [
        f"Runtime {STOCK_RELEASE}, which Luckfox's images have, fails on this {ops} on the CPU. "
        f"Put the library of {target.toolkit} beside the program, as a --deploy folder does."
    ]


def runtime_warnings(graph: Graph, target: Target) -> list[str]:
    on_cpu = [node for node in graph.nodes() if placement_of(node, target) == "cpu"]
    warnings = _past_the_stock_runtime(on_cpu, target)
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
