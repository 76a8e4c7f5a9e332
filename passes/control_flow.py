"""An If that depends on the data, which the toolkit does not have."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor, ancestors
from rknn_legalize.ir.operators import ACTIVATIONS, RESHAPES
from rknn_legalize.ir.window import WINDOW_OPS
from rknn_legalize.passes.blocks.patterns import affine, bounds_of, squared
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

# These give finite results from finite inputs, and never fail.
_TOTAL = ACTIVATIONS.union(
    RESHAPES,
    WINDOW_OPS,
    """Add Sub Mul Neg Abs Max Min Sum Mean MatMul Gemm Concat Split Slice Pad Transpose Expand Tile
    Resize Softmax Erf Sin Cos Cast Where Greater GreaterOrEqual Less LessOrEqual Equal Not And
    GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax ReduceMin BatchNormalization
    LayerNormalization InstanceNormalization RMSNorm LSTM GRU DepthToSpace SpaceToDepth""".split(),
)


def _least(tensor: Tensor, depth: int = 0) -> float:
    """A lower bound on the tensor's values."""
    if tensor.data is not None:
        return float(tensor.data.min(initial=np.inf))
    if depth > 8 or not (node := tensor.producer) or not node.static:
        return -np.inf
    if (view := affine(tensor)).x is not tensor and view.scale > 0:
        return _least(view.x, depth + 1) * view.scale + view.shift
    if squared(tensor) or node.kind in ("Abs", "Sigmoid", "Softmax", "Softplus"):
        return 0
    if node.kind in ("Sqrt", "ReduceMean", "ReduceSum", "Add"):
        lows = [_least(t, depth + 1) for t in node.inputs[: 2 if node.kind == "Add" else 1]]
        return -np.inf if min(lows) < 0 else sum(lows) ** (0.5 if node.kind == "Sqrt" else 1)
    return bounds[1] if (bounds := bounds_of(node)) else -np.inf


def _stays_finite(node: Node) -> bool:
    if any(
        t.data is not None and t.dtype.kind == "f" and not np.isfinite(t.data).all()
        for t in node.inputs
    ):
        return False
    match node.kind:
        case "Div" | "Reciprocal" | "Log":
            return _least(node.inputs[-1]) > 0
        case "Sqrt":
            return _least(node.x) >= 0
        case "Pow":
            return node.inputs[1].scalar in (1, 2, 3)
        case "Gather":
            return node.data(1) is not None
    return node.kind in _TOTAL


@rule("If", repairs="model.control_flow")
def blend_branches(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """If(c, a, b) = c a + (1 - c) b, where neither branch can give NaN or infinity"""
    branches = node.attrs["then_branch"], node.attrs["else_branch"]
    if node.x.scalar is not None:
        return b.inline(branches[0] if node.x.scalar else branches[1], [], node)
    pairs = list(zip(*(b.inline(branch, [], node) for branch in branches), strict=True))
    for one, other in pairs:
        require(
            one.static and other.static and one.shape == other.shape, "its branches differ in shape"
        )
        require(one.dtype.kind == "f", "its results are not floats")
    for inner in ancestors([t for pair in pairs for t in pair], node.inputs):
        require(
            _stays_finite(inner), f"{inner.op} could leak NaN or infinity from the branch not taken"
        )
    results = []
    for one, other in pairs:
        require(
            all(t.data is None or np.isfinite(t.data).all() for t in (one, other)),
            "a branch is not finite",
        )
        kind = one.type_proto().tensor_type.elem_type
        chosen = b.reshape(b.Cast(node.x, to=kind), *[1] * one.rank)
        results.append(b.Add(b.Mul(one, chosen), b.Mul(other, b.Sub(1.0, chosen))))
    return results
