"""If, Loop and Scan, which the toolkit does not have."""

import numpy as np

from rknn_legalize.builder import Builder
from rknn_legalize.graph import Graph, Node, Tensor, ancestors
from rknn_legalize.passes.blocks import require
from rknn_legalize.passes.patterns import affine, bounds_of, squared
from rknn_legalize.rules import rule
from rknn_legalize.schema import ACTIVATIONS, RESHAPES
from rknn_legalize.targets import Target
from rknn_legalize.window import WINDOW_OPS

MAX_ITERATIONS = 256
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


def _stacked(b: Builder, steps: list[Tensor], axis: int) -> Tensor:
    require(
        steps and all(t.static and t.shape == steps[0].shape for t in steps),
        "its steps differ in shape",
    )
    return b.concat([b.Unsqueeze(step, [axis]) for step in steps], axis)


@rule("Loop", repairs="model.control_flow")
def unroll_loop(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """A Loop whose length does not depend on the data is its body, that many times."""
    body: Graph = node.attrs["body"]
    state = list(node.inputs[2 : len(node.inputs) - node.captured])
    count = given.scalar if (given := node.input(0)) else np.inf
    going, rows = node.input(1) or Tensor.constant(np.array(True)), list[list[Tensor]]()
    require(count is not None, "its length is not constant")
    while len(rows) < (count or 0):
        if node.input(1):
            require(going.scalar is not None, "its end depends on the data")
            if not going.scalar:
                break
        require(len(rows) < MAX_ITERATIONS, f"it has more than {MAX_ITERATIONS} iterations")
        going, *results = b.inline(
            body, [Tensor.constant(np.array(len(rows))), going, *state], node
        )
        state = results[: len(state)]
        rows.append(results[len(state) :])
    scans = range(len(node.outputs) - len(state))
    return state + [_stacked(b, [row[index] for row in rows], 0) for index in scans]


@rule("Scan", repairs="model.control_flow")
def unroll_scan(node: Node, target: Target, b: Builder) -> list[Tensor]:
    """A Scan is its body, once for each slice."""
    attrs, own = node.attrs, node.inputs[: len(node.inputs) - node.captured]
    state, scanned = own[: -attrs["num_scan_inputs"]], own[-attrs["num_scan_inputs"] :]
    require(all(tensor.static for tensor in own), "a shape is unknown")

    def listed(name: str, index: int) -> int:
        return attrs[name][index] if name in attrs else 0

    length, rows = scanned[0].shape[listed("scan_input_axes", 0)], []
    require(length <= MAX_ITERATIONS, f"it has more than {MAX_ITERATIONS} iterations")
    for step in range(length):
        slices = []
        for index, tensor in enumerate(scanned):
            axis = listed("scan_input_axes", index)
            at = length - 1 - step if listed("scan_input_directions", index) else step
            slices.append(b.Squeeze(b.slice(tensor, axis, at, at + 1), [axis]))
        results = b.inline(attrs["body"], [*state, *slices], node)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    for index in range(len(node.outputs) - len(state)):
        steps = [row[index] for row in rows][
            :: -1 if listed("scan_output_directions", index) else 1
        ]
        state = [*state, _stacked(b, steps, listed("scan_output_axes", index))]
    return state
