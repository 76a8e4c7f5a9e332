"""Linear and recurrent layers, attention, heads and control flow."""

import numpy as np
from onnx import helper

from sketches.cases.case import CASES, FULL, RV1106, Case, case, without
from sketches.parts import SLOPES, conditional, linear, loop, recurrent, twin, two_way_gru
from sketches.sketch import Sketch

STEPS = (1, 16, 4)
case(
    "unroll-recurrence lstm", recurrent("LSTM", 4, 2, 2), shape=STEPS, options=without("join-lanes")
)
case("unroll-recurrence clipped", recurrent("LSTM", 4, 2, clip=0.3), shape=STEPS)
case("unroll-recurrence gru", recurrent("GRU", 3, 1, linear_before_reset=1), shape=STEPS)
case("unroll-recurrence reversed", recurrent("GRU", 3, direction="reverse"), shape=STEPS)
case("unroll-recurrence plain", recurrent("RNN", 1, 1, 2), shape=STEPS)
case("join-lanes directions", recurrent("LSTM", 4, 2, 2), shape=STEPS)


def grouped_gru(s, x):
    """Each half of the channels has a narrow layer of its own, which runs both ways."""
    halves = s.Split(s.Transpose(x, perm=[2, 0, 1]), [10, 6], axis=2, count=2)
    attrs = {"hidden_size": 4, "direction": "bidirectional", "linear_before_reset": 1}
    return [
        s.GRU(half, s.noise(2, 12, width), s.noise(2, 12, 4), s.noise(2, 24), **attrs)
        for half, width in zip(halves, (10, 6), strict=True)
    ]


case("join-lanes groups", grouped_gru, shape=(3, 16, 5), **RV1106)
case("write-out-bias", recurrent("LSTM", 4), shape=STEPS, platform="rk3588")


def scan(s, x):
    body = Sketch(scope="body/")
    body.graph.input.extend(
        helper.make_tensor_value_info(n, 1, [1, 16, 20]) for n in ("sum", "row")
    )
    total = body.Add("sum", "row")
    attrs = {"num_scan_inputs": 1, "scan_input_axes": [2], "scan_output_axes": [2]}
    return s.Scan(
        s.input(1, 16, 20), x, body=body.subgraph(total, body.Tanh(total)), count=2, **attrs
    )


case("blend-branches", conditional, platform="rk3588")
CASES["loop"], CASES["scan"] = Case(None, loop), Case(None, scan, (1, 16, 3, 20))


def detector(s, x, classes=5, bins=16):
    """A head as Ultralytics exports it, on two scales."""
    maps = [x, s.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])]
    flat = [s.Reshape(s.conv(m, 16, 4 * bins + classes), [1, 4 * bins + classes, -1]) for m in maps]
    boxes, scores = s.Split(s.Concat(*flat, axis=2), [4 * bins, classes], axis=1, count=2)
    odds = s.Softmax(s.Transpose(s.Reshape(boxes, [1, 4, bins, -1]), perm=[0, 2, 1, 3]), axis=1)
    reach = s.Reshape(s.Conv(odds, np.arange(float(bins)).reshape(1, bins, 1, 1)), [1, 4, -1])
    anchors = s.initializer(s.random.uniform(0, 20, (1, 2, 300)))
    low, high = (
        s.Sub(anchors, s.Slice(reach, [0], [2], [1])),
        s.Add(anchors, s.Slice(reach, [2], [4], [1])),
    )
    return s.Concat(s.Mul(s.Concat(low, high, axis=1), 32.0), s.Sigmoid(scores), axis=1)


def block(s, x):
    """A transformer block with a fused projection."""
    tokens = s.Transpose(s.Reshape(x, [1, 16, 240]), perm=[0, 2, 1])
    normal = s.LayerNormalization(tokens, SLOPES.ravel(), SLOPES.ravel())
    fused = s.Reshape(s.Add(s.MatMul(normal, s.noise(16, 48)), s.noise(48)), [1, 240, 3, 2, 8])
    parts = s.Split(s.Transpose(fused, perm=[2, 0, 3, 1, 4]), [1, 1, 1], count=3)
    q, k, v = (s.Squeeze(part, [0]) for part in parts)
    y = s.MatMul(s.Softmax(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v)
    y = s.MatMul(s.Reshape(s.Transpose(y, perm=[0, 2, 1, 3]), [1, 240, 16]), s.noise(16, 16))
    return s.Add(tokens, y)


def transposed_attention(s, x):
    q, k, v = s.Split(s.Reshape(s.conv(x, 16, 64), [1, 2, 32, 240]), [8, 8, 16], axis=2, count=3)
    odds = s.Softmax(s.MatMul(s.Transpose(q, perm=[0, 1, 3, 2]), k), axis=-1)
    return s.Reshape(s.MatMul(v, s.Transpose(odds, perm=[0, 1, 3, 2])), [1, 32, 12, 20])


def padded_attention(s, x, hidden=lambda s, mask: mask):
    """As BERT has it: the scores are divided, and a mask from outside hides the padding."""
    heads = (s.Reshape(linear(s, x, 64, 64), [1, 48, 2, 32]) for _ in "qkv")
    q, k, v = (s.Transpose(each, perm=[0, 2, 1, 3]) for each in heads)
    scores = s.Div(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), 32**0.5)
    odds = s.Softmax(s.Add(scores, hidden(s, s.input(1, 1, 1, 48))), axis=-1)
    joined = s.Reshape(s.Transpose(s.MatMul(odds, v), perm=[0, 2, 1, 3]), [1, 48, 64])
    return linear(s, joined, 64, 64)


def rolled(s, x):
    tokens = s.Transpose(x, perm=[0, 2, 3, 1])
    return s.Concat(s.Slice(tokens, [3], [12], [1]), s.Slice(tokens, [0], [3], [1]), axis=1)


case("decode-boxes-per-scale", detector)
for name in ("split-projection", "lay-out block"):
    case(name, block)
case("lay-out roll", lambda s, x: linear(s, rolled(s, x), 16, 8))
case("lay-out transposed attention", transposed_attention, platform="rk3588")
case("lay-out padded attention", padded_attention, shape=(1, 48, 64), platform="rk3588")


def first_state_alone(s, x):
    weights = s.noise(32, 16)[None], s.noise(32, 8)[None], s.noise(1, 64)
    return s.LSTM(s.Transpose(x, perm=[2, 0, 1]), *weights, "", s.input(1, 1, 8), hidden_size=8)


def two_heads(s, x):
    """As in a distilled classifier: each head has a norm of its own."""
    pooled = s.Flatten(s.GlobalAveragePool(x))
    norms = (s.BatchNormalization(pooled, *s.noise(3, 16), 1 + s.noise(16) ** 2) for _ in "ab")
    return s.Add(*(s.Gemm(norm, s.noise(8, 16), s.noise(8), transB=1) for norm in norms))


def shared_keys(s, x):
    keys, values = (s.Tanh(s.conv(x, 4, 1)) for _ in "kv")
    return s.Tanh(s.MatMul(s.Softmax(s.MatMul(s.Tanh(x), keys), axis=-1), values))


case("lay-out shared keys", shared_keys, shape=(1, 4, 64, 64), platform="rv1106")
case(
    "lay-out linear on a batch",
    lambda s, x: s.Reshape(linear(s, x, 32, 48), [4, 64, 4, 12]),
    shape=(4, 8, 8, 32),
    platform="rk3588",
)
case(
    "lay-out padded product",
    lambda s, x: s.Pad(s.Reshape(s.MatMul(x, s.noise(64, 31)), [-1, 16, 31]), [0] * 5 + [1]),
    shape=(4, 16, 16, 64),
)
case("merge-linear-layers normed", two_heads)
case(
    "lay-out linear reshaped",
    lambda s, x: s.conv(s.Reshape(linear(s, x, 20, 8), [1, 192, 1, 8]), 192, 8),
    platform="rk3588",
)
case("merge-linear-layers", lambda s, x: s.Add(linear(s, x, 20, 8), linear(s, x, 20, 8)))
case(
    "einsum-as-matmul", lambda s, x: s.Einsum(x, twin(s, x), equation="b h i d, b h j d -> b h i j")
)
case("einsum-as-matmul weights", lambda s, x: s.Einsum(s.noise(5, 12), x, equation="ki,...ij"))
case("write-out-states", first_state_alone, shape=STEPS, **FULL)
case("split-directions", two_way_gru, shape=(4, 3, 8), options=without("unroll-recurrence"), **FULL)
case("dot-as-sum", lambda s, x: s.MatMul(x, s.features(1, 16, 20, 1)), **RV1106)


def scaled_keys(s, x):
    """Of one layer for the queries and the keys, as in SAM."""
    parts = (s.Slice(x, [start], [start + 96], [1]) for start in (0, 96))
    queries, keys = (s.Mul(s.Reshape(part, [3, 32, 256]), 0.4) for part in parts)
    return s.MatMul(s.Transpose(queries, perm=[0, 2, 1]), keys)


case("lay-out scaled keys", scaled_keys, shape=(1, 288, 16, 16), platform="rv1106")


def one_query(s, x):
    """As a decoder's step has it: scaled scores of one query meet a mask from outside."""
    scores = s.Mul(s.MatMul(x, s.input(1, 4, 16, 24)), 0.25)
    odds = s.Softmax(s.Add(scores, s.input(1, 1, 1, 24)), axis=-1)
    return s.MatMul(odds, s.input(1, 4, 24, 16))


def written_row(s, x):
    offset = s.Gather(np.arange(8)[::-1], s.input(1, dtype="int64"))
    indices = s.Concat(np.zeros((1, 1, 1), np.int64), s.Reshape(offset, [1, 1, 1]), axis=2)
    return s.ScatterND(s.Tanh(x), indices, s.Tanh(s.input(1, 1, 20)))


case("scale-queries", one_query, shape=(1, 4, 1, 16), **FULL)
case("write-row-by-blending", written_row, shape=(1, 8, 20), **FULL)
case("split-vocabulary", lambda s, x: s.MatMul(x, s.noise(9000, 16).T), shape=(1, 1, 16), **FULL)
case(
    "rms-as-layer-norm",
    lambda s, x: s.Div(x, s.Sqrt(s.Add(s.ReduceMean(s.Mul(x, x), [-1]), 1e-5))),
    shape=(1, 6, 32),
    options={"toolkit": "2.3.2"},
    **FULL,
)
