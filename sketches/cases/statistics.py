"""Norms, reductions and Softmax."""

import numpy as np

from sketches.cases.case import FULL, RV1106, case
from sketches.parts import GAIN, SLOPES, op, positive
from sketches.sketch import OLDEST_RUNTIME

NO_AXES = [np.zeros(0, np.int64)] if OLDEST_RUNTIME else []
case(
    "drop-empty-reduction",
    op("ReduceMean", *NO_AXES, noop_with_empty_axes=1),
    ends_with=["Conv"],
)
case(
    "mean-as-global-pool",
    op("ReduceMean", [-1, -2]),
    platform="rv1106",
    ends_with=["GlobalAveragePool"],
)
case("sum-as-layers", op("ReduceSum", [2]), platform="rv1106")
case("lay-out sum over far axes", op("ReduceSum", [1, 3]), platform="rv1106")
case(
    "lay-out along the width",
    lambda s, x: s.MatMul(x, s.noise(20, 5)),
    shape=(1, 16, 40, 20),
    platform="rv1106",
)
for name in ("Min", "L1", "SumSquare"):
    case(f"reduce-by-definition {name}", op(f"Reduce{name}", [3], keepdims=0))
case("reduce-by-definition LogSumExp", op("ReduceLogSumExp", [1]), platform="rk3588")
case("reduce-by-halves", lambda s, x: s.ReduceProd(positive(s, x), [2]))
case("reduce-as-pool", op("ReduceMax", [2, 3]))
case("softmax-over-channels", op("Softmax", axis=3))
case("softmax-over-channels plane", op("Softmax", axis=3), shape=(1, 4, 130, 130), **RV1106)
case(
    "add-stacked-maps",
    lambda s, x: s.ReduceSum(s.Reshape(x, [1, 2, 32, 28, 28]), [1], keepdims=0),
    shape=(1, 64, 28, 28),
)
case("softmax-over-channels tiled", op("Softmax", axis=1), shape=(1, 8, 100, 90))
case(
    "softmax-by-definition",
    lambda s, x: s.Softmax(s.conv(x, 16, 5000), axis=1),
    shape=(1, 16, 1, 4),
)
case("softmax-of-one-value", lambda s, x: s.Softmax(s.GlobalMaxPool(x), axis=3), platform="rk3588")


def spelled_norm(s, x, axis=3):
    centred = s.Sub(x, s.ReduceMean(x, [axis]))
    return s.Div(centred, s.Sqrt(s.Add(s.ReduceMean(s.Pow(centred, 2.0), [axis]), 1e-5)))


case("decompose-layer-norm", op("LayerNormalization", GAIN, GAIN))
case("decompose-layer-norm map", op("LayerNormalization", np.tile(GAIN, (12, 1)), axis=2))
case("read-norm", spelled_norm, platform="rk3588", ends_with=["LayerNormalization"])
case("decompose-layer-norm channels", lambda s, x: spelled_norm(s, x, 1))
case(
    "decompose-layer-norm rms",
    lambda s, x: s.Div(x, s.Sqrt(s.Add(s.ReduceMean(s.Mul(x, x), [3]), 1e-5))),
)
case(
    "fold-into-norm",
    lambda s, x: s.Add(s.Mul(spelled_norm(s, x), GAIN), GAIN),
    platform="rk3588",
    ends_with=["LayerNormalization"],
)
case("decompose-instance-norm", op("InstanceNormalization", SLOPES.ravel(), SLOPES.ravel()))
case("decompose-lp-norm", op("LpNormalization", axis=1))
case("decompose-lp-norm l1", op("LpNormalization", axis=3, p=1))
case("decompose-lrn", op("LRN", size=5, alpha=0.5))
case("decompose-mean-variance", op("MeanVarianceNormalization"))


def keras_norm(s, x):
    mean = s.ReduceMean(x, [3])
    centred = s.Sub(x, mean)
    variance = s.ReduceMean(s.Mul(centred, centred), [3])
    factor = s.Mul(s.Reciprocal(s.Sqrt(s.Add(variance, 1e-3))), GAIN)
    return s.Add(s.Mul(x, factor), s.Sub(GAIN, s.Mul(mean, factor)))


def unit_length(s, x):
    return s.Mul(x, s.Reciprocal(s.Sqrt(s.Max(s.ReduceSum(s.Mul(x, x), [1]), 1e-12))))


def group_norm(s, x, groups=4):
    y = s.InstanceNormalization(s.Reshape(x, [1, groups, -1]), np.ones(groups), np.zeros(groups))
    return s.Add(s.Mul(s.Reshape(y, [1, 16, 12, 20]), SLOPES), SLOPES)


case("read-keras-norm", keras_norm, ends_with=["LayerNormalization"], **FULL)
case("read-l2-norm", unit_length, ends_with=["ReduceL2", "Clip", "Expand", "Div"], **FULL)
case("decompose-l2-norm", unit_length)
case("decompose-l2-norm offset", lambda s, x: s.Div(x, s.Add(s.ReduceL2(x, [3]), 1e-6)))
case("decompose-instance-norm groups", group_norm)
case("softmax-over-channels wide", op("Softmax", axis=1), shape=(1, 2, 1, 3160))
case(
    "softmax-by-definition tiled",
    lambda s, x: s.Softmax(s.conv(x, 16, 8200), axis=1),
    shape=(1, 16, 1, 1),
)
case("log-softmax-by-definition", op("LogSoftmax", axis=1), options={"approximate": True})
for reverse in (0, 1):
    case(
        f"lay-out running sum {reverse}",
        op("CumSum", -2, reverse=reverse, exclusive=reverse),
        shape=(3, 4, 5, 1),
    )
case("hardmax-over-channels", lambda s, x: s.Hardmax(s.Flatten(x)), shape=(1, 8, 6, 10), **FULL)
case("root-of-squares", lambda s, x: s.Sqrt(s.Add(s.ReduceSum(s.Mul(x, x), [1]), 1e-5)))


def magnitude(s, x):
    real, imaginary = s.conv(x, 16, 8), s.conv(x, 16, 8)
    return s.Sqrt(s.Add(s.Mul(real, real), s.Mul(imaginary, imaginary)))


case("magnitude-by-rotations", magnitude)


def norm_by_moments(s, x):
    """As Flax writes it."""
    mean = s.ReduceMean(x, [1])
    variance = s.Max(0.0, s.Sub(s.ReduceMean(s.Mul(x, x), [1]), s.Mul(mean, mean)))
    factor = s.Mul(s.Reciprocal(s.Sqrt(s.Add(variance, 1e-6))), s.noise(16, 1, 1))
    return s.Mul(s.Sub(x, mean), factor)


case("read-flax-norm", norm_by_moments, options={"toolkit": "2.3.2"})
