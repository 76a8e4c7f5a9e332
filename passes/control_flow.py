"""An If that depends on the data, which the toolkit does not have."""

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node, Tensor, ancestors
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target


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
        finite = all(values_of(tensor).finite for tensor in inner.outputs)
        require(finite, f"{inner.op} could leak NaN or infinity from the branch not taken")
        require(
            inner.kind != "Gather" or inner.data(1) is not None, "an index could be out of range"
        )
    results = []
    for one, other in pairs:
        require(values_of(one).finite and values_of(other).finite, "a branch may not be finite")
        kind = one.type_proto().tensor_type.elem_type
        chosen = b.reshape(b.Cast(node.x, to=kind), *[1] * one.rank)
        results.append(b.Add(b.Mul(one, chosen), b.Mul(other, b.Sub(1.0, chosen))))
    return results
