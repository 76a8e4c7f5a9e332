"""What ONNX's operator schemas say: attribute types and defaults, and the types of results."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from rknn_legalize.errors import ModelError
from rknn_legalize.ir.graph import OPSET, Graph, Node, Tensor
from rknn_legalize.ir.window import WINDOW_OPS, window_of

MICROSOFT = "com.microsoft"  # onnxruntime's own operators
ANY = "*"  # in place of an operator's name
# One node in the graph, and the formula that the toolkit recognises in a file.
FORMULAS = ("Gelu", "Swish", "MishFormula", "RMSNorm", "L2Norm")
ACTIVATIONS = frozenset(
    "Relu Clip LeakyRelu PRelu Sigmoid Tanh Softplus HardSigmoid HardSwish Elu".split()
) | {"Gelu", "Swish", "MishFormula"}
UNARY = ACTIVATIONS - {"PRelu"} | set(
    "Abs Neg Exp Log Sqrt Reciprocal Erf Sin Cos Floor Ceil Round Selu Celu Mish Softsign".split()
)
BINARY = frozenset(("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow"))
ELEMENTWISE = UNARY | BINARY | {"PRelu", "BatchNormalization", "Where"}
REDUCTIONS = frozenset(
    f"Reduce{name}" for name in "Mean Sum Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()
) | {"GlobalAveragePool", "GlobalMaxPool"}
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
# Their results hold values of their first input, and nothing else.
MOVES = frozenset(RESHAPES).union(
    """Transpose Slice Split Gather GatherND GatherElements Expand Tile DepthToSpace SpaceToDepth
    Identity""".split()
)
_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS, AttributeProto.FLOATS)


@functools.cache
def schema_of(op: str, opset: int = OPSET) -> Any:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def defaults_of(op: str, opset: int = OPSET) -> dict[str, Any]:
    declared = schema.attributes if (schema := schema_of(op, opset)) else {}
    values = {name: attribute.default_value for name, attribute in declared.items()}
    return {name: attribute_value(value) for name, value in values.items() if value.type}


@functools.cache
def _attribute_types(op: str) -> dict[str, int]:
    declared = schema.attributes if (schema := schema_of(op)) else {}
    return {name: int(attribute.type) for name, attribute in declared.items()}


def attribute_value(attribute: AttributeProto) -> Any:
    """Numbers and text as Python values. Anything else stays as it is."""
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode() for text in attribute.strings]
    return helper.get_attribute_value(attribute) if attribute.type in _PLAIN else attribute


def attribute_proto(op: str, name: str, value: Any) -> AttributeProto:
    if isinstance(value, AttributeProto):
        return value
    kind: Any = _attribute_types(op).get(name)
    if kind == AttributeProto.INTS:
        return AttributeProto(name=name, type=kind, ints=value)
    if kind == AttributeProto.INT:
        return AttributeProto(name=name, type=kind, i=int(value))
    if kind == AttributeProto.FLOAT:
        return AttributeProto(name=name, type=kind, f=value)
    return helper.make_attribute(name, value, attr_type=kind)


def detached_proto(node: Node, count: int) -> onnx.NodeProto:
    """The node on its own, with inputs named i0, i1, ... and outputs o0, o1, ..."""
    return onnx.NodeProto(
        op_type=node.op,
        domain=node.domain or None,
        input=["" if tensor.absent else f"i{i}" for i, tensor in enumerate(node.inputs)],
        output=[f"o{i}" for i in range(count)],
        attribute=[attribute_proto(node.kind, *item) for item in node.attrs.items()],
    )


def infer(node: Node, count: int) -> list[Tensor]:
    """New tensors for the node's results."""
    inputs: Sequence[Tensor] = node.inputs
    if node.kind in (*FORMULAS, "MeanVarianceNormalization") or (
        node.kind in UNARY and count == len(inputs) == 1
    ):
        return [node.x.twin()]
    schema = None if node.domain else schema_of(node.op)
    opaque = any(isinstance(value, Graph) for value in node.attrs.values())
    if not schema or opaque or not all(t.absent or t.static or t.partial_type for t in inputs):
        return [Tensor() for _ in range(count)]
    if not schema.min_input <= len(inputs) <= schema.max_input:
        raise ModelError(f'{node.op} "{node.origin}" cannot have {len(inputs)} inputs')
    if node.op in WINDOW_OPS and all(tensor.static for tensor in inputs[:2]):
        window = window_of(node)  # onnx's own inference differs from onnxruntime on these
        shape = (node.x.shape[0], window.filters, *window.out)
        return [Tensor(dtype, shape) for dtype in (node.x.dtype, np.dtype("int64"))[:count]]
    if node.op in BINARY and len(inputs) == 2 and node.x.static and inputs[1].static:
        if inputs[1].shape in (node.x.shape, ()) and inputs[1].dtype == node.x.dtype:
            return [node.x.twin()]
    if node.op == "Reshape" and node.x.static and (dims := node.data(1)) is not None:
        if dims.ndim == 1 and (dims > 0).all() and math.prod(dims.tolist()) == node.x.size:
            return [Tensor(node.x.dtype, dims.tolist())]
    if node.op == "Transpose" and node.x.static:
        if sorted(perm := permutation_of(node)) == list(range(node.x.rank)):
            return [Tensor(node.x.dtype, [node.x.shape[axis] for axis in perm])]
    types = {f"i{i}": t.type_proto() for i, t in enumerate(inputs) if not t.absent}
    small = {
        f"i{i}": numpy_helper.from_array(t.data)
        for i, t in enumerate(inputs)
        if t.data is not None and t.rank < 2 and t.size <= 4096
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema,
            detached_proto(node, count),
            types,
            small,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        shapes = ", ".join(str(list(t.shape)) for t in inputs if t.static)
        reason = str(error).splitlines()[0]
        raise ModelError(f'{node.op} "{node.origin}" is invalid on {shapes}: {reason}') from None
    return [Tensor.of_type(found[f"o{i}"]) if f"o{i}" in found else Tensor() for i in range(count)]


def slices_of(node: Node) -> list[range] | None:
    """The indices that a Slice keeps on each axis, if its parameters are constant."""
    if any(not tensor.absent and tensor.data is None for tensor in node.inputs[1:]):
        return None
    starts, ends, axes, steps = (node.data(index) for index in range(1, 5))
    assert starts is not None and ends is not None
    kept = [range(size) for size in node.x.shape]
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        step, size = 1 if steps is None else int(steps[i]), node.x.shape[axis]
        kept[axis] = range(size)[max(int(starts[i]), -size) : int(ends[i]) : step]
    return kept


def pad_value(pad: Node) -> float | None:
    """What a constant Pad fills in, unless that is computed."""
    return fill.scalar if (fill := pad.input(2)) else 0.0


def pads_of(node: Node) -> list[tuple[int, int]] | None:
    """What a Pad adds before and after each axis, if its parameters are constant."""
    if any(not tensor.absent and tensor.data is None for tensor in node.inputs[1:]):
        return None
    amounts, axes = node.inputs[1].data.reshape(2, -1).T.tolist(), node.data(3)
    pads = [(0, 0)] * node.x.rank
    for axis, pair in zip(range(node.x.rank) if axes is None else axes, amounts, strict=True):
        pads[axis] = tuple(pair)
    return pads


def reduced_axes(node: Node) -> list[int] | None:
    if node.op.startswith("Global"):
        return list(range(2, node.x.rank))
    if node.input(1) and node.data(1) is None:
        return None
    if (axes := node.data(1)) is None or not axes.size:
        return [] if node.attrs["noop_with_empty_axes"] else list(range(node.x.rank))
    return sorted({int(axis) % node.x.rank for axis in axes.ravel()})


def permutation_of(node: Node) -> list[int]:
    return list(node.attrs.get("perm") or range(node.x.rank)[::-1])


def merged(shape: Sequence[int], perm: Sequence[int]) -> tuple[list[int], list[int]]:
    """The same Transpose without axes of size 1, and with neighbours that stay together as one."""
    kept = [axis for axis in range(len(shape)) if shape[axis] > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in perm if axis in kept):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    ordered = sorted(runs)
    return [math.prod(shape[a] for a in run) for run in ordered], [ordered.index(r) for r in runs]
