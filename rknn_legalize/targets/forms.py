"""Sorts nodes into the forms whose placement was measured, such as "Pad reflect"."""

import math
from collections.abc import Callable, Iterator

from rknn_legalize.ir.graph import FLOAT, Node, Tensor
from rknn_legalize.ir.operators import ELEMENTWISE, RESHAPES, pads_of, reduced_axes, slices_of
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.targets import Target
from rknn_legalize.targets.profile import form
from rknn_legalize.targets.violation import Violation

# The forms that limits and rules ask about.
SOFTMAX_OVER_CHANNELS, EQUAL = form("Softmax over channels"), form("Equal")
LAYER_NORM, SQRT = form("LayerNormalization"), form("Sqrt")
DIV, SOFTMAX = form("Div"), form("Softmax")

MOST_STEPS_PASSED = 6  # as between scores and their Softmax: scales, a cap, biases and masks
VARIABLE = "variable parameters"
_FUNCTIONS = frozenset(
    "Log Exp Sin Cos Erf Atan Asin Acos Asinh Acosh Atanh Reciprocal Div".split()
)
_NORMS = frozenset(
    "LayerNormalization InstanceNormalization RMSNorm L2Norm LpNormalization".split()
)
_DIFFERENT_ON_INTEGERS = frozenset("Add Sub Mul Div Max Min Neg Abs Clip Where Pow".split())


def _spread(tensor: Tensor, result: Tensor) -> str:
    """How an operand is broadcast."""
    if tensor.size == 1:
        return "scalar"
    if result.rank > 1 and tensor.size == tensor.shape_at_rank(result.rank)[1]:
        return "per channel"
    return "full" if tensor.size == result.size else "broadcast"


def _binary(node: Node) -> str:
    if len(node.inputs) != 2:
        return "of several"
    first, second = node.inputs
    variables = first.data is None and second.data is None
    if node.op == "Max" and not first.rank == second.rank == 4:
        if variables or first.size == second.size:
            return "not of maps"
    if variables:
        return "" if first.shape == second.shape else "broadcast"
    if node.op in ("Sub", "Div") and first.data is not None:
        spread = _spread(first, node.y)
        on_a_map = node.y.rank == 4 or spread != "per channel"
        return f"from {spread if on_a_map else 'broadcast'} constant"
    return f"{_spread(second if first.data is None else first, node.y)} constant"


def _pow(node: Node) -> str:
    exponent = node.inputs[1].scalar
    return f"by {exponent:g}" if exponent in (2, 3, 0.5, -0.5) else ""


def _pad(node: Node) -> str:
    if (pads := pads_of(node)) is None:
        return VARIABLE
    if min(map(min, pads), default=0) < 0:
        return "negative"
    if node.input(3):
        return "with axes"
    if node.x.rank not in (3, 4) and node.attrs["mode"] != "constant":
        return "not of a map or a signal"
    outer = any(map(any, pads[:2]))
    return node.attrs["mode"] + (" on batch or channels" if outer else "")


def _slice(node: Node) -> str:
    if (kept := slices_of(node)) is None:
        return VARIABLE
    return "with steps" if any(each.step != 1 for each in kept) else ""


def _is_int32_input(indices: Tensor) -> bool:
    return indices.dtype == "int32" and not indices.producer


def _gather(node: Node) -> str:
    if node.data(1) is None:
        return "by an int32 input" if _is_int32_input(node.inputs[1]) else "by a tensor"
    return "one index" if node.inputs[1].rank == 0 else ""


def _resize(node: Node) -> str:
    if any(not tensor.absent and tensor.data is None for tensor in node.inputs[1:]):
        return VARIABLE
    attrs, x, y = node.attrs, node.x.shape, node.y.shape
    mode, coordinates = attrs["mode"], attrs["coordinate_transformation_mode"]
    usual = coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    if mode == "cubic" or not usual or attrs["antialias"] or "axes" in attrs:
        return "cubic, or with rare attributes"
    if len(x) not in (3, 4) or x[:2] != y[:2]:
        return "of batch, channels or a volume"
    whole = all(b % a == 0 and b <= 16 * a for a, b in zip(x, y, strict=True))
    if x[2:] == (1, 1):
        return "of one pixel"
    if mode == "nearest":
        plain_rounding = "floor" if coordinates == "asymmetric" else "round_prefer_floor"
        repeats = attrs["nearest_mode"] == plain_rounding and coordinates != "align_corners"
        return "nearest by a whole factor" if whole and repeats else "nearest"
    return "linear by a whole factor" if whole and "half_pixel" in coordinates else "linear"


def _softmax(node: Node) -> str:
    axis, rank = node.attrs["axis"] % node.x.rank, node.x.rank
    if node.op == "Softmax" and rank == 2 and axis == 1 and node.x.shape[0] == 1:
        return "of one vector"
    return "over channels" if rank == 4 and axis == 1 and not is_turned(node.x) else ""


def is_turned(x: Tensor, steps: int = MOST_STEPS_PASSED) -> bool:
    """Whether the toolkit would move a Transpose past its reader. It cancels that of heads."""
    if transpose := x.made_by("Transpose"):
        return not transpose.x.made_by("MatMul") or x.shape[0] == 1
    if (reshape := x.made_by(*RESHAPES)) and math.prod(reshape.x.shape[2:]) != math.prod(
        x.shape[2:]
    ):
        return True
    step = x.made_by(*ELEMENTWISE, *RESHAPES) if steps else None
    return bool(step and any(is_turned(each, steps - 1) for each in step.inputs))


def _reduce(node: Node) -> str:
    if (axes := reduced_axes(node)) is None:
        return VARIABLE
    if node.x.rank == 4 and axes == [1]:
        return "over channels"
    if (
        node.op == "ReduceMean"
        and node.x.rank == 4
        and axes == [2, 3]
        and (node.inputs[1].data > 0).all()
    ):
        return "over the map"  # written as [-1, -2], the toolkit does not recognise it
    return "over several axes" if len(axes) > 1 else ""


def _cast(node: Node) -> str:
    source, result = (t.dtype.name if t.dtype.kind != "f" else "float" for t in (node.x, node.y))
    if source == result == "float":
        return "between floats"
    measured_types = ("bool", "int64", "int32")
    if source in measured_types and result == "float":
        return f"from {source}"
    return f"to {result}" if result in measured_types and source == "float" else ""


def _window(node: Node) -> str:
    if node.outputs[1:]:
        return "with indices"
    if not all(tensor.absent or is_constant(tensor) for tensor in node.inputs[1:]):
        return "with variable weights"
    return "of a volume" if node.x.rank > 4 else ""


def _tile(node: Node) -> str:
    x, y = node.x.shape, node.y.shape
    return (
        "of aligned channels"
        if len(x) == 4 and x[1] % 16 == 0 and x[::2] + x[3:] == y[::2] + y[3:]
        else ""
    )


def _recurrent(node: Node) -> str:
    attrs = node.attrs
    rare = "clip" in attrs or attrs.get("input_forget") or attrs["layout"] or node.input(7)
    default = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
    rare = rare or attrs.get("activations", default[node.op]) not in (
        default[node.op],
        default[node.op] * 2,
    )
    return "with rare attributes" if rare else ""


_CLASSIFIERS: dict[str, Callable[[Node], str]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max", "Min"), _binary),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"), _reduce),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    "Pow": _pow,
    "Reshape": lambda node: "" if node.x.shape[:2] == node.y.shape[:2] else "across channels",
    "Where": lambda node: "" if node.x.data is None else "by a constant",
    "DepthToSpace": lambda node: (
        "" if node.attrs["blocksize"] in (1, 2, 4, 8) else "by other blocks"
    ),
    "Pad": _pad,
    "Slice": _slice,
    "Gather": _gather,
    "Resize": _resize,
    "Cast": _cast,
    "Tile": _tile,
    "Expand": lambda node: (
        ""
        if node.x.rank == 4 and node.x.shape[0] == node.y.shape[0] and node.y.rank == 4
        else "not of a map"
    ),
    "Clip": lambda node: (
        VARIABLE if any(t.static and t.data is None for t in node.inputs[1:]) else ""
    ),
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), _window),
    "GatherElements": lambda node: "by a tensor" if node.data(1) is None else "",
    "ScatterND": lambda node: "by a tensor" if node.data(1) is None else "",
}


def form_of(node: Node) -> str:
    if node.kind in _DIFFERENT_ON_INTEGERS and node.y.dtype.kind != "f":
        if node.op in ("Add", "Sub") and node.y.dtype == "int64":
            return f"{node.op} of int64"
        measured_alone = node.op in ("Add", "Sub", "Div")
        return f"{node.op} of integers" if measured_alone else "other arithmetic on integers"
    detail = _CLASSIFIERS[node.kind](node) if node.kind in _CLASSIFIERS else ""
    return f"{node.kind} {detail}".strip()


def decomposes_norms(target: Target) -> bool:
    """With no Sqrt, a norm on the CPU runs only where the toolkit happens to fuse all of it.

    It also takes 130 instructions for each value, and our form about 1,000 for each mean.
    """
    return target.placement(LAYER_NORM) != "npu" and target.placement(SQRT) == "none"


def placement_of(node: Node, target: Target) -> str:
    place = target.placement(form_of(node)) if node.static else "unknown"
    if place == "cpu" and node.kind in _NORMS and decomposes_norms(target):
        return "none"
    has_exact_form = node.kind in ("Div", "Reciprocal") and target.placement(DIV) == "cpu"
    is_approximated = target.approximates and is_function(node) and not has_exact_form
    return "cpu" if place == "none" and is_approximated else place


def is_function(node: Node) -> bool:
    """Whether it is a continuous function of one value, or a product with one."""
    fixed_power = node.kind == "Pow" and node.inputs[1].size == 1 and node.data(1) is not None
    return node.y.dtype == FLOAT and (fixed_power or node.kind in _FUNCTIONS)


def placement_violations(node: Node, target: Target) -> Iterator[Violation]:
    name = form_of(node)
    match placement_of(node, target):
        case "none" if target.placement(name) == "cpu":
            message = f"{target.platform} has {name} only on its CPU, and only if it is fused"
            yield Violation("op.unsupported", message)
        case "none":
            yield Violation("op.unsupported", f"{target.platform} cannot run {name}")
        case "cpu":
            yield Violation("op.cpu", f"{name} runs on the CPU")
        case "unknown":
            yield Violation("op.unknown", f"{name} was never measured, and is not checked")
