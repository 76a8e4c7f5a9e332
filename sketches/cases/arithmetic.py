"""Activations, arithmetic and masks, and what they fuse with."""

import numpy as np
from onnx import TensorProto

from sketches.cases.case import FULL, OPTIMIZE, RV1106, case, without
from sketches.parts import GAIN, SIGNAL, SLOPES, deconv, flags, linear, op, positive, twin

case("collapse-clamp relu", op("Max", 0.0), ends_with=["Conv", "Relu"])
case("collapse-clamp relu6", lambda s, x: s.Min(s.Relu(x), 6.0), ends_with=["Conv", "Clip"])
case("collapse-clamp infinite", lambda s, x: s.Tanh(s.Max(-np.inf, x)), ends_with=["Conv", "Tanh"])
case(
    "collapse-gate",
    lambda s, x: s.Div(s.Mul(x, s.Clip(s.Add(x, 3.0), 0.0, 6.0)), 6.0),
    ends_with=["Conv", "HardSwish"],
)
case(
    "collapse-gate sigmoid",
    lambda s, x: s.Mul(s.HardSigmoid(x, alpha=1 / 6), x),
    ends_with=["Conv", "HardSwish"],
)
case(
    "collapse-hard-sigmoid",
    lambda s, x: s.Div(s.Clip(s.Add(x, 3.0), 0.0, 6.0), 6.0),
    ends_with=["Conv", "HardSigmoid"],
)
case("collapse-leaky-relu", lambda s, x: s.Max(s.Mul(0.2, x), x), ends_with=["Conv", "LeakyRelu"])
case(
    "collapse-leaky-relu where",
    lambda s, x: s.Where(s.Less(x, 0.0), s.Mul(x, SLOPES), x),
    ends_with=["Conv", "PRelu"],
)
case(
    "collapse-prelu",
    lambda s, x: s.Sub(s.Relu(x), s.Mul(SLOPES, s.Relu(s.Neg(x)))),
    ends_with=["Conv", "PRelu"],
)
case(
    "collapse-sigmoid",
    lambda s, x: s.Reciprocal(s.Add(1.0, s.Exp(s.Neg(x)))),
    ends_with=["Conv", "Sigmoid"],
)
for name in ("Mish", "Selu", "Celu", "Softsign"):
    case(f"spell-activation {name}", op(name))
case("spell-activation Shrink", op("Shrink", bias=0.5))
case("fold-into-conv", op("BatchNormalization", *[SLOPES.ravel()] * 4), ends_with=["Conv"])
case(
    "fold-into-conv grouped",
    lambda s, x: s.Mul(deconv((2, 2), 16)(s, x), SLOPES),
    ends_with=["ConvTranspose"],
)
case(
    "fold-into-conv concat",
    lambda s, x: s.Sub(1.0, s.Concat(twin(s, x), twin(s, x), axis=1)),
    ends_with=["Concat"],
)
case(
    "hoist-activation",
    lambda s, x: s.Relu(s.MaxPool(x, kernel_shape=[2, 2])),
    ends_with=["Conv", "Relu", "MaxPool"],
)
case(
    "fold-into-next-conv",
    lambda s, x: twin(s, s.Add(s.Mul(s.Tanh(x), SLOPES), 0.3)),
    options=OPTIMIZE,
    ends_with=["Tanh", "Conv"],
)
case(
    "scale-before-relu",
    lambda s, x: s.Mul(s.Relu(x), SLOPES),
    options=OPTIMIZE,
    ends_with=["Conv", "Relu"],
)
case("drop-neutral", lambda s, x: s.Mul(s.Tanh(x), 1.0), ends_with=["Tanh"])
case("pair-operands", lambda s, x: s.Mean(x, twin(s, x), twin(s, x)))
case("extremum-of-maps", lambda s, x: s.Min(x, twin(s, x), twin(s, x)))
case("extremum-of-maps constant", op("Max", SLOPES))
case("lay-out maximum of signals", lambda s, x: s.Max(x, s.conv(x, 16, 16, [1])), shape=SIGNAL)
case(
    "extremum-by-relu",
    lambda s, x: s.Min(*(s.Cast(s.Greater(x, level), to=1) for level in (0.0, 0.5))),
    platform="rk3588",
    options=without("extremum-of-maps"),
)
case("subtract-as-add", lambda s, x: s.Sub(s.noise(20), s.Tanh(x)))
case("power-as-products", op("Pow", 5.0))
case("root-as-power", lambda s, x: s.Sqrt(positive(s, x)))
case(
    "divide-by-root",
    lambda s, x: s.Div(x, s.Sqrt(s.Add(s.Abs(s.conv(x, 16, 1)), 1e-3))),
    ends_with=["Pow", "Mul"],
)
for name in ("Ceil", "Tan", "Cosh"):
    case(
        f"use-related-function {name}",
        lambda s, x, name=name: s.node(name, s.Tanh(x)),
        platform="rk3588",
    )
case(
    "read-gated-activation",
    lambda s, x: s.Mul(s.Mul(x, 0.5), s.Add(s.Erf(s.Mul(x, 0.5**0.5)), 1.0)),
    ends_with=["Div", "Erf", "Add", "Mul", "Mul"],
)


def safe_softmax(s, x):
    odds = s.Softmax(s.Add(x, s.Where(flags(s), 0.0, -np.inf)), axis=-1)
    return s.Where(s.IsNaN(odds), 0.0, odds)


case("simplify-logic", lambda s, x: s.Where(s.Equal(s.Cast(flags(s), to=7), 0), 0.0, x))
case("drop-nan-guard", safe_softmax)
case("drop-nan-guard rk3588", safe_softmax, **FULL)
# NaN only on the hard inputs, since toolkit 2.3.2 cannot calibrate on one.
case("nan-as-inequality", lambda s, x: s.Where(s.IsNaN(s.Sqrt(s.Add(x, 50.0))), 0.0, x), **FULL)
case(
    "mask-as-floats",
    lambda s, x: twin(s, s.Where(s.Greater(s.input(1, 1, 1, 20), 0.0), x, 0.5)),
    options={"host_head": True},
)
case(
    "fold-stored-weights",
    lambda s, x: s.Conv(x, s.DequantizeLinear(np.eye(16, dtype=np.int8)[..., None, None], 0.3)),
)
case(
    "fold-into-linear",
    lambda s, x: s.Mul(linear(s, s.Tanh(x), 20, 20), GAIN),
    options=OPTIMIZE,
    ends_with=["Transpose", "Conv", "Transpose"],
    **FULL,
)
case(
    "scale-at-the-source",
    lambda s, x: s.Mul(s.MatMul(twin(s, x), s.Transpose(x, perm=[0, 1, 3, 2])), 0.2),
    options=OPTIMIZE,
    ends_with=["MatMul", "Reshape"],
    **FULL,
)
case(
    "select-by-blending",
    lambda s, x: s.Where(np.arange(20) % 3 > 0, x, s.Tanh(x)),
    options=without("select-between-maps"),
)
case(
    "select-between-maps",
    lambda s, x: s.Where(s.input(1, 16, 12, 20, dtype="bool"), x, s.GlobalMaxPool(x)),
    **FULL,
)


def in_doubles(s, x):
    scaled = s.Mul(s.Cast(x, to=TensorProto.DOUBLE), s.Cast(SLOPES, to=TensorProto.DOUBLE))
    return s.Cast(s.Max(scaled, s.Tanh(scaled)), to=TensorProto.FLOAT)


case("compute-in-float32", in_doubles)
case("scale-by-constant", lambda s, x: s.Add(s.Mul(y := s.Reshape(x, [1, 8, 24, 20]), -2.0), y))
case("lay-out doubled", lambda s, x: [x, s.Add(y := s.input(4, 3), y)])
case("drop-round-trip", lambda s, x: s.Tanh(s.Cast(s.Cast(x, to=11), to=1)))
case(
    "split-matmul wide heads",
    lambda s, x: s.MatMul(x, s.features(1, 3, 784, 32)),
    shape=(1, 3, 32, 784),
    platform="rv1106",
)
case(
    "split-matmul heads",
    lambda s, x: s.MatMul(s.Transpose(x, perm=[0, 1, 3, 2]), s.features(1, 4, 1100, 8)),
    shape=(1, 4, 1100, 8),
    platform="rv1106",
)
case("clip-as-extremes", lambda s, x: s.Clip(x, s.ReduceMean(x, keepdims=0), 0.5))
case(
    "lift-scalar",
    lambda s, x: s.Cast(s.Greater(x, s.ReduceMean(x, keepdims=0)), to=1),
    platform="rk3588",
)


def softplus_with_guard(s, x, beta=1.0):
    """As torch's newer exporter writes it."""
    scaled = s.Mul(x, beta)
    return s.Where(s.Greater(scaled, 20.0), x, s.Div(s.Softplus(scaled), beta))


CLASSES = 100  # toolkit 2.3.2 corrupts its heap on a lookup with under 2 kB of weights in all


def one_hot(s, x, draw):
    codes = draw(s, s.input(1, 192, dtype="int32"))
    return s.Add(x, s.Reshape(s.MatMul(codes, s.noise(CLASSES, 20)), [1, 16, 12, 20]))


def compared_with_classes(s, ids):
    return s.Cast(s.Equal(s.Unsqueeze(ids, [2]), np.arange(CLASSES, dtype="int32")), to=1)


case("drop-softplus-guard", softplus_with_guard, ends_with=["Softplus"])
case("drop-softplus-guard beta", lambda s, x: softplus_with_guard(s, x, 2.5), **RV1106)
case("divide-computed-ones", lambda s, x: s.Reciprocal(s.Add(s.Sigmoid(x), 0.5)))
case("divide-computed-ones row", lambda s, x: s.Div(s.noise(20), s.Softplus(x)), **RV1106)
case(
    "divide-computed-ones of a layer",
    lambda s, x: s.Div(2.0, s.Conv(s.Sigmoid(x), np.ones((4, 16, 1, 1)))),
)
case("divide-layers-results", lambda s, x: s.Div(s.Exp(x), s.Exp(s.conv(x, 16, 16))), **RV1106)
case(
    "divide-layers-results inputs",
    lambda s, x: s.Add(x, s.Div(s.input(12, 20), s.Softplus(s.input(12, 20)))),
)
for exponent in (-0.75, -0.5, 0.5, 1.5, -4 / 3):
    case(
        f"power-by-iteration {exponent:.2f}",
        lambda s, x, exponent=exponent: s.Pow(s.Add(s.Mul(x, x), 1.0), exponent),
        options={"toolkit": "2.3.2"},
    )
case("look-up-one-hot", lambda s, x: one_hot(s, x, compared_with_classes))
case(
    "multiply-table",
    lambda s, x: one_hot(s, x, lambda s, ids: s.OneHot(ids, np.int32(CLASSES), [0.0, 1.0])),
    **RV1106,
)
case(
    "look-up-one-hot smoothed",
    lambda s, x: one_hot(s, x, lambda s, ids: s.OneHot(ids, np.int32(CLASSES), [0.1, 1.0])),
)
