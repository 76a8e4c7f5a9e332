"""Which already quantized files the toolkit takes."""

from collections.abc import Iterator
from dataclasses import replace

import onnx

from rknn_legalize.ir.graph import Graph, Node, Tensor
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


def _writes_integers(result: Tensor) -> bool:
    """The compiler fuses a bias, a Relu or a Clip that stands before the QuantizeLinear."""

    def passes(reader: Node) -> bool:
        is_bias = reader.kind == "Add" and any(map(is_constant, reader.inputs))
        fused = reader.kind in (*MOVES, "Relu", "Clip") or (is_bias and result.made_by("MatMul"))
        return bool(fused) and all(map(_writes_integers, reader.outputs))

    return all(reader.kind == "QuantizeLinear" or passes(reader) for reader in result.readers)


def is_quantized_file(model: onnx.ModelProto) -> bool:
    """As the toolkit sees it: it calibrates no file that dequantizes anything."""
    return any(node.op_type == "DequantizeLinear" for node in model.graph.node)


def suited_to(graph: Graph, target: Target) -> Target:
    """The target, knowing whether the file stays quantized once stored weights are folded."""
    nodes = (node for node in graph.nodes() if node.kind == "DequantizeLinear")
    return replace(target, quantized_file=any(not is_constant(node.y) for node in nodes))


def quantization_violations(graph: Graph, target: Target) -> Iterator[tuple[Violation, Node]]:
    """At most one: the cause is the file's, whichever node shows it."""
    nodes, precisions = graph.nodes(), precisions_of(target.family)
    pairs = [node for node in nodes if node.kind == "DequantizeLinear"]
    layers = [node for node in nodes if node.kind in _CONVOLVED] if pairs else []
    floats = [node for node in layers if not (_reads_integers(node) and _writes_integers(node.y))]
    if integer := next(filter(is_integer_operator, nodes), None):
        yield Violation("model.quantized", "the toolkit does not read integer operators"), integer
    elif pairs and "int8" not in precisions:
        yield Violation("model.quantized", f"{target.platform} takes no quantized file"), pairs[0]
    elif pairs and floats and "fp16" not in precisions:
        message = (
            f"the file is only partly quantized, and {target.platform} has no float16 for the rest"
        )
        yield Violation("model.quantized", message), floats[0]
