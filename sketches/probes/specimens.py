"""One small model per operator and form, for the probe.

A specimen's name starts with the operator under test. It gets a [1, 16, 12, 20] tensor that comes
from a Conv, and what it returns goes into another Conv where it can.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from sketches.sketch import Sketch, evaluate

SHAPE = (1, 16, 12, 20)
Draw = Callable[[Any, str], Any]
SPECIMENS: dict[str, Draw] = {}


def specimen_model(name: str) -> onnx.ModelProto:
    s = Sketch()
    y = SPECIMENS[name](s, x := s.features(*SHAPE))
    if not any(x in node.input for node in s.graph.node):
        return s.model([x, y])  # the toolkit refuses a model with an unused input
    if isinstance(y, str):
        (array,) = evaluate(s.model(y, typed=False))
        if array.dtype == "f" and array.ndim in (3, 4):
            y = s.conv(y, array.shape[1], 8, [1] * (array.ndim - 2))
    return s.model(y)


def add(name: str, *constants: Any, given: Draw = lambda s, x: x, **attributes: Any) -> None:
    op = name.split()[0]
    SPECIMENS[name] = lambda s, x: s.node(op, given(s, x), *constants, **attributes)


def twin(s: Any, x: str) -> str:
    return s.conv(x, 16, 16)


def positive(s: Any, x: str) -> str:
    return s.Sigmoid(x)


def mask(s: Any, _: str) -> str:
    return s.input(*SHAPE, dtype="bool")


def integers(s: Any, _: str) -> str:
    return s.input(*SHAPE, dtype="int32")


def quantized(s: Any, x: str) -> str:
    return s.QuantizeLinear(x, 0.1, np.uint8(0))


def volume(s: Any, _: str) -> str:
    return s.features(1, 8, 4, 8, 8)


def reshaped(*shape: int) -> Draw:
    return lambda s, x: s.Reshape(x, list(shape))


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0.2, 1, shape)


for op in """Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish LeakyRelu
    Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh
    ThresholdedRelu IsNaN IsInf GlobalAveragePool GlobalMaxPool GlobalLpPool Flatten Trilu
    MeanVarianceNormalization NonZero RandomNormalLike RandomUniformLike""".split():
    add(op)
for op in ("Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Bernoulli"):
    add(op, given=positive)
add("Acosh", given=lambda s, x: s.Add(positive(s, x), 1.0))
SPECIMENS["Clip variable"] = lambda s, x: s.Clip(x, s.ReduceMean(x, keepdims=0))
SPECIMENS["Swish"] = lambda s, x: s.Mul(x, s.Sigmoid(x))
SPECIMENS["MishFormula"] = lambda s, x: s.Mul(x, s.Tanh(s.Softplus(x)))
SPECIMENS["Gelu"] = lambda s, x: s.Mul(s.Mul(x, 0.5), s.Add(s.Erf(s.Mul(x, 0.5**0.5)), 1.0))
SPECIMENS["Gelu tanh"] = lambda s, x: s.Mul(
    s.Mul(x, 0.5),
    s.Add(s.Tanh(s.Mul(s.Add(x, s.Mul(s.Pow(x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)), 1.0),
)
SPECIMENS["RMSNorm"] = lambda s, x: s.Div(x, s.Sqrt(s.Add(s.ReduceMean(s.Mul(x, x), [3]), 1e-5)))
SPECIMENS["L2Norm"] = lambda s, x: s.Div(x, s.ReduceL2(x, [1]))
SPECIMENS["L2Norm floored"] = lambda s, x: s.Div(x, s.Clip(s.ReduceL2(x, [3]), 1e-12))
SPECIMENS["L2Norm offset"] = lambda s, x: s.Div(x, s.Add(s.ReduceL2(x, [1]), 1e-6))
for op in ("Add", "Sub"):
    add(f"{op} int64", 3, given=lambda s, x: s.input(1, 4, dtype="int64"))
SPECIMENS["GatherElements variable"] = lambda s, x: s.GatherElements(
    x, s.input(*SHAPE, dtype="int64"), axis=1
)
SPECIMENS["ScatterND variable"] = lambda s, x: s.ScatterND(
    s.Reshape(x, [16, 240]), s.input(1, 1, dtype="int64"), s.input(1, 240)
)
add("Elu alpha", alpha=0.5)
add("Clip", 0.0, 6.0)
add("Clip signed", -1.0, 0.5)
add("Clip below", 0.25)
add("Clip above", "", 0.25)
add("PRelu", noise(16, 1, 1))
add("PRelu scalar", [0.2])
add("PRelu map", noise(12, 20))
add("BatchNormalization", *[noise(16)] * 4, given=positive)

OPERANDS: dict[str, Draw] = {
    "tensor": twin,
    "channel tensor": lambda s, x: s.GlobalAveragePool(twin(s, x)),
    "map tensor": lambda s, x: s.conv(x, 16, 1),
}
CONSTANTS = {"scalar": 0.7, "channels": noise(16, 1, 1), "full": noise(*SHAPE), "row": noise(20)}
for op in ("Add", "Sub", "Mul", "Div", "Max", "Min"):
    for label, draw in OPERANDS.items():
        SPECIMENS[f"{op} {label}"] = lambda s, x, op=op, d=draw: s.node(op, x, positive(s, d(s, x)))
    for label, constant in CONSTANTS.items():
        add(f"{op} {label}", constant, given=positive)
for op in ("Sub", "Div"):
    for label, constant in CONSTANTS.items():
        SPECIMENS[f"{op} from {label}"] = lambda s, x, o=op, c=constant: s.node(o, c, s.Sigmoid(x))
for op in ("Max", "Min", "Sum", "Mean"):
    SPECIMENS[f"{op} three"] = lambda s, x, op=op: s.node(op, x, twin(s, x), twin(s, x))
for op in ("Sum", "Mean", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
    SPECIMENS[op] = lambda s, x, op=op: s.node(op, x, twin(s, x))
for op in ("And", "Or", "Xor"):
    SPECIMENS[op] = lambda s, x, op=op: s.node(op, mask(s, x), mask(s, x))
for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    add(op, np.int32(3), given=integers)
for op in ("Add", "Sub", "Mul", "Div"):
    add(f"{op} integers", np.int32(3), given=integers)
SPECIMENS["Max signals"] = lambda s, x: s.Max(y := s.features(1, 16, 30), s.conv(y, 16, 16, [1]))
add("BitwiseNot", given=integers)
add("Not", given=mask)
add("Mod", 0.3, fmod=1)
for exponent in (2.0, 3.0, 4.0, 0.5, -0.5, -1.0, 1.7):
    add(f"Pow {exponent}", exponent, given=positive)
SPECIMENS["Pow tensor"] = lambda s, x: s.Pow(positive(s, x), twin(s, x))
SPECIMENS["Where"] = lambda s, x: s.Where(mask(s, x), x, twin(s, x))
SPECIMENS["Where scalar"] = lambda s, x: s.Where(mask(s, x), x, 0.5)
SPECIMENS["Where constant"] = lambda s, x: s.Where(noise(*SHAPE) > 0.5, x, twin(s, x))
add("Cast from bool", given=mask, to=TensorProto.FLOAT)
add("Cast from int32", given=lambda s, x: s.Cast(x, to=TensorProto.INT32), to=TensorProto.FLOAT)
add("Cast between integers", given=integers, to=TensorProto.INT64)
SPECIMENS["Cast comparison"] = lambda s, x: s.Cast(s.Greater(x, 0.1), to=TensorProto.FLOAT)
add("Cast from int64", given=lambda s, x: s.input(*SHAPE, dtype="int64"), to=TensorProto.FLOAT)
for label in ("INT32", "INT64", "BOOL", "FLOAT16"):
    add(f"Cast to {label.lower()}", to=getattr(TensorProto, label))

for kind in ("Mean", "Sum", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"):
    add(f"Reduce{kind} width", [3], given=positive)
    if kind in ("Mean", "Sum", "Max", "L2"):
        add(f"Reduce{kind} channels", [1], given=positive)
        add(f"Reduce{kind} map", [2, 3], given=positive)
for op in ("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin"):
    for axis in (1, 3):
        add(f"{op} axis {axis}", axis=axis)
add("Softmax rank 3", given=reshaped(1, 16, 240), axis=2)
add("Softmax rank 2", given=reshaped(16, 240), axis=1)
add("Softmax vector", given=reshaped(1, 3840), axis=1)
add("ReduceMean last two", [-1, -2], given=positive)
add("TopK", [3], axis=1, count=2)
add("CumSum", 3)
add("CumSum channels", 1)
add("CumSum reverse", 3, reverse=1, exclusive=1)

add("LayerNormalization", noise(20), noise(20), axis=-1, epsilon=1e-5)
add("LayerNormalization map", noise(12, 20), noise(12, 20), axis=2, epsilon=1e-5)
add("InstanceNormalization", noise(16), noise(16), epsilon=1e-5)
add("LpNormalization", axis=1)
add("LpNormalization l1", axis=1, p=1)
add("LRN", size=5)

add("Conv", noise(16, 16, 3, 3))
add("ConvTranspose", noise(16, 16, 2, 2), strides=[2, 2])
add("MaxPool", kernel_shape=[3, 3], pads=[1] * 4)
add("MaxPool indices", kernel_shape=[2, 2], count=2)
add("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1)
for op in ("Conv", "ConvTranspose"):
    SPECIMENS[f"{op} variable"] = lambda s, x, op=op: s.node(op, x, s.input(16, 16, 3, 3))
    add(f"{op} volume", noise(8, 8, 2, 2, 2), given=volume)
for op in ("MaxPool", "AveragePool"):
    add(f"{op} volume", given=volume, kernel_shape=[2, 2, 2])
add("LpPool", kernel_shape=[2, 2])
add("MatMul", noise(20, 24))
SPECIMENS["MatMul left"] = lambda s, x: s.MatMul(noise(24, 12), x)
SPECIMENS["MatMul tensors"] = lambda s, x: s.MatMul(x, s.Transpose(twin(s, x), perm=[0, 1, 3, 2]))
add("MatMul batched", noise(16, 20, 24))
add("Gemm", noise(240, 24), noise(24), given=reshaped(16, 240))
add("Einsum", noise(20, 24), equation="bchw,wk->bchk")
add("Det", given=lambda s, x: s.Slice(x, [0], [12], [3]))

for mode in ("constant", "reflect", "edge", "wrap"):
    SPECIMENS[f"Pad {mode}"] = lambda s, x, mode=mode: s.Tanh(
        s.Pad(x, [0, 0, 2, 1, 0, 0, 1, 2], mode=mode)
    )
add("Pad value", [0, 0, 2, 1, 0, 0, 1, 2], 0.5)
add("Pad with axes", [2, 1], 0.0, [3])
add("Pad negative", [0, 0, -2, 1, 0, 0, 1, -2])
add("Pad channels", [0, 3, 0, 0, 0, 5, 0, 0])
for mode in ("reflect", "edge", "wrap"):
    add(f"Pad {mode} channels", [0, 3, 0, 0, 0, 5, 0, 0], mode=mode)
add("Slice", [1, 2], [9, 15], [2, 3])
add("Slice channels", [3], [12], [1])
add("Slice step", [1, 0], [99, 99], [2, 3], [2, 2])
add("Slice channel step", [1], [99], [1], [2])
add("Slice flip", [-1], [-99], [3], [-1])
SPECIMENS["Split"] = lambda s, x: s.Mul(*s.Split(x, [8, 8], axis=1, count=2))
SPECIMENS["Split width"] = lambda s, x: s.Mul(*s.Split(x, [10, 10], axis=3, count=2))
for axis in range(4):
    SPECIMENS[f"Concat axis {axis}"] = lambda s, x, a=axis: s.Concat(x, twin(s, x), axis=a)
add("Reshape", [1, 16, 20, 12])
add("Reshape channels", [1, 48, 4, 20])
add("Squeeze", [0])
add("Unsqueeze", [0], given=reshaped(16, 12, 20))
for perm in ("0213", "0231", "0312", "0321"):
    add(f"Transpose {perm}", perm=[int(axis) for axis in perm])
add("Gather constant", [3, 1, 5, 9], axis=3)
add("Gather channels", [3, 1, 5, 9], axis=1)
add("Gather scalar", 3, axis=2)

for kind in ("int32", "int64"):
    SPECIMENS[f"Gather table {kind}"] = lambda s, x, kind=kind: s.Add(
        x, s.Gather(noise(9, 20), s.input(1, 16, 12, dtype=kind))
    )
add("GatherElements", np.ones(SHAPE, np.int64), axis=3)
add("GatherND", [[0, 3], [0, 1]])
SPECIMENS["ScatterND"] = lambda s, x: s.ScatterND(x, [[[0, 3]]], s.conv(x, 16, 1))
SPECIMENS["ScatterElements"] = lambda s, x: s.ScatterElements(
    x, np.ones((1, 1, 12, 20), np.int64), s.conv(x, 16, 1), axis=1
)
add("Tile", [1, 1, 2, 3])
add("Tile channels", [1, 2, 1, 1])
add("Expand", list(SHAPE), given=lambda s, x: s.GlobalAveragePool(x))
add("Expand channels", list(SHAPE), given=lambda s, x: s.conv(x, 16, 1))
add("Expand batch", [3, 16, 240], given=reshaped(1, 16, 240))
add("SpaceToDepth", blocksize=2)
add("DepthToSpace", blocksize=2)
add("DepthToSpace CRD", blocksize=4, mode="CRD")
add("DepthToSpace by 3", given=lambda s, x: s.conv(x, 16, 18), blocksize=3)
add("ReverseSequence", [7] * 16, given=reshaped(16, 12, 20), batch_axis=0, time_axis=1)
add("Compress", [True, False] * 8, axis=1)
add("CenterCropPad", [1, 16, 8, 8])
add("OneHot", 4, [0.0, 1.0], given=lambda s, x: s.input(1, 8, dtype="int64"))
add("Unique")
add("Col2Im", [13, 21], [2, 2], given=reshaped(1, 16, 240))
add("MaxRoiPool", [[0.0, 1, 1, 8, 8]], pooled_shape=[2, 2])
add("RoiAlign", [[1.0, 1, 8, 8]], [0], output_height=2, output_width=2, sampling_ratio=2)
add("MaxUnpool", np.arange(3840).reshape(SHAPE) * 4, kernel_shape=[2, 2], strides=[2, 2])
SPECIMENS["GridSample"] = lambda s, x: s.GridSample(x, s.Tanh(s.input(1, 12, 20, 2)))
SPECIMENS["NonMaxSuppression"] = lambda s, x: s.NonMaxSuppression(
    s.Reshape(x, [1, 960, 4]), s.Reshape(twin(s, x), [1, 4, 960]), [5], [0.5]
)
BYTES, SCALE = np.ones((16, 16, 1, 1), np.uint8), (0.1, np.uint8(0))
add("BitShift", np.uint8(1), given=quantized, direction="LEFT")
add("ConvInteger", BYTES, given=quantized)
add("MatMulInteger", np.ones((20, 8), np.uint8), given=quantized)
for op, weight in (("QLinearConv", BYTES), ("QLinearMatMul", np.ones((20, 8), np.uint8))):
    SPECIMENS[op] = lambda s, x, op=op, weight=weight: s.DequantizeLinear(
        s.node(op, quantized(s, x), *SCALE, weight, *SCALE, *SCALE), *SCALE
    )
add("Multinomial", given=reshaped(16, 240))
add("SoftmaxCrossEntropyLoss", np.zeros((1, 12, 20), np.int64))
add("DynamicQuantizeLinear", count=3)
add("STFT", 32, np.hanning(64), 64, given=reshaped(1, 3840, 1))
add("DFT", given=reshaped(192, 20, 1), onesided=1)

for mode, coordinates in (
    ("nearest", "asymmetric"),
    ("nearest", "half_pixel"),
    ("linear", "half_pixel"),
    ("linear", "pytorch_half_pixel"),
    ("linear", "asymmetric"),
    ("linear", "align_corners"),
    ("cubic", "half_pixel"),
):
    rounding = "floor" if coordinates == "asymmetric" else "round_prefer_floor"
    for size in ([24, 60], [18, 30], [7, 9]):
        add(
            f"Resize {mode} {coordinates} {size[0]}x{size[1]}",
            *("", "", [1, 16, *size]),
            mode=mode,
            coordinate_transformation_mode=coordinates,
            nearest_mode=rounding,
        )

add(
    "Resize one pixel",
    "",
    "",
    list(SHAPE),
    given=lambda s, x: s.GlobalAveragePool(x),
    mode="linear",
)
add("Resize signal", "", "", [1, 16, 480], given=reshaped(1, 16, 240), mode="linear")
add("Resize channels", "", "", [1, 32, 12, 20])

for op, gates in (("LSTM", 4), ("GRU", 3), ("RNN", 1)):
    for hidden, direction in ((16, "forward"), (64, "bidirectional")):
        ways = 1 + (direction == "bidirectional")
        add(
            f"{op} {hidden}",
            *(noise(ways, gates * hidden, size) - 0.6 for size in (240, hidden)),
            noise(ways, 2 * gates * hidden),
            given=reshaped(16, 1, 240),
            hidden_size=hidden,
            direction=direction,
            **({"linear_before_reset": 1} if op == "GRU" else {}),
        )
    add(
        f"{op} clipped",
        *(noise(1, gates * 16, n) - 0.6 for n in (240, 16)),
        noise(1, 32 * gates),
        given=reshaped(16, 1, 240),
        hidden_size=16,
        clip=0.5,
    )
