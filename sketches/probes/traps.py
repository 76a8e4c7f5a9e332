"""A probe for each trap, for `python -m benchmarks.profile`: a model on which the toolkit fails."""

import numpy as np

from sketches import cases, parts
from sketches.parts import op, requantized
from sketches.probes.edges import between, pool
from sketches.sketch import sketch


def of_case(name):
    return cases.CASES[name].model


def attention_output(s):
    q, k, v = (s.features(1, 2, 24, 16) for _ in "qkv")
    return s.MatMul(s.Softmax(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v)


def shifted_sum(s):
    total = s.Add(*(parts.linear(s, s.input(1, 16, 32), 32, 32) for _ in "ab"))
    x = s.Transpose(s.Reshape(total, [1, 16, 1, 32]), perm=[0, 3, 2, 1])
    return [total, s.Add(x, s.Conv(x, s.noise(1, 32, 1, 1)))]


def interleaved_zeros(s, x):
    return s.conv(s.Reshape(s.Pad(x, [0] * 7 + [4]), [1, 4, 1, 100]), 4, 4, (1, 2))


def batched_lstm(s):
    weights = s.noise(1, 32, 8), s.noise(1, 32, 8), s.noise(1, 64)
    return s.LSTM(s.Tanh(s.input(4, 5, 8)), *weights, hidden_size=8)


def box_head(s):
    """YOLO's, up to the centres and sizes of its boxes."""
    x = s.features(1, 16, 8, 8)
    bins = s.Concat(*(s.Reshape(s.conv(x, 16, 64), [1, 64, -1]) for _ in "ab"), axis=2)
    shares = s.Softmax(s.Transpose(s.Reshape(bins, [1, 4, 16, -1]), perm=[0, 2, 1, 3]), axis=1)
    sides = s.Reshape(s.Conv(shares, s.noise(1, 16, 1, 1)), [1, 4, -1])
    low = s.Sub(s.noise(1, 2, 128), s.Slice(sides, [0], [2], [1]))
    high = s.Add(s.noise(1, 2, 128), s.Slice(sides, [2], [4], [1]))
    return s.Concat(s.Div(s.Add(low, high), 2.0), s.Sub(high, low), axis=1)


def patches_and_back(s, x):
    """As MobileViT unfolds a map into patches of 2 x 2, and folds them again."""
    y = s.Reshape(s.Transpose(s.Reshape(x, [1024, 2, 16, 2]), perm=[0, 2, 1, 3]), [1, 64, 256, 4])
    y = s.Tanh(parts.linear(s, s.Reshape(s.Transpose(y, perm=[0, 3, 2, 1]), [4, 256, 64]), 64, 64))
    y = s.Reshape(s.Transpose(s.Reshape(y, [1, 4, 256, 64]), perm=[0, 3, 2, 1]), [1024, 16, 2, 2])
    return s.conv(s.Reshape(s.Transpose(y, perm=[0, 2, 1, 3]), [1, 64, 32, 32]), 64, 64)


def after(draw, *shape):
    """The operator behind a layer, and as the model's last."""
    return lambda: sketch(lambda s: draw(s, s.features(*shape)))


def on_input(draw, *shape):
    return lambda: sketch(lambda s: draw(s, s.input(*shape)))


def also_quantized(draw):
    """In a file in which something else is quantized."""
    return lambda s, x: [draw(s, x), requantized(s, s.input(1, 8, 4, 4))]


def twice(name, draw):
    return lambda s, x: s.node(name, y := draw(s, x), y)


def padded_batch_as_channels(s, x):
    x = s.Add(x, s.noise(14, 1, 1))
    y = s.Reshape(s.Pad(x, [3, 0, 3, 0, 3, 2], 0.0), [1, 17, 7, 47])
    return [x, s.Conv(y, np.ones((17, 1, 1, 1)), group=17)]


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
    "tensor-on-both-sides": of_case("isolate-factor"),
    "square-between-products": on_input(
        lambda s, x: s.MatMul(s.Mul(y := s.MatMul(x, s.noise(32, 24)), y), s.noise(24, 8)),
        1,
        20,
        32,
    ),
    "transposes-joined": lambda: sketch(lambda s: parts.listed(s, (80, 40, 20), 20, 10)),
    "part-read-thrice": after(parts.partly_rotated, 1, 8, 40, 36),
    "uncalibrated-scalar": on_input(also_quantized(lambda s, x: s.Mul(x, s.input())), 1, 8, 4, 4),
    "deviation-over-batch": after(parts.standardized, 2, 16, 6, 5),
    "mean-of-far-axes": on_input(op("ReduceMean", [1, 3]), 5, 3, 17, 2, 4),
    "axes-gained-by-gather": on_input(
        lambda s, x: s.Gather(s.conv(x, 2, 2), [[0, 0, 1], [0, 1, 1]], axis=1), 19, 2, 1, 1
    ),
    "odd-volumes-joined": on_input(
        lambda s, x: s.Reshape(s.Concat(s.noise(4, 2, 3, 14, 15), x, axis=1), [4, 5, 3, 210]),
        4,
        3,
        3,
        14,
        15,
    ),
    "dequantized-and-reshaped": on_input(
        lambda s, x: [
            s.Add(y := requantized(s, x), s.Tanh(y)),
            s.Reshape(y, [1, 1, 1, 1]),
            requantized(s, s.input(1)),
        ],
        1,
    ),
    "hollow-volume-turned": on_input(
        lambda s, x: s.Reshape(
            s.Transpose(s.ReduceL2(x, [2, 4]), perm=[4, 5, 1, 3, 2, 0]), [1, 5, 8, 1]
        ),
        *(1, 8, 3, 1, 1, 5),
    ),
    "peak-of-many-axes": on_input(
        lambda s, x: s.MatMul(s.ReduceMax(x, [1, 4], keepdims=0), s.noise(3, 7)), 3, 10, 2, 3, 9
    ),
    "mean-of-all": on_input(
        lambda s, x: s.Concat(s.input(1, 1), s.ReduceMean(x, [0, 1]), axis=1), 8, 5
    ),
    "scaled-copy-added": on_input(
        lambda s, x: s.Add(s.Mul(y := s.Reshape(x, [6, 1, 640]), -2.0), y), 1, 8, 32, 15
    ),
    "sloped-rows": on_input(
        lambda s, x: s.PRelu(s.MatMul(x, s.noise(5, 17)), s.noise(3, 1, 1)), 1, 3, 2, 5
    ),
    "column-with-row": on_input(parts.column_with_row, 34, 24),
    "scaled-product-reshaped": on_input(
        lambda s, x: s.Reshape(s.Mul(s.MatMul(x, s.input(3, 3, 4, 6)), [1.2]), [27, 2, 6, 1]),
        *(3, 3, 6, 4),
    ),
    "scale-between-reshapes": on_input(
        lambda s, x: s.Reshape(
            s.conv(s.Reshape(x, [1, 16, 12, 2]), 16, 16, group=16), [1, 64, 3, 2]
        ),
        *(1, 64, 3, 2),
    ),
    "sloped-output-added": after(
        lambda s, x: [y := s.PRelu(x, s.noise(3, 1)), s.Add(x, y)], 1, 3, 16
    ),
    "outer-pad-reshaped": on_input(padded_batch_as_channels, 14, 4, 42),
    "column-padded-first": on_input(op("Pad", [0, 2, 0, 0, 0, 0]), 3, 9, 1),
    "row-with-itself": on_input(twice("Mul", lambda s, x: s.MatMul(x, s.noise(5, 13))), 1, 5),
    "gathers-joined": lambda: sketch(
        lambda s: s.Concat(
            *(s.Gather(s.input(1, 1, 7, 7), [0, 3, 6], axis=2) for _ in range(3)), axis=2
        )
    ),
    "output-read-by-gru": after(
        lambda s, x: [x, s.GRU(x, s.noise(1, 12, 3), s.noise(1, 12, 4), hidden_size=4)], 8, 8, 3
    ),
    "columns-cut-from-input": on_input(op("Slice", [1], [5], [2]), 5, 2, 6),
    "quantized-input-turned": on_input(
        lambda s, x: s.Tanh(s.Transpose(requantized(s, x), perm=[0, 2, 1])), 1, 24, 16
    ),
    "pool-of-padded-signal": after(lambda s, x: pool(2)(s, s.Pad(x, [0] * 5 + [1])), 1, 32, 20),
    "overpadded-volume": on_input(
        lambda s, x: s.conv(x, 2, 8, (2, 1, 3), pads=[0, 2, 0, 1, 0, 0]), 1, 2, 6, 2, 10
    ),
    "peak-in-quantized-file": on_input(also_quantized(op("GlobalMaxPool")), 1, 16, 17, 8),
    "six-axes-joined": on_input(joined_on_six_axes, 3, 20, 9, 9),
    "quantized-volume": on_input(
        lambda s, x: requantized(s, s.Transpose(x, perm=[0, 5, 1, 2, 4, 3])), 1, 1, 5, 6, 5, 1
    ),
    "picks-down-columns": on_input(op("Gather", [1, 4], axis=1), 1, 7, 1),
    "negative-axis": on_input(op("LpNormalization", axis=-2), 8, 6),
    "sum-of-large-maps": on_input(op("ReduceSum", [1], keepdims=0), 1, 2, 128, 56, 56),
    "sum-of-reshaped-vector": on_input(lambda s, x: s.ReduceSum(s.Reshape(x, [32])), 1, 1, 32, 1),
    "sum-over-batch": on_input(lambda s, x: s.ReduceSum(s.conv(x, 5, 1, [3]), [0]), 8, 5, 7),
    "five-axes-transposed": after(parts.patches, 1, 3, 32, 32),
    "product-with-a-vector": after(lambda s, x: s.MatMul(x, s.features(1, 7, 5, 1)), 1, 7, 3, 5),
    "two-way-gru-of-a-batch": on_input(parts.two_way_gru, 4, 3, 8),
    "classes-cut-from-softmax": after(
        lambda s, x: s.Slice(s.Softmax(x, axis=1), [2], [8], [1]), 1, 8, 4, 6
    ),
    "single-channels-cut": on_input(parts.two_channels, 1, 8, 6, 6),
    "frames-swapped": on_input(op("Transpose", perm=[0, 2, 1, 3, 4]), 1, 2, 29, 18, 6),
    "length-in-quantized-file": on_input(also_quantized(op("ReduceL2", [2])), 1, 1, 12, 2),
    "product-of-two-vectors": after(lambda s, x: s.MatMul(x, s.features(1, 7, 5, 1)), 1, 7, 1, 5),
    "sum-of-late-axis": on_input(op("ReduceSum", [3]), 2, 9, 7, 2, 9),
    "scaled-rows": on_input(lambda s, x: s.Mul(s.MatMul(x, s.noise(7, 3)), s.noise(5, 3)), 1, 5, 7),
    "channel-of-conv": after(op("Gather", 3, axis=1), 1, 16, 8, 4),
    "negated-between-reshapes": after(
        lambda s, x: s.Reshape(s.Neg(s.Reshape(x, [1, 12, 8, 6])), [6, 2, 8, 6]), 1, 1, 1, 576
    ),
    "normalized-single-channel": on_input(op("BatchNormalization", *[[0.7]] * 4), 3, 1, 3, 3),
    "pad-moved-to-channels": on_input(
        lambda s, x: s.Pad(s.MatMul(x, s.noise(3, 8)), [0] * 7 + [64]), 1, 3, 3, 3
    ),
    "lstm-of-odd-batch": lambda: sketch(batched_lstm),
    "conv-of-many-columns": on_input(lambda s, x: s.conv(x, 8, 8, (3, 1)), 18, 8, 17, 1),
    "pool-overhanging": after(pool(1, 5, pads=[0, 1, 0, 2]), 1, 8, 4, 3),
    "conv-of-padding-alone": on_input(
        lambda s, x: s.conv(x, 2, 8, (1, 3), pads=[2, 0, 0, 4], strides=[3, 2]), 2, 2, 1, 5
    ),
    "grouped-volume": after(lambda s, x: s.conv(x, 8, 8, (2, 2, 2), 2), 1, 8, 5, 6, 7),
    "padded-volume": after(
        op("AveragePool", kernel_shape=[3] * 3, pads=[1] * 6, count_include_pad=1), 1, 8, 5, 6, 7
    ),
    "peak-of-signals": on_input(lambda s, x: s.GlobalMaxPool(s.Tanh(x)), 1, 1, 33),
    "six-axes": on_input(op("Gather", 1, axis=5), 1, 3, 13, 2, 8, 2),
    "pad-of-many-axes": on_input(
        lambda s, x: s.Reshape(
            s.Pad(s.Transpose(x, perm=[2, 0, 5, 4, 3, 1]), [0] * 9 + [1, 0, 0], -1.5), [1, -1]
        ),
        *(1, 2, 2, 1, 3, 3),
    ),
    "cut-vector": on_input(op("Slice", [2], [12], [0], [1]), 13),
    "sum-down-columns": on_input(op("CumSum", 2), 3, 4, 5, 1),
    "softmax-down-columns": on_input(op("Softmax", axis=2), 1, 16, 16, 1),
    "softmax-over-batch": on_input(op("Softmax", axis=0), 7, 16, 2, 33),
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
    "doubled-input": on_input(lambda s, x: [s.Add(x, x), s.Tanh(x)], 4, 3),
    "dequantized-output-read": on_input(
        lambda s, x: [y := requantized(s, x), s.Sigmoid(y)], 1, 8, 4, 4
    ),
    "lstm-without-bias": of_case("write-out-bias"),
    "lstm-without-cell-state": of_case("write-out-states"),
    "softmax-after-where": of_case("isolate-layer softmax"),
    "shifted-sum-as-output": lambda: sketch(shifted_sum),
    "unaligned-reshape": lambda: between(interleaved_zeros, 1, 4, 20, 1),
    "unaligned-pad": lambda: between(lambda s, x: s.Pad(x, [0, 0, 1, 2] * 2), 1, 8, 12, 20),
    "unaligned-channel-pad": lambda: between(lambda s, x: s.Pad(x, [0, 1, 1] * 2), 1, 4, 7),
    "many-axes": lambda: sketch(lambda s: s.Add(s.input(1, 2, 8, 8, 3, 17), 0.5)),
    "repeated-part": lambda: sketch(
        lambda s: s.Concat(x := s.Gather(s.input(3, 9, 1), [4, 2], axis=1), x, x, axis=2)
    ),
    "irregular-where": of_case("select-between-maps"),
    "infinite-constant": lambda: between(lambda s, x: s.Max(-np.inf, x), 1, 16, 8, 8),
    "conv-split-off-its-channels": lambda: sketch(box_head),
    "transposed-softmax": of_case("swap-attention-product"),
    "attention-as-output": lambda: sketch(attention_output),
    "slices-rejoined": of_case("keep-pieces-apart"),
    "relu-after-irregular-broadcast": of_case("isolate-layer"),
    "conv-of-reshaped-vector": lambda: sketch(lambda s: s.features(1, 16, 1)),
    "pad-after-transpose": of_case("isolate-layer pad"),
    "pool-after-large-pad": of_case("isolate-layer pool"),
    "windows-between-maps": of_case("transpose-in-four-axes"),
    "biased-map-flattened": of_case("reshape-before-linear batch"),
    "large-planes-formed": of_case("reshape-through-batch"),
    "keys-shared-by-heads": of_case("repeat-for-each-head"),
    "short-vector-layer": on_input(lambda s, x: s.MatMul(x, s.noise(64, 64)), 1, 64),
    "padded-rows": of_case("isolate-pads"),
    "regrouped-tokens": after(patches_and_back, 1, 64, 32, 32),
    "high-map": lambda: between(
        lambda s, x: s.conv(s.Relu(s.conv(x, 32, 32, (7, 1))), 32, 32, (7, 1)), 1, 32, 24000, 1
    ),
}
