"""The start and the end that the host may run although they fit, and what that costs it."""

import math
from collections.abc import Callable, Collection

from rknn_legalize.ir.facts import EXACT_TESTS
from rknn_legalize.ir.graph import Graph, Node, Tensor, ancestors, descendants
from rknn_legalize.ir.operators import ACTIVATIONS, ELEMENTWISE, MOVES, RESHAPES
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.partition.parts import Parts
from rknn_legalize.passes.blocks.patterns import linear_step
from rknn_legalize.rewrite.decisions import Share
from rknn_legalize.targets.runtimes import INSTRUCTIONS_PER_CYCLE

Test = Callable[[Node], bool]
_COPIES = MOVES | {"Concat", "Cast"}
LAYING_OUT = (*RESHAPES, "Transpose", "Cast", "Identity")
_ARITHMETIC = frozenset("Add Sub Mul Div Neg Abs Max Min Relu Clip Where Pad".split())
_CHEAPER_IN_C = _ARITHMETIC | {"Exp"}  # which no NPU has, and which takes the runtime twice as long
_STATISTICS = frozenset(
    """Softmax LogSoftmax LayerNormalization RMSNorm L2Norm LpNormalization InstanceNormalization
    GlobalAveragePool GlobalMaxPool CumSum""".split()
)
_WEIGHTLESS = _COPIES | _ARITHMETIC | ELEMENTWISE | EXACT_TESTS | _STATISTICS | {"And", "Or", "Not"}
_PRODUCTS = (*CONVOLUTIONS, "MatMul", "Gemm")
_COMPRESSING = ("Sqrt", "Log", "Pow")  # these end a spectrum, whose squares int8 cannot hold
_SHRINKING = ("Add", "GlobalAveragePool", "ReduceMean", "ReduceSum")
MOST_AXES = 4  # of a port
# For each value or multiplication, on 32-bit ARM under emulation: python -m benchmarks.runtime.
INSTRUCTIONS = {"arithmetic": 7, "product": 8, "function": 60, "packing": 33}


def _variables(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if tensor.data is None and not tensor.absent]


def _on_integers(node: Node) -> bool:
    """The chip's ports hold real numbers."""
    return any(t.static and t.dtype.kind != "f" for t in (*_variables(node), node.y))


def _is_weightless(node: Node) -> bool:
    """The expectation of a Softmax, as in a detector's boxes, counts too."""
    if node.kind in _PRODUCTS and node.data(1) is not None:
        return bool(node.x.behind(*MOVES).made_by("Softmax"))
    return node.kind in _WEIGHTLESS or node.kind.startswith("Reduce")


def _taken(share: Share, arithmetic: bool) -> Test:
    def test(node: Node) -> bool:
        if share < Share.CHEAP or not node.static:
            return False
        is_cheap = node.kind in _COPIES or (arithmetic and node.kind in _CHEAPER_IN_C)
        return is_cheap or (_is_weightless(node) and (share == Share.MOST or _on_integers(node)))

    return test


def _reached(graph: Graph, sources: Collection[Tensor], taken: Test) -> list[Node]:
    known, nodes = set(sources), []
    for node in graph.nodes():
        if known.issuperset(_variables(node)) and taken(node):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _front_end(graph: Graph, sources: Collection[Tensor]) -> list[Node]:
    """What leads to a root or a logarithm before the first activation, as a spectrogram does."""

    def is_fixed(node: Node) -> bool:
        is_linear = node.kind in (*_PRODUCTS, "STFT", "DFT") or _is_weightless(node)
        return node.static and is_linear and node.kind not in ACTIVATIONS - {"Clip"}

    ends = [
        node.y
        for node in _reached(graph, sources, is_fixed)
        if node.kind in _COMPRESSING and (node.kind != "Pow" or (node.inputs[1].scalar or 1) < 1)
    ]
    return ancestors(ends)


def head_of(
    graph: Graph, share: Share, pixels: Collection[str], caches: Collection[str], moves_only: bool
) -> set[Node]:
    """Pixels go to the chip as they are. A cache is only laid out, so a step writes one row."""
    sources = [tensor for tensor in graph.inputs if tensor.name not in (*pixels, *caches)]
    share = min(share, Share.CHEAP) if moves_only else share
    front = set(_front_end(graph, sources) if share == Share.MOST else ())
    is_light = _taken(share, arithmetic=False)

    def taken(node: Node) -> bool:
        grows = node.y.size > sum(tensor.size for tensor in _variables(node))
        return node in front or (is_light(node) and (not grows or _on_integers(node)))

    stored = [tensor for tensor in graph.inputs if tensor.name in caches]
    head = set(_reached(graph, sources, taken))
    head.update(_reached(graph, stored, lambda n: n.kind in LAYING_OUT and is_light(n)))
    for node in reversed(graph.nodes()):
        is_port = any(reader not in head for reader in node.y.readers)
        if node in head - front and is_port and not 0 < node.y.rank <= MOST_AXES:
            head -= set() if _on_integers(node) else descendants([node])
    return head


def tail_of(
    graph: Graph, share: Share, states: Collection[str], head: Collection[Node], moves_only: bool
) -> set[Node]:
    """The host works a state out for itself, also where the chip needs the same steps."""
    taken = _taken(min(share, Share.CHEAP) if moves_only else share, arithmetic=not moves_only)
    outputs = dict(zip(graph.output_names, graph.outputs, strict=True))
    for_states = {tensor for name, tensor in outputs.items() if name in states}
    tail, shared = set[Node](), set[Node]()
    for node in reversed(graph.nodes()):
        readers = {reader for tensor in node.outputs for reader in tensor.readers} - {graph.sink}
        if node in head or not taken(node):
            continue
        if readers <= tail - shared:
            tail.add(node)
        elif share == Share.MOST and for_states.intersection(node.outputs):
            tail.add(node)
            shared.add(node)
        if node in tail and for_states.intersection(node.outputs):
            for_states.update(node.inputs)
    for node in graph.nodes():
        makers = [tensor.producer for tensor in _variables(node)]
        reads_the_chip = all(each and each not in tail and each not in head for each in makers)
        if node in tail and reads_the_chip and _is_better_on_the_chip(node):
            tail.remove(node)
    return tail


def _is_a_gain_or_bias(node: Node) -> bool:
    """Not a grid of anchors, which would swamp what the layer computes."""
    step = linear_step(node)
    return bool(step and all(constant.squeeze().ndim < 2 for constant in step[1:]))


def _is_better_on_the_chip(node: Node) -> bool:
    """It is part of the layer before it, or it leaves the host fewer values."""
    given = _variables(node)
    if _on_integers(node) or node.y.rank > MOST_AXES:
        return False
    follows_a_layer = all(tensor.only_from(*_PRODUCTS, "Add") for tensor in given)
    is_fused = follows_a_layer and (node.kind in ("Relu", "Clip") or _is_a_gain_or_bias(node))
    shrinks = node.kind in _SHRINKING and 2 * node.y.size <= sum(t.size for t in given)
    return is_fused or shrinks or any(tensor.rank > MOST_AXES for tensor in given)


def multiplications(node: Node) -> int:
    if not node.static or node.kind not in _PRODUCTS:
        return 0
    if node.kind in CONVOLUTIONS:
        positions = node.y.size if node.kind == "Conv" else node.x.size
        return positions * math.prod(node.inputs[1].shape[1:])
    return node.y.size * node.x.shape[0 if node.attrs.get("transA") else -1]


def part_instructions(part: Graph | None) -> int:
    total = 0
    for node in part.nodes() if part else ():
        values = max(tensor.size for tensor in (*node.outputs, *_variables(node)))
        if node.kind in _PRODUCTS:
            total += INSTRUCTIONS["product"] * multiplications(node)
        elif node.kind in _ARITHMETIC | EXACT_TESTS | {"Concat"} or node.kind.startswith("Reduce"):
            total += INSTRUCTIONS["arithmetic"] * values
        elif node.kind not in MOVES:
            total += INSTRUCTIONS["function"] * values
    return total


def host_instructions(parts: Parts, unpacked: Collection[str]) -> int:
    """An estimate for a run: its parts, and packing the ports that stem from other inputs."""
    free = parts.ports_from(unpacked)
    ports = [t for t in (*parts.main.inputs, *parts.main.outputs) if t.name not in free]
    packing = INSTRUCTIONS["packing"] * sum(tensor.size for tensor in ports)
    return packing + part_instructions(parts.head) + part_instructions(parts.tail)


def host_cycles(parts: Parts, unpacked: Collection[str]) -> int:
    """The same time, in the NPU's cycles."""
    return host_instructions(parts, unpacked) // INSTRUCTIONS_PER_CYCLE
