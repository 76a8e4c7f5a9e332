"""Convolutions, pools and maps that are too large."""

import numpy as np

from sketches.cases.case import FULL, OPTIMIZE, case, without
from sketches.parts import SIGNAL, SQUARE, conv, deconv, linear, op, stage

case("write-out-pads", deconv((3, 3), strides=[2, 2], auto_pad="SAME_UPPER"))
case("drop-dead-taps", conv((3, 3), dilations=[36, 36], pads=[36] * 4), ends_with=["Conv"])
case("split-kernel dense", conv((33, 3), pads=[16, 1, 16, 1]), shape=SQUARE)
case("split-kernel depthwise", conv((11, 11), 16, pads=[5] * 4))
case("split-kernel dilated", conv((3, 3), dilations=[34, 34], pads=[34] * 4), shape=SQUARE)
case("extract-pads", conv((3, 3), pads=[20, 0, 1, 17]), ends_with=["Pad", "Conv"])
case("isolate-pads", conv((1, 1), pads=[2, 0, 1, 0]), platform="rk3576")
case("slice-volume", conv((3, 3, 3), strides=[9, 1, 1]), shape=(1, 16, 12, 6, 6))


def on_frames(kernel, **attributes):
    """A clip as video models take it: [N, frames, C, H, W]."""

    def draw(s, x):
        clip = s.Transpose(s.input(1, 5, 3, 12, 8), perm=[0, 2, 1, 3, 4])
        return [x, s.conv(clip, 3, 8, kernel, **attributes)]

    return draw


case("stack-frames", on_frames((2, 4, 4), strides=[2, 4, 4]))
case("stack-frames padded", on_frames((3, 3, 3), pads=[1, 1, 0, 2, 1, 1]))
case("widen-first-layer", lambda s, x: [x, s.conv(s.input(1, 3, 8, 2000), 3, 8, (7, 7))])
case(
    "repeat-channels",
    lambda s, x: s.conv(x, 64, 128, (7, 7), 64),
    shape=(1, 64, 20, 20),
    options=OPTIMIZE,
)
case(
    "separate-groups",
    lambda s, x: s.Relu(s.conv(x, 256, 256, (3, 3), 32, pads=[1] * 4)),
    shape=(1, 256, 7, 7),
)
case(
    "separate-groups with a remainder",
    lambda s, x: s.conv(x, 276, 184, (3, 3), 23, strides=[2, 2]),
    shape=(1, 276, 9, 9),
)
case(
    "fold-stride",
    conv((9, 9), strides=[9, 9]),
    shape=SQUARE,
    options=without("frame-input", "split-stride"),
)
case("stack-taps", lambda s, x: s.conv(x, 1, 16, (101,)), shape=(1, 1, 900))
case("frame-input", lambda s, x: s.conv(x, 1, 32, (200,), strides=[83]), shape=(1, 1, 2000))
case("split-stride", conv((3, 3), 16, strides=[11, 8]), shape=SQUARE)
case(
    "fold-signal",
    conv((5,), dilations=[40], pads=[160, 0]),
    shape=SIGNAL,
    options=without("split-kernel"),
)
case(
    "crop-output",
    deconv((3, 3), strides=[2, 2], pads=[4] * 4),
    options=without("deconv-by-phases", "insert-zeros"),
)
case(
    "split-groups",
    deconv((2, 2), 2, strides=[2, 2]),
    options=without("deconv-by-phases", "insert-zeros"),
)
case("insert-zeros", deconv((3, 3), strides=[2, 2], dilations=[5, 5]))
case("deconv-by-phases", deconv((20,), strides=[10], pads=[5, 5]), shape=(1, 16, 30))
case(
    "deconv-by-phases optimized",
    deconv((16, 16), strides=[8, 8]),
    shape=(1, 16, 6, 6),
    options=OPTIMIZE,
)
case(
    "deconv-by-axes",
    deconv((32, 2), 16, strides=[16, 2]),
    options=without("deconv-by-phases", "insert-zeros"),
)
case("pad-for-ceil-mode", op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1))
case("cascade-max-pool", op("MaxPool", kernel_shape=[13, 13], pads=[6] * 4))
case("cascade-max-pool prime", op("MaxPool", kernel_shape=[11, 11], strides=[11, 11]), shape=SQUARE)
case("max-of-shifts", op("MaxPool", kernel_shape=[3, 3], dilations=[2, 2], pads=[1] * 4))
case("average-as-conv", op("AveragePool", kernel_shape=[3, 3], pads=[1] * 4))
case(
    "average-as-conv large",
    op("AveragePool", kernel_shape=[20, 20], strides=[20, 20]),
    shape=SQUARE,
)
case("lp-pool-as-average", op("LpPool", kernel_shape=[2, 3]))
case("lp-pool-as-average global", op("GlobalLpPool"))
case(
    "cascade-max-pool small map",
    op("MaxPool", kernel_shape=[13, 13], pads=[6] * 4),
    shape=(1, 16, 5, 5),
)
case(
    "tile-window wide",
    op("MaxPool", kernel_shape=[1, 3]),
    shape=(1, 8, 1, 9000),
    platform="rk3576",
    options=without("max-of-shifts"),
)
case("split-kernel rk3566", conv((11, 11), 16, pads=[5] * 4), platform="rk3566")
case("insert-zeros rk3562", deconv((3, 3), strides=[2, 2], dilations=[5, 5]), platform="rk3562")
case("stft-as-conv", lambda s, x: s.STFT(s.Reshape(x, [1, -1, 1]), 24, np.hanning(48), 48))
case("dft-as-matmul", lambda s, x: s.DFT(s.Reshape(x, [96, 20, 2]), inverse=1))
case("stand-upright", lambda s, x: s.Relu(s.conv(x, 8, 8, (3,), pads=[1, 1])), shape=(1, 8, 20000))
case("transpose-by-rows", lambda s, x: s.conv(x, 8, 8, (3, 3)), shape=(1, 8, 3, 17000))
case(
    "pad-the-ends",
    lambda s, x: s.Tanh(s.Pad(s.Tanh(x), [0, 0, 5, 0, 0, 0, 9, 0])),
    shape=(1, 8, 9000, 1),
)
case(
    "tile-window",
    op("MaxPool", kernel_shape=[3, 1]),
    shape=(1, 8, 9000, 1),
    options=without("max-of-shifts"),
)
case("refold-elementwise", lambda s, x: [x, s.Tanh(s.input(1500, 2, 3, 1))])
case("split-matmul", lambda s, x: [x, s.MatMul(s.input(1, 4, 2), s.noise(2, 9000))])
case(
    "split-matmul of a prime count",
    lambda s, x: [x, s.Gemm(s.input(1, 4), s.noise(10007, 4), s.noise(10007), transB=1)],
)
case(
    "split-matmul scaled",
    lambda s, x: [x, s.Gemm(s.input(1, 4), s.noise(4, 9000), s.noise(1), alpha=0.5, beta=2.0)],
)
case("bias-wide-layer", lambda s, x: [x, linear(s, s.input(1, 4), 4, 10007)])
case(
    "pool-volume-by-planes",
    op("MaxPool", kernel_shape=[2, 3, 3], strides=[2, 2, 2], pads=[0, 1, 1] * 2),
    shape=(1, 8, 4, 10, 10),
)
case("split-filters", lambda s, x: s.conv(x, 16, 9000), shape=(1, 16, 2, 2))
case(
    "insert-zeros masking",
    lambda s, x: s.ConvTranspose(x, s.noise(24, 24, 3), strides=[6], dilations=[3]),
    shape=(1, 24, 5),
    **FULL,
)
case("run-in-strips", stage, shape=SQUARE, way=1)
case(
    "pool-channels-apart",
    op("MaxPool", kernel_shape=[7, 7]),
    shape=(1, 96, 7, 254),
    options=without("max-of-shifts"),
)


def pruned(s, x):
    weight, bias = s.noise(16, 16, 1, 1), np.linspace(-3, 3, 16)
    weight[::5] = 0
    return s.Conv(x, weight, bias)


for name, source in {
    "": lambda s, x: s.LeakyRelu(pruned(s, x), alpha=0.5),
    " pooled": lambda s, x: s.MaxPool(s.Neg(pruned(s, x)), kernel_shape=[2, 2]),
    " joined": lambda s, x: s.Concat(np.full((1, 2, 12, 20), -2.0), s.conv(x, 16, 14), axis=1),
    " padded": lambda s, x: s.Sub(
        s.noise(16, 1, 1), s.Pad(s.conv(x, 16, 14), [0, 2, 0, 0, 0, 0, 0, 0], 5.0)
    ),
}.items():
    case(
        f"precompute-dead-channels{name}",
        lambda s, x, source=source: s.conv(source(s, x), 16, 16, (3, 3), 16, pads=[1] * 4),
        **FULL,
    )
