"""A probe for each measured bound, for `python -m benchmarks.profile`.

It draws a model in which the bounded quantity is n, or just below.
"""

import math

from sketches.sketch import sketch


def between(draw, *shape):
    """The operator between two layers, as it stands in a network."""

    def light(s, x, channels, rank):
        return s.conv(x, channels, channels, [1] * (rank - 2), group=channels)

    return sketch(lambda s: s.Tanh(draw(s, light(s, s.input(*shape), shape[1], len(shape)))))


def dilated(n, group):
    dilation = min((math.isqrt(n - 20 * 49) - 1) // 6, 31)
    side = 6 * dilation + 4
    return between(
        lambda s, x: s.conv(x, 16, 16, (7, 7), group, dilations=[dilation] * 2), 1, 16, side, side
    )


def buffered(n):
    channels = max(n // 169 // 16, 1) * 16  # the dilated kernel covers 13 x 13
    return between(
        lambda s, x: s.conv(x, channels, 16, (3, 3), dilations=[6, 6]), 1, channels, 28, 28
    )


def at_opset(n):
    model = sketch(lambda s: s.features(1, 8, 4, 4))
    model.opset_import[0].version = n  # afterwards, since onnxruntime may not know it
    return model


def upright_output(n):
    return sketch(lambda s: s.Reshape(s.features(1, 8, n, 1), [1, 8, n]))


def regrouped(n):
    return between(
        lambda s, x: s.conv(s.Reshape(x, [1, 16, n // 32, 32]), 16, 8), 1, 32, n // 32, 16
    )


def pool(*kernel, **attrs):
    return lambda s, x: s.MaxPool(x, kernel_shape=kernel, **attrs)


def gate(s, x):
    return s.Mul(x, s.Tanh(x))


BOUNDS = {
    "model.opset": at_opset,
    "model.input_width": lambda n: sketch(lambda s: s.Tanh(s.input(1, 3, 2, n))),
    "model.input_height": lambda n: sketch(lambda s: s.Mul(s.input(1, 1, n, 1), -1.0)),
    "model.input_batch": lambda n: sketch(lambda s: s.conv(s.input(n, 1, 3, 1), 1, 2)),
    "model.output_length": upright_output,
    "model.output_rank": lambda n: sketch(
        lambda s: s.Reshape(s.features(1, 8, 4, 4), [2] * (n - 1) + [-1])
    ),
    "conv.footprint": lambda n: dilated(n, 1),
    "conv.buffer": buffered,
    "depthwise.footprint": lambda n: dilated(n, 16),
    "deconv.lead": lambda n: between(
        lambda s, x: s.ConvTranspose(x, s.noise(8, 8, n + 1, n + 1), strides=[2, 2]), 1, 8, 6, 6
    ),
    "pool.dilation": lambda n: between(pool(3, 3, dilations=[n, n]), 1, 8, 16, 16),
    "tensor.width": lambda n: between(gate, 1, 8, 2, n),
    "tensor.copy_width": lambda n: between(lambda s, x: s.Slice(x, [3], [n], [3]), 1, 8, 1, n),
    "matmul.columns": lambda n: sketch(lambda s: s.MatMul(s.input(1, 4, 16), s.noise(16, n))),
    "pool.buffer": lambda n: between(pool(7, 3), 1, 96, 7, n // (96 * 7)),
    "pool.width": lambda n: between(pool(1, 3), 1, 8, 2, n),
    "tensor.pool_width": lambda n: between(
        lambda s, x: s.Pad(x, [0, 0, 0, 2] * 2), 1, 16, 2, n - 4
    ),
    "tensor.height": lambda n: between(pool(3, 1), 1, 8, n, 2),
    "tensor.channels": lambda n: between(gate, 1, n, 2, 2),
    "tensor.batch": lambda n: between(gate, n, 8, 2, 2),
    "reshape.positions": lambda n: between(
        lambda s, x: s.conv(s.Reshape(x, [1, 8, n // 128, 128]), 8, 8, (3, 3)), 1, 8, n // 256, 256
    ),
    "softmax.positions": lambda n: between(lambda s, x: s.Softmax(x, axis=1), 1, 8, n // 64, 64),
    "softmax.classes": lambda n: between(lambda s, x: s.Softmax(x, axis=1), 1, n, 1, 4),
    "softmax.vector": lambda n: sketch(lambda s: s.Softmax(s.Tanh(s.input(1, n)), axis=1)),
    "softmax.plane": lambda n: between(lambda s, x: s.Softmax(x, axis=3), 1, 16, n // 100, 100),
    "softmax.width": lambda n: between(lambda s, x: s.Softmax(x, axis=1), 1, 2, 1, n),
    "reshape.on_npu": regrouped,
}
# Past these a layer moves to the CPU, which counts as a failure although the chip may have it.
MUST_STAY_ON_NPU = {"reshape.on_npu", "slices-rejoined", "softmax-after-where", "unaligned-reshape"}
