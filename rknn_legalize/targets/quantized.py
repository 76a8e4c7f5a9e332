"""Which already quantized files the toolkit takes."""

from collections.abc import Iterator
from dataclasses import replace

from rknn_legalize.ir.graph import Graph, Node
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.targets import Target, precisions_of
from rknn_legalize.targets.violation import Violation

INTEGER_OPERATORS = frozenset(
    """DynamicQuantizeLinear MatMulInteger ConvInteger QLinearConv QLinearMatMul""".split()
)
# These become a Conv in the compiler, which a chip without float16 has only in int8.
_CONVOLVED = frozenset(
    """Conv ConvTranspose Gemm MatMul AveragePool BatchNormalization CumSum ReduceSum
    ReduceMean""".split()
)


def is_integer_operator(node: Node) -> bool:
    foreign = node.domain and node.op.startswith(
        ("QLinear", "QGemm", "QAtt", "DynamicQuantize", "MatMulInteger")
    )
    return bool(foreign) or node.kind in INTEGER_OPERATORS


def _reads_integers(node: Node) -> bool:
    if node.kind in ("Conv", "ConvTranspose", "Gemm", "MatMul") and node.data(1) is not None:
        return False
    return bool(node.x.behind(*MOVES, "Pad", "MaxPool").made_by("DequantizeLinear"))


def suited_to(graph: Graph, target: Target) -> Target:
    """The target, knowing whether the graph quantizes anything but its weights."""
    nodes = (node for node in graph.nodes() if node.kind == "DequantizeLinear")
    return replace(target, quantized_file=any(not is_constant(node.y) for node in nodes))


def quantization_violations(graph: Graph, target: Target) -> Iterator[tuple[Violation, Node]]:
    """At most one: the cause is the file's, whichever node shows it."""
    nodes, precisions = graph.nodes(), precisions_of(target.family)
    pairs = [node for node in nodes if node.kind == "DequantizeLinear"]
    floats = [node for node in nodes if node.kind in _CONVOLVED and not _reads_integers(node)]
    if integer := next(filter(is_integer_operator, nodes), None):
        yield Violation("model.quantized", "the toolkit does not read integer operators"), integer
    elif pairs and "int8" not in precisions:
        yield Violation("model.quantized", f"{target.platform} takes no quantized file"), pairs[0]
    elif pairs and floats and "fp16" not in precisions:
        message = (
            f"the file is only partly quantized, and {target.platform} has no float16 for the rest"
        )
        yield Violation("model.quantized", message), floats[0]
