"""What the manual says of each family, besides its limits."""

import math

RV110X = ("rv1103b", "rv1106")
PRECISIONS = {"rv1103b": ("int8",), "rv1106": ("int8",), "rk2118": ("fp16",)}
# Measured: where the compiler's own regrouping of tokens into windows or patches overflows.
REGROUP_ON_CPU = ("rv1106",)
# Measured: up to how many tokens a MatMul of each with itself builds.
DOT_PRODUCT_TOKENS = {"rv1103b": 512}
# Measured: where sharing a Conv between cores fails if a row of its output is all padding.
MULTI_CORE = ("rk3576", "rk3588")
# Measured: where a Relu takes the Add or Mul before it to the CPU, if an operand is irregular.
RELU_DRAGS_TO_CPU = ("rv1103b",)
# Measured: where a map thousands of rows high does not finish building.
SLOW_WHEN_HIGH = ("rk3576",)
# Measured: the positions past which a Reshape moves to the CPU.
RESHAPE_POSITIONS = {"rv1106": 8192, "rk2118": 32768}
POWER_OF_TWO_DECONV = ("rk3566", "rk3588")

_FEW_CPU_LAYERS = frozenset(
    """Concat DataConvert Div Exp Gather Pow ReduceL2 ReduceMax Reshape ScatterND Softmax
    exDataConvert exLayerNorm""".split()
)
_ALL_CPU_LAYERS = _FEW_CPU_LAYERS.union(
    """Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Conv ConvTranspose Cos CumSum
    DepthToSpace Equal Erf Expand Flatten Floor GRU GatherElements Greater GreaterOrEqual
    InstanceNormalization LRN LayerNormalization Less LessOrEqual Log LogSoftmax LpNormalization
    MatMul Max MaxPool MaxRoiPool MaxUnpool Min Mod Mul Not OneHot Pad ReduceMean ReduceMin
    ReduceSum Reorg Resize ReverseSequence RoiAlign Round Sigmoid Sin Slice SpaceToDepth Split Sqrt
    Squeeze Sub Tanh Tile TopK Transpose TransposeRelu Upsample Where exConvTransposePad exGRU
    exGelu exGlu exHardSwish exLRN exMatMul exMeanVarianceNormalization exMish exNorm exProposal
    exRMSNorm exSoftmax13 exSoftmaxMask exSwish exSwooshL exSwooshR exWindow""".split()
)


def cpu_layers(family: str) -> frozenset[str]:
    """The layers that the family's runtime can run on the CPU, by the compiler's names."""
    if family == "rk2118":
        return frozenset()
    return _FEW_CPU_LAYERS if family in RV110X else _ALL_CPU_LAYERS


_LINEAR = frozenset(("Relu", "Clip", "LeakyRelu", "PRelu"))
_CURVED = frozenset("Sigmoid Tanh Softplus HardSigmoid HardSwish Elu Swish MishFormula".split())


def fusions(family: str, op: str) -> frozenset[str]:
    """What fuses into the Conv or ConvTranspose that it directly follows."""
    if op == "ConvTranspose" and family in ("rk2118", "rv1103b"):
        return frozenset() if family == "rk2118" else _LINEAR - {"PRelu"}
    if family == "rv1103b":  # measured; the manual lists them all
        return _LINEAR - {"PRelu"} | {"Add"}
    return _LINEAR | _CURVED | {"Add"}


def first_layer_width(family: str, precision: str, depthwise: bool, height: int, area: int) -> int:
    """The manual's bound on the input's width, for a dilated kernel of this height and area."""
    if family == "rk3588":
        banks = 12 - max(math.ceil(area / (2048 if depthwise else 128)), 3)
        return (2048 if precision == "int8" else 1024) * banks // height
    if not depthwise:
        banks = 8 - max(math.ceil(area / 128), 1 if family == "rk3566" else 2)
    elif family == "rk3576":
        banks = 8 - max(math.ceil(area / 2048), 1 if precision == "int8" else 3)
    else:
        banks = 8 - math.ceil(area / 4096)
    return max((1024 * banks - 1 if family == "rk3566" else 2048 * banks) // height, 0)
