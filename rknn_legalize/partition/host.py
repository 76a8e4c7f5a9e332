"""The start and the end that the host has to run, since the chip cannot."""

from collections.abc import Iterable
from typing import NamedTuple

from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.legality.cost import layer_cycles
from rknn_legalize.legality.nodes import violations
from rknn_legalize.records import Finding
from rknn_legalize.targets import Target

_OF_THE_FILE = ("model.quantized", "op.foreign")  # another file is the cure for these
MAX_CUTS = 64  # that are tried between a head and a tail
MOVING_IS_WORTH = 0.25  # a guess: the host gains far less from an NPU's copies than from its sums


def _blocked(node: Node, target: Target) -> bool:
    return bool(node.domain) or any(each.severity == "error" for each in violations(node, target))


def _awkward(tensor: Tensor) -> bool:
    """Whether the tensor cannot be an input or an output of a quantized model."""
    return (
        tensor.data is None
        and not tensor.absent
        and (not tensor.static or tensor.dtype.kind != "f")
    )


def _grown(nodes: Iterable[Node], chosen: set[Node], forward: bool) -> set[Node]:
    """`chosen`, with all that follows or precedes it, and whatever shares an awkward tensor.

    A scalar can be an output of the chip's part, but not an input.
    """
    alive, pending, result = set(nodes), list(chosen), set()
    while pending:
        if (node := pending.pop()) in alive and node not in result:
            result.add(node)
            pending += [
                t.producer for t in node.inputs if t.producer and (not forward or _awkward(t))
            ]
            kept = (t for t in node.outputs if forward or _awkward(t) or not t.rank)
            pending += [reader for tensor in kept for reader in tensor.readers]
    return result


class Cut(NamedTuple):
    head: set[Node]
    tail: set[Node]
    share: float  # of the work, which stays on the chip


def _work(node: Node, target: Target) -> float:
    layer = node.kind in (*CONVOLUTIONS, "MatMul", "Gemm")
    return 1 + layer_cycles(node, target) * (1 if layer else MOVING_IS_WORTH)


def plan(graph: Graph, target: Target, head: bool, tail: bool) -> Cut | None:
    """The head and the tail that leave most work to the NPU, if any leave it anything."""
    nodes = [node for node in graph.nodes() if not is_constant(node.y)]
    blocked = [node for node in nodes if _blocked(node, target)]
    work = {node: _work(node, target) for node in nodes}
    total, cuts = sum(work.values()), []
    if head and tail:  # how many of the blocked nodes go to the head
        counts = [*range(0, len(blocked), 1 + len(blocked) // MAX_CUTS), len(blocked)]
    else:
        counts = [len(blocked) if head else 0]
    for count in counts if blocked else ():
        first = _grown(nodes, set(blocked[:count]), forward=False)
        last = _grown(nodes, set(blocked[count:]) - first, forward=True)
        if not first & last and len(first | last) < len(nodes):
            cuts.append(Cut(first, last, 1 - sum(work[node] for node in first | last) / total))
    return max(cuts, key=lambda each: each.share, default=None)


def suggest(findings: list[Finding], graph: Graph, target: Target) -> None:
    """Adds the host options that leave most work on the chip to the advice of what is stuck."""
    stuck = [each for each in findings if each.severity == "error" and not each.repairable]
    stuck = [
        each for each in stuck if each.op not in ("input", "output") and each.id not in _OF_THE_FILE
    ]
    if not stuck or not (best := plan(graph, target, head=True, tail=True)):
        return
    parts = {"--host-head HEAD.onnx": best.head, "--host-tail TAIL.onnx": best.tail}
    flags = [flag for flag, nodes in parts.items() if nodes]
    total = len(graph.nodes())
    left = total - len(best.head) - len(best.tail)
    for each in stuck:
        each.advice += (
            f"; {' '.join(flags)} would leave {left} of {total} operators on the chip, "
            f"with {best.share:.0%} of the work"
        )
