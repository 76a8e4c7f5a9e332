"""A probe for each trap, for `python -m benchmarks.profile`: a model on which the toolkit fails."""

import numpy as np

from sketches import cases, parts
from sketches.parts import op, requantized
from sketches.probes.edges import between, pool
from sketches.sketch import sketch


def of_case(name):
    return cases.CASES[name].model


def interleaved_zeros(s, x):
    return s.conv(s.Reshape(s.Pad(x, [0] * 7 + [4]), [1, 4, 1, 100]), 4, 4, (1, 2))


def batched_lstm(s):
    weights = s.noise(1, 32, 8), s.noise(1, 32, 8), s.noise(1, 64)
    return s.LSTM(s.Tanh(s.input(4, 5, 8)), *weights, hidden_size=8)


def steps_as_columns(s):
    weights = s.noise(1, 128, 19), s.noise(1, 128, 32), s.noise(1, 256)
    steps = s.Reshape(s.LSTM(s.input(24, 1, 19), *weights, hidden_size=32), [1, 24, 1, 32])
    return s.conv(s.Transpose(steps, perm=[0, 3, 2, 1]), 32, 8)


def unlike_rows_joined(s):
    rows = (s.Reshape(s.features(1, 32, 8, width), [1, 32, 1, -1]) for width in (8, 4))
    return s.conv(s.Concat(*rows, axis=3), 32, 8)


def after(draw, *shape):
    """The operator behind a layer, and as the model's last."""
    return lambda: sketch(lambda s: draw(s, s.features(*shape)))


def one_query_few_keys(s, query):
    scores = s.MatMul(s.Tanh(query), s.Tanh(s.input(1, 4, 32, 16)))
    odds = s.Softmax(s.Add(scores, s.Tanh(s.input(1, 1, 1, 16))), axis=-1)
    return s.MatMul(odds, s.Tanh(s.input(1, 4, 16, 32)))


def on_input(draw, *shape):
    return lambda: sketch(lambda s: draw(s, s.input(*shape)))


def also_quantized(draw):
    """In a file in which something else is quantized."""
    return lambda s, x: [draw(s, x), requantized(s, s.input(1, 8, 4, 4))]


def joined_on_six_axes(s, x):
    ends = s.noise(1, 1, 20, 1, 9, 9), s.noise(2, 1, 20, 1, 9, 9)
    return s.Concat(ends[0], s.Reshape(x, [3, 1, 20, 1, 9, 9]), ends[1], axis=0)


# These build. They count as a failure where the toolkit's simulator gives other numbers.
MISCOMPILED = {
    "pool-larger-than-map": after(pool(5, 5, pads=[2] * 4), 1, 8, 4, 4),
    "pad-lost-in-pool": on_input(
        lambda s, x: pool(2, 2)(s, s.Pad(x, [0, 0, 1, 1] * 2)), 1, 16, 8, 8
    ),
    "dilated-depth": on_input(
        lambda s, x: s.conv(x, 4, 8, (3, 3, 3), dilations=[2, 1, 1]), 1, 4, 8, 6, 6
    ),
    "dead-channel-padded": of_case("precompute-dead-channels"),
}
TRAPS = MISCOMPILED | {
    "steps-swapped-by-reshape": lambda: sketch(steps_as_columns),
    "moves-within-an-axis": after(
        lambda s, x: s.conv(
            s.Reshape(
                s.Transpose(s.Reshape(x, [18, 40, 1, 30]), perm=[0, 3, 2, 1]), [2, 9, 1, 1200]
            ),
            9,
            8,
        ),
        6,
        120,
        1,
        30,
    ),
    "reshapes-joined": lambda: sketch(unlike_rows_joined),
    "div-of-planes": of_case("divide-layers-results"),
    "modulated-norm": of_case("isolate-layer norm"),
    "tensor-on-both-sides": of_case("isolate-factor"),
    "transposes-joined": lambda: sketch(lambda s: parts.listed(s, (80, 40, 20), 20, 10)),
    "part-read-thrice": after(parts.partly_rotated, 1, 8, 40, 36),
    "uncalibrated-scalar": on_input(also_quantized(lambda s, x: s.Mul(x, s.input())), 1, 8, 4, 4),
    "dequantized-and-reshaped": on_input(
        lambda s, x: [
            s.Add(y := requantized(s, x), s.Tanh(y)),
            s.Reshape(y, [1, 1, 1, 1]),
            requantized(s, s.input(1)),
        ],
        1,
    ),
    "scaled-copy-added": on_input(
        lambda s, x: s.Add(s.Mul(y := s.Reshape(x, [6, 1, 640]), -2.0), y), 1, 8, 32, 15
    ),
    "scale-between-reshapes": on_input(
        lambda s, x: s.Reshape(
            s.conv(s.Reshape(x, [1, 16, 12, 2]), 16, 16, group=16), [1, 64, 3, 2]
        ),
        *(1, 64, 3, 2),
    ),
    "gathers-joined": lambda: sketch(
        lambda s: s.Concat(
            *(s.Gather(s.input(1, 1, 7, 7), [0, 3, 6], axis=2) for _ in range(3)), axis=2
        )
    ),
    "two-gathers-joined": after(
        lambda s, x: s.Concat(*(s.Gather(y, [5, 1, 9], axis=1) for y in (x, s.Tanh(x))), axis=1),
        1,
        16,
        8,
        8,
    ),
    "one-query-few-keys": on_input(one_query_few_keys, 1, 4, 1, 32),
    "output-read-by-gru": after(
        lambda s, x: [x, s.GRU(x, s.noise(1, 12, 3), s.noise(1, 12, 4), hidden_size=4)], 8, 8, 3
    ),
    "quantized-input-turned": on_input(
        lambda s, x: s.Tanh(s.Transpose(requantized(s, x), perm=[0, 2, 1])), 1, 24, 16
    ),
    "overpadded-volume": on_input(
        lambda s, x: s.conv(x, 2, 8, (2, 1, 3), pads=[0, 2, 0, 1, 0, 0]), 1, 2, 6, 2, 10
    ),
    "peak-in-quantized-file": on_input(also_quantized(op("GlobalMaxPool")), 1, 16, 17, 8),
    "six-axes-joined": on_input(joined_on_six_axes, 3, 20, 9, 9),
    "quantized-volume": on_input(
        lambda s, x: requantized(s, s.Transpose(x, perm=[0, 5, 1, 2, 4, 3])), 1, 1, 5, 6, 5, 1
    ),
    "product-with-a-vector": after(lambda s, x: s.MatMul(x, s.features(1, 7, 5, 1)), 1, 7, 3, 5),
    "two-way-gru-of-a-batch": on_input(parts.two_way_gru, 4, 3, 8),
    "classes-cut-from-softmax": after(
        lambda s, x: s.Slice(s.Softmax(x, axis=1), [2], [8], [1]), 1, 8, 4, 6
    ),
    "inner-channels-cut": on_input(parts.two_channels, 1, 8, 6, 6),
    "length-in-quantized-file": on_input(also_quantized(op("ReduceL2", [2])), 1, 1, 12, 2),
    "normalized-single-channel": on_input(lambda s, x: s.Add(s.Mul(x, 0.7), 0.2), 3, 1, 3, 3),
    "pad-moved-to-channels": on_input(
        lambda s, x: s.Pad(s.MatMul(x, s.noise(3, 8)), [0] * 7 + [64]), 1, 3, 3, 3
    ),
    "lstm-of-odd-batch": lambda: sketch(batched_lstm),
    "conv-of-long-batch": on_input(lambda s, x: s.conv(x, 16, 16, (3,), pads=[1, 1]), 40, 16, 512),
    "conv-of-many-columns": on_input(lambda s, x: s.conv(x, 8, 8, (3, 1)), 18, 8, 17, 1),
    "pool-overhanging": after(pool(1, 5, pads=[0, 1, 0, 2]), 1, 8, 4, 3),
    "conv-of-padding-alone": on_input(
        lambda s, x: s.conv(x, 2, 8, (1, 3), pads=[2, 0, 0, 4], strides=[3, 2]), 2, 2, 1, 5
    ),
    "grouped-volume": after(lambda s, x: s.conv(x, 8, 8, (2, 2, 2), 2), 1, 8, 5, 6, 7),
    "padded-volume": after(
        op("AveragePool", kernel_shape=[3] * 3, pads=[1] * 6, count_include_pad=1), 1, 8, 5, 6, 7
    ),
    "batch-swapped-by-reshape": after(op("Reshape", [8, 1, 1, 2]), 1, 8, 1, 2),
    "columns-shifted-by-reshape": after(op("Reshape", [1, 3, 8, 1]), 3, 8, 1, 1),
    "batch-transposed": after(op("Transpose", perm=[1, 0, 2, 3]), 13, 3, 2, 5),
    "choice-of-one-value": on_input(lambda s, x: s.Where(s.Greater(x, 0.0), s.Tanh(x), -2.0), 1),
    "float-input-of-quantized-file": on_input(
        lambda s, x: [s.Tanh(x), s.conv(requantized(s, s.input(1, 8, 4, 4)), 8, 8)], 8, 4
    ),
    "few-channels-first": on_input(
        lambda s, x: s.ConvTranspose(x, s.noise(3, 8, 2, 2), strides=[2, 2]), 1, 3, 17, 2
    ),
    "dequantized-output-read": on_input(
        lambda s, x: [y := requantized(s, x), s.Sigmoid(y)], 1, 8, 4, 4
    ),
    "lstm-without-bias": of_case("write-out-bias"),
    "lstm-without-cell-state": of_case("write-out-states"),
    "softmax-after-where": of_case("isolate-layer softmax"),
    "unaligned-reshape": lambda: between(interleaved_zeros, 1, 4, 20, 1),
    "unaligned-pad": lambda: between(lambda s, x: s.Pad(x, [0, 0, 1, 2] * 2), 1, 8, 12, 20),
    "repeated-part": lambda: sketch(
        lambda s: s.Reshape(
            s.Concat(x := s.Reshape(s.features(1, 8, 4, 4), [1, 8, 1, 16]), x, axis=2),
            [1, 16, 4, 4],
        )
    ),
    "irregular-where": of_case("select-between-maps"),
    "infinite-constant": lambda: between(
        lambda s, x: s.Max(np.float32([-np.inf, 0] * 4), x), 1, 16, 8, 8
    ),
    "slices-rejoined": of_case("keep-pieces-apart"),
    "relu-after-irregular-broadcast": of_case("isolate-layer"),
    "conv-of-reshaped-vector": lambda: sketch(lambda s: s.features(1, 16, 1)),
    "pool-after-large-pad": of_case("isolate-layer pool"),
    "large-planes-formed": of_case("reshape-through-batch"),
    "short-vector-layer": on_input(lambda s, x: s.MatMul(x, s.noise(64, 64)), 1, 64),
    "padded-rows": of_case("isolate-pads"),
    "high-map": lambda: between(
        lambda s, x: s.conv(s.Relu(s.conv(x, 32, 32, (7, 1))), 32, 32, (7, 1)), 1, 32, 24000, 1
    ),
}
