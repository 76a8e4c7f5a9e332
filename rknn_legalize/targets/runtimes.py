"""The CPU layers of each family's runtime library, by the compiler's names, and what they cost.

Those of RV110x were run in the library of release 2.3.2 (`python -m benchmarks.runtime`). The
larger chips' library is not to be had, so their list is the manual's.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rknn_legalize.targets.chips import RV110X

_RAN_ON_RV110X = frozenset(
    """Concat Div Exp Gather ReduceMax Reshape ScatterND exDataConvert exNorm exSoftmax13""".split()
)
_ADDED_ON_RV110X = {"2.5.0": {"Pow"}}  # by section 4.1 of its operator list; it was not run
_LISTED_FOR_LARGER_CHIPS = _RAN_ON_RV110X.union(
    """Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Conv ConvTranspose Cos CumSum
    DataConvert DepthToSpace Equal Erf Expand Flatten Floor GRU GatherElements Greater
    GreaterOrEqual InstanceNormalization LRN LayerNormalization Less LessOrEqual Log LogSoftmax
    LpNormalization MatMul Max MaxPool MaxRoiPool MaxUnpool Min Mod Mul Not OneHot Pad Pow ReduceL2
    ReduceMean ReduceMin ReduceSum Reorg Resize ReverseSequence RoiAlign Round Sigmoid Sin Slice
    Softmax SpaceToDepth Split Sqrt Squeeze Sub Tanh Tile TopK Transpose TransposeRelu Upsample
    Where exConvTransposePad exGRU exGelu exGlu exHardSwish exLRN exLayerNorm exMatMul
    exMeanVarianceNormalization exMish exProposal exRMSNorm exSoftmaxMask exSwish exSwooshL
    exSwooshR exWindow""".split()
)

# Luckfox's images have this release. It also takes no output straight from a CPU layer.
STOCK_RELEASE, STOCK_FAMILY = "1.6.0", "rv1106"
STOCK_LAYERS = frozenset(("Exp", "Gather", "Reshape", "ScatterND"))

# For each value of a layer's largest tensor, counted under emulation. Others take the median.
INSTRUCTIONS_PER_VALUE = {
    "Div": 1200,
    "exSoftmax13": 170,
    "exNorm": 130,
    "Exp": 110,
    "ScatterND": 40,
    "Gather": 40,
    "ReduceMax": 25,
    "Reshape": 8,
}
USUAL_INSTRUCTIONS_PER_VALUE = 80
INSTRUCTIONS_PER_LAYER = 5_000
# Assumed: the core's clock is over twice the NPU's, and it finishes under one instruction a cycle.
INSTRUCTIONS_PER_CYCLE = 2
HAND_OVER_CYCLES = 50_000  # a guess, since the driver's round trip cannot be emulated


class Operand(NamedTuple):
    """A computed input of a layer, as the build stores it."""

    dtype: str
    layout: str


def cpu_layers(family: str, toolkit: str) -> frozenset[str]:
    if family == "rk2118":
        return frozenset()
    if family in RV110X:
        return _RAN_ON_RV110X.union(_ADDED_ON_RV110X.get(toolkit, ()))
    return _LISTED_FOR_LARGER_CHIPS


def refused_form(
    family: str, op: str, dtype: str, operands: Sequence[Operand], shapes: Sequence[list[int]]
) -> str:
    """Why the runtime fails on a CPU layer that it does have. Empty if it runs it."""
    if family not in RV110X:
        return ""
    if "int16" in (dtype, *(each.dtype for each in operands)):
        return "in int16"
    if op == "Div" and len(operands) < 2:
        return "with a constant"
    if op == "Div" and any(each.layout != "NC1HWC2" for each in operands):
        return "on what no NPU layer wrote"
    if op == "Gather" and not any(each.dtype == "int32" for each in operands):
        return "without int32 indices from an input"
    if op == "Gather" and dtype == "float":
        return "from a table of floats"
    if op == "ReduceMax":
        kept = Counter(size for size in shapes[-1] if size > 1)
        reduced = Counter(size for size in shapes[0] if size > 1) - kept
        return "over several axes" if reduced.total() > 1 else ""
    return ""


def layer_named(op: str) -> str:
    """The CPU layer that an ONNX operator becomes."""
    return {"Softmax": "exSoftmax13", "Reciprocal": "Div"}.get(op, op)


def cpu_instructions(op: str, values: int, family: str) -> int:
    """An estimate. The larger chips' library has other code, so any layer is a usual one there."""
    known = INSTRUCTIONS_PER_VALUE if family in RV110X else {}
    return INSTRUCTIONS_PER_LAYER + values * known.get(op, USUAL_INSTRUCTIONS_PER_VALUE)


def cpu_cycles(op: str, values: int, family: str) -> float:
    """The time of a CPU layer, in the NPU's cycles."""
    return HAND_OVER_CYCLES + cpu_instructions(op, values, family) / INSTRUCTIONS_PER_CYCLE
