"""Cuts off the start or the end of a model, for the host to run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Graph, Node, Tensor, ancestors
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.legality.cost import layer_cycles
from rknn_legalize.legality.nodes import violations
from rknn_legalize.records import Finding
from rknn_legalize.targets import Target

_OF_THE_FILE = ("model.quantized", "op.foreign")  # another file is the cure for these
MAX_CUTS = 64  # that are tried between a head and a tail
MOVING_IS_WORTH = 0.25  # a guess: the host gains far less from an NPU's copies than from its sums


@dataclass
class Parts:
    head: Graph | None
    main: Graph
    tail: Graph | None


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


def cut(graph: Graph, head: set[Node], tail: set[Node], evaluate: Evaluate) -> Parts:
    """Three graphs that meet at tensors of the same name. Every tensor must have its name."""
    nodes = [node for node in graph.nodes() if not is_constant(node.y)]
    public = dict(zip(graph.output_names, graph.outputs, strict=True))
    for name, tensor in public.items():
        tensor.name = name if tensor.producer and tensor.name not in public else tensor.name
    groups = [[n for n in nodes if n in head], [n for n in nodes if n not in head | tail]]
    groups.append([node for node in nodes if node in tail])
    order = {tensor: index for index, tensor in enumerate(graph.inputs)}
    parts = []
    for group in groups:
        members = set(group)
        read = dict.fromkeys(
            t for n in group for t in n.inputs if not t.absent and not is_constant(t)
        )
        inputs = sorted(
            (t for t in read if t.producer not in members), key=lambda t: order.get(t, len(order))
        )
        outputs = {
            name: tensor
            for name, tensor in public.items()
            if tensor.producer in members
            or (group is groups[1] and not tensor.producer and tensor in read)
        }
        outputs |= {name: t for name, t in public.items() if group is groups[1] and is_constant(t)}
        for tensor in (tensor for node in group for tensor in node.outputs):
            if any(reader not in members and reader is not graph.sink for reader in tensor.readers):
                outputs[tensor.name] = tensor
        parts.append(_copied(inputs, outputs, evaluate) if group else None)
    assert parts[1]
    return Parts(parts[0], parts[1], parts[2])


def _copied(inputs: list[Tensor], outputs: dict[str, Tensor], evaluate: Evaluate) -> Graph:
    b, copies = Builder(evaluate, budget=1 << 30), {tensor: tensor.twin() for tensor in inputs}
    for node in ancestors(outputs.values(), inputs):
        results = b.copy(node, *(copies.get(tensor, tensor) for tensor in node.inputs))
        for old, new in zip(node.outputs, results, strict=True):
            copies[old] = new
            if not new.static:
                new.dtype, new.shape, new.static = old.dtype, old.shape, old.static
    for old, new in copies.items():
        new.name = old.name
    return Graph([copies[t] for t in inputs], [copies.get(t, t) for t in outputs.values()], outputs)


def suggest(findings: list[Finding], graph: Graph, target: Target) -> None:
    """Adds the host options that leave most work on the chip to the advice of what is stuck."""
    stuck = [each for each in findings if each.severity == "error" and not each.repairable]
    stuck = [
        each for each in stuck if each.op not in ("input", "output") and each.id not in _OF_THE_FILE
    ]
    if not stuck or not (best := plan(graph, target, head=True, tail=True)):
        return
    flags = ["--host-head HEAD.onnx"] * bool(best.head) + ["--host-tail TAIL.onnx"] * bool(
        best.tail
    )
    total = len(graph.nodes())
    left = total - len(best.head) - len(best.tail)
    for each in stuck:
        each.advice += (
            f"; {' '.join(flags)} would leave {left} of {total} operators on the chip, "
            f"with {best.share:.0%} of the work"
        )
