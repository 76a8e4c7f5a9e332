"""float64, which no NPU layer has, and which the rules do not write."""

import numpy as np
from onnx import TensorProto

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import ELEMENTWISE, MOVES
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

_OTHERS = """Sum Concat Pad MatMul Gemm Softmax LogSoftmax CumSum Trilu ReduceMean ReduceSum
    ReduceMax ReduceMin""".split()


def _single(b: Builder, x: Tensor) -> Tensor:
    if x.absent or x.dtype != np.float64:
        return x
    if x.data is not None:
        sizes = np.abs(x.data[np.isfinite(x.data) & (x.data != 0)])
        held = (sizes >= np.finfo("f").tiny) & (sizes <= np.finfo("f").max)
        require(held.all(), "float32 cannot hold its constant")
    if (cast := x.made_by("Cast")) and cast.x.dtype == FLOAT:
        return cast.x
    casts = (each for each in x.readers if each.kind == "Cast" and each.y.dtype == FLOAT)
    return next((each.y for each in casts), None) or b.Cast(x, to=TensorProto.FLOAT)


@rule(*sorted(ELEMENTWISE | MOVES), *_OTHERS, stage="collapse", optional=True)
def compute_in_float32(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """f(x) = float64(f(float32(x))), which is still finer than what the chip computes"""
    if node.y.dtype != np.float64:
        return None
    results = b.copy(node, *(_single(b, x) for x in node.inputs))
    return [b.Cast(y, to=TensorProto.DOUBLE) for y in results]


@rule("Cast", stage="simplify")
def drop_round_trip(node: Node, target: Target, b: Builder) -> Tensor | None:
    """float32(float64(x)) = x"""
    wide = node.x.made_by("Cast")
    if wide and wide.y.dtype == np.float64 and wide.x.dtype == node.y.dtype == FLOAT:
        return wide.x
    return None
