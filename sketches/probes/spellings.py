"""Spellings on which the toolkit fails. No trap names them: they are just not known forms."""

import numpy as np

from sketches import parts
from sketches.parts import op
from sketches.probes.edges import between, pool
from sketches.probes.traps import after, of_case, on_input
from sketches.sketch import sketch


def attention_output(s):
    q, k, v = (s.features(1, 2, 24, 16) for _ in "qkv")
    return s.MatMul(s.Softmax(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v)


def shifted_sum(s):
    total = s.Add(*(parts.linear(s, s.input(1, 16, 32), 32, 32) for _ in "ab"))
    x = s.Transpose(s.Reshape(total, [1, 16, 1, 32]), perm=[0, 3, 2, 1])
    return [total, s.Add(x, s.Conv(x, s.noise(1, 32, 1, 1)))]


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


def twice(name, draw):
    return lambda s, x: s.node(name, y := draw(s, x), y)


def padded_batch_as_channels(s, x):
    x = s.Add(x, s.noise(14, 1, 1))
    y = s.Reshape(s.Pad(x, [3, 0, 3, 0, 3, 2], 0.0), [1, 17, 7, 47])
    return [x, s.Conv(y, np.ones((17, 1, 1, 1)), group=17)]


SPELLINGS = {
    "batch-norm-of-one-channel": of_case("lay-out batch norm"),
    "square-between-products": on_input(
        lambda s, x: s.MatMul(s.Mul(y := s.MatMul(x, s.noise(32, 24)), y), s.noise(24, 8)),
        1,
        20,
        32,
    ),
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
    "sloped-rows": on_input(
        lambda s, x: s.PRelu(s.MatMul(x, s.noise(5, 17)), s.noise(3, 1, 1)), 1, 3, 2, 5
    ),
    "column-with-row": on_input(parts.column_with_row, 34, 24),
    "scaled-product-reshaped": on_input(
        lambda s, x: s.Reshape(s.Mul(s.MatMul(x, s.input(3, 3, 4, 6)), [1.2]), [27, 2, 6, 1]),
        *(3, 3, 6, 4),
    ),
    "sloped-output-added": after(
        lambda s, x: [y := s.PRelu(x, s.noise(3, 1)), s.Add(x, y)], 1, 3, 16
    ),
    "outer-pad-reshaped": on_input(padded_batch_as_channels, 14, 4, 42),
    "column-padded-first": on_input(op("Pad", [0, 2, 0, 0, 0, 0]), 3, 9, 1),
    "row-with-itself": on_input(twice("Mul", lambda s, x: s.MatMul(x, s.noise(5, 13))), 1, 5),
    "columns-cut-from-input": on_input(op("Slice", [1], [5], [2]), 5, 2, 6),
    "pool-of-padded-signal": after(lambda s, x: pool(2)(s, s.Pad(x, [0] * 5 + [1])), 1, 32, 20),
    "picks-down-columns": on_input(op("Gather", [1, 4], axis=1), 1, 7, 1),
    "negative-axis": on_input(op("LpNormalization", axis=-2), 8, 6),
    "sum-of-large-maps": on_input(op("ReduceSum", [1], keepdims=0), 1, 2, 128, 56, 56),
    "sum-of-reshaped-vector": on_input(lambda s, x: s.ReduceSum(s.Reshape(x, [32])), 1, 1, 32, 1),
    "sum-over-batch": on_input(lambda s, x: s.ReduceSum(s.conv(x, 5, 1, [3]), [0]), 8, 5, 7),
    "five-axes-transposed": after(parts.patches, 1, 3, 32, 32),
    "frames-swapped": on_input(op("Transpose", perm=[0, 2, 1, 3, 4]), 1, 2, 29, 18, 6),
    "product-of-two-vectors": after(lambda s, x: s.MatMul(x, s.features(1, 7, 5, 1)), 1, 7, 1, 5),
    "sum-of-late-axis": on_input(op("ReduceSum", [3]), 2, 9, 7, 2, 9),
    "scaled-rows": on_input(lambda s, x: s.Mul(s.MatMul(x, s.noise(7, 3)), s.noise(5, 3)), 1, 5, 7),
    "channel-of-conv": after(op("Gather", 3, axis=1), 1, 16, 8, 4),
    "negated-between-reshapes": after(
        lambda s, x: s.Reshape(s.Neg(s.Reshape(x, [1, 12, 8, 6])), [6, 2, 8, 6]), 1, 1, 1, 576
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
    "doubled-input": on_input(lambda s, x: [s.Add(x, x), s.Tanh(x)], 4, 3),
    "shifted-sum-as-output": lambda: sketch(shifted_sum),
    "unaligned-channel-pad": lambda: between(lambda s, x: s.Pad(x, [0, 1, 1] * 2), 1, 4, 7),
    "many-axes": on_input(lambda s, x: s.Reshape(s.Add(x, 0.5), [2, 8, 8, 51]), 1, 2, 8, 8, 3, 17),
    "conv-split-off-its-channels": lambda: sketch(box_head),
    "transposed-softmax": of_case("lay-out transposed attention"),
    "attention-as-output": lambda: sketch(attention_output),
    "pad-after-transpose": of_case("pad-as-concat turned"),
    "windows-between-maps": of_case("lay-out windows as maps"),
    "biased-map-flattened": of_case("lay-out linear on a batch"),
    "keys-shared-by-heads": of_case("lay-out shared keys"),
    "regrouped-tokens": after(patches_and_back, 1, 64, 32, 32),
}
