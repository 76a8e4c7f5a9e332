"""Operators that only move values, barriers, and the remedies of a search."""

import numpy as np

from sketches.cases.case import FULL, RV1106, case, without
from sketches.parts import (
    SIGNAL,
    SLOPES,
    column_with_row,
    conv,
    flags,
    listed,
    op,
    partly_rotated,
    patches,
    requantized,
    twin,
    two_channels,
    window_maps,
    windows,
)

case("gather-as-slices", op("Gather", [7, 8, 9, 0, 1], axis=2), options=without("gather-as-matrix"))
case(
    "gather-as-matrix", op("Gather", [[3, -1], [5, 0]], axis=1), options=without("gather-as-slices")
)
case("gather-as-stride", op("Slice", [1], [99], [2], [2]))
case("slice-as-gather", op("Slice", [-1], [-99], [3], [-1]))
for mode in ("reflect", "wrap"):
    case(f"pad-by-copying {mode}", op("Pad", [0, 0, 2, 3, 0, 0, 1, 0], mode=mode))
case("pad-by-copying negative", op("Pad", [0, 0, -2, 3, 0, 0, 1, -4], 0.5))
case("center-crop-as-pad", op("CenterCropPad", [1, 16, 7, 23]))
case("tile-as-concat", op("Tile", [1, 1, 2, 11]))
case("trilu-as-mask", op("Trilu", 1))
case("resize-as-matrices cubic", op("Resize", "", [1, 1, 1.7, 0.6], mode="cubic"))
case(
    "resize-as-matrices corners",
    op(
        "Resize",
        "",
        "",
        [1, 16, 24, 40],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
)
case(
    "space-to-depth-as-conv",
    op("SpaceToDepth", blocksize=2),
    options=without("space-to-depth-as-slices"),
)
case(
    "space-to-depth-as-slices",
    op("SpaceToDepth", blocksize=2),
    options=without("space-to-depth-as-conv"),
)
for mode in ("DCR", "CRD"):
    case(
        f"depth-to-space-as-shuffle {mode}",
        lambda s, x, mode=mode: s.DepthToSpace(s.conv(x, 16, 72), blocksize=3, mode=mode),
        platform="rk3588",
    )
case("gather-as-stride rk2118", op("Slice", [1], [99], [2], [2]), platform="rk2118")
case(
    "pad-as-concat turned",
    lambda s, x: s.Pad(s.Transpose(x, perm=[0, 3, 1, 2]), [0, 0, 1, 1] * 2, mode="edge"),
)
case(
    "isolate-layer pool",
    lambda s, x: s.MaxPool(s.Pad(x, [0, 0, 3, 0] * 2, mode="edge"), kernel_shape=[1, 2]),
)
case("isolate-layer", lambda s, x: s.Relu(s.Add(x, s.noise(20))))
case(
    "merge-reshapes",
    lambda s, x: s.Reshape(s.Flatten(x), [1, 16, 20, 12]),
    ends_with=["Conv", "Reshape"],
)
case(
    "merge-transposes",
    lambda s, x: s.Transpose(
        s.Reshape(s.Transpose(x, perm=[0, 2, 3, 1]), [1, 240, 16]), perm=[0, 2, 1]
    ),
    ends_with=["Conv", "Reshape"],
)
case("drop-whole-copy", op("Slice", [0], [99], [2]), ends_with=["Conv"])
case(
    "keep-pieces-apart",
    lambda s, x: s.Concat(s.Slice(x, [3], [12], [2]), s.Slice(x, [0], [3], [2]), axis=2),
)
case(
    "transpose-as-matrices",
    op("Transpose", perm=[0, 3, 2, 1]),
    shape=(1, 8, 200, 9),
    platform="rv1106",
    options=without("tile-transpose"),
)
case(
    "transpose-as-matrices one by one",
    op("Transpose", perm=[0, 1, 3, 2]),
    shape=(1, 3, 1100, 8),
    platform="rv1106",
    options=without("tile-transpose", "transpose-by-rows"),
)
case(
    "tile-transpose",
    op("Transpose", perm=[0, 3, 2, 1]),
    shape=(1, 8, 200, 9),
    platform="rv1106",
    options=without("transpose-as-matrices"),
)


def sliced_rows(s, x):
    rows = s.Reshape(s.conv(x, 16, 1), [1, 12, 20])
    return s.Mul(s.Slice(rows, [0], [6], [1]), s.Slice(rows, [6], [12], [1]))


case("lay-out rows of one channel", sliced_rows)
case("shield-result", lambda s, x: s.Slice(s.Softmax(x, axis=1), [2], [8], [1]), **RV1106)
case("lay-out windows", windows, platform="rv1106")
case("lay-out windows then channels cut", window_maps, platform="rv1106")
case(
    "reshape-through-batch",
    lambda s, x: s.conv(s.Reshape(x, [1, 2, 512, 512]), 2, 2, (1, 3), 2),
    shape=(1, 128, 64, 64),
    **FULL,
)
case(
    "lay-out cut of large planes",
    lambda s, x: s.Tanh(
        s.Reshape(s.Slice(s.Reshape(s.Tanh(x), [2, 3, 8, 48, 48]), [1], [3], [1]), [2, 16, 48, 48])
    ),
    shape=(2, 24, 48, 48),
    **FULL,
)
case(
    "shield-gathered-parts",
    lambda s, x: s.Concat(
        *(s.Gather(f(x), [0, 3, 6], axis=2) for f in (s.Tanh, s.Relu, s.Sigmoid)), axis=2
    ),
    **FULL,
)
case("lay-out windows as maps", window_maps)


def assign(s, x, where):
    indices = np.stack(np.indices((1, 16, 12, 20)), -1)[where]
    return s.ScatterND(x, indices, s.Tanh(s.input(*indices.shape[:-1])))


case(
    "isolate-layer softmax",
    lambda s, x: s.Softmax(s.Where(flags(s), -1e4, x), axis=-1),
    platform="rv1106",
)
case("gather-by-axes", op("GatherND", [[0, 3], [0, 1], [0, 2]]))
case("gather-as-transpose", op("Gather", np.arange(12).reshape(3, 4).T, axis=2))
case("drop-whole-gather", op("Gather", np.arange(12), axis=2), ends_with=["Conv"])
case("scatter-as-concat", lambda s, x: assign(s, x, np.s_[:, 3, :, 2:]))
case("scatter-as-concat strided", lambda s, x: assign(s, x, np.s_[:, ::2]))
case(
    "lay-out stack",
    lambda s, x: s.Flatten(
        s.Concat(*(s.Unsqueeze(y, [4]) for y in (x, twin(s, x))), axis=4), axis=2
    ),
)
case(
    "merge-constant-parts",
    lambda s, x: s.Concat(s.noise(1, 2, 12, 20), s.noise(1, 3, 12, 20), x, axis=1),
)
case("sample-by-tents", lambda s, x: s.GridSample(x, s.input(1, 5, 6, 2)))
case(
    "sample-by-tents border",
    lambda s, x: s.GridSample(x, s.input(1, 5, 6, 2), padding_mode="border", align_corners=1),
    **FULL,
)
case(
    "pad-as-concat",
    lambda s, x: s.Tanh(s.Pad(x, [0, 0, 1, 2] * 2)),
    shape=(1, 8, 12, 20),
    platform="rv1106",
    options={"toolkit": "2.3.2"},
)
case(
    "lay-out pointwise on six axes",
    lambda s, x: s.Mul(s.Tanh(s.Reshape(x, [1, 4, 4, 3, 4, 20])), s.noise(3, 1, 20)),
    **FULL,
)
case("join-repeats-as-maps", lambda s, x: s.Concat(x, x, axis=2), shape=SIGNAL, **FULL)
case("lay-out padded channels", op("Pad", [0, 1, 1] * 2), shape=(1, 4, 7))
for way in range(3):
    case(f"shield-inputs {way}", lambda s, x: s.Mul(x, s.Tanh(x)), way=way)
    case(f"shield-outputs {way}", op("Tanh"), way=way)
    case(f"compute-in-layout {way}", lambda s, x: s.Mul(s.Tanh(x), SLOPES), way=way)
case("split-in-two", lambda s, x: s.Mul(s.Tanh(x), SLOPES), way=1)
for name, draw in {
    "softmax": op("Softmax", axis=3),
    "product": op("MatMul", np.ones((20, 3))),
}.items():
    case(
        f"lay-out {name} on five axes",
        lambda s, x, draw=draw: draw(s, s.Reshape(x, [1, 4, 4, 12, 20])),
        **FULL,
    )
for name, (draw, shape) in {
    "slice": (op("Slice", [3], [99], [4]), [1, 4, 4, 12, 20]),
    "gather": (op("Gather", [[1, -1]], axis=4), [1, 4, 4, 3, 4, 20]),
    "split": (op("Split", [3000, 840], count=2), [3840]),
}.items():
    case(f"lay-out {name}", lambda s, x, draw=draw, shape=shape: draw(s, s.Reshape(x, shape)))
case("lay-out patches", patches, shape=(1, 3, 32, 32))
case(
    "transpose-by-steps",
    op("Transpose", perm=[1, 0, 2, 3]),
    shape=(13, 3, 2, 5),
    options=without("transpose-as-matrices"),
    **RV1106,
)
case("reshape-by-detour", op("Reshape", [8, 1, 1, 2]), shape=(1, 8, 1, 2), **RV1106)


def into_the_batch(s, x, shape):
    return s.conv(s.Reshape(s.conv(x, 4, 4), shape), shape[1], 4)


for name, shape in {"planes": [4, 1, 1100, 8], "rows": [4, 1100, 1, 8]}.items():
    case(
        f"reshape-by-detour large {name}",
        lambda s, x, shape=shape: into_the_batch(s, x, shape),
        shape=(1, 4, 1100, 8),
        **RV1106,
    )
case("lay-columns-flat", conv((3, 1), pads=[2, 0, 0, 0], strides=[2, 1]), shape=(18, 16, 17, 1))
case("split-batch", conv((3,), pads=[1, 1]), shape=(17, 16, 1024), **RV1106)
case("share-twin", lambda s, x: s.Mul(*(s.Slice(x, [1], [9], [3]) for _ in "ab")))
case(
    "lay-out batch norm",
    lambda s, x: s.BatchNormalization(s.Tanh(x), [0.7], [0.2], [-0.3], [1.5]),
    shape=(3, 1, 3, 3),
)
case("pick-channels-by-conv", two_channels)
case(
    "unshuffle-as-conv",
    lambda s, x: s.Reshape(
        s.Transpose(s.Reshape(x, [1, 16, 4, 3, 10, 2]), perm=[0, 1, 3, 5, 2, 4]), [1, 96, 4, 10]
    ),
)
case(
    "lay-out join of six axes",
    lambda s, x: s.Concat(*(s.Reshape(y, [1, 4, 4, 3, 4, 20]) for y in (x, s.Tanh(x))), axis=2),
    **FULL,
)
case("lay-out negative axis", op("LpNormalization", axis=-3), **FULL)
case(
    "turn-before-quantizing",
    lambda s, x: [
        x,
        requantized(s, s.Transpose(requantized(s, s.input(1, 24, 16)), perm=[0, 2, 1])),
    ],
    **FULL,
)
case("quantize-as-map", lambda s, x: requantized(s, s.Reshape(x, [1, 4, 4, 12, 20])), **FULL)
case("drop-second-rounding", lambda s, x: requantized(s, requantized(s, x)), **FULL)
case("lay-out column with row", column_with_row, shape=(1, 24, 1, 34))


case("shield-float-inputs", lambda s, x: [requantized(s, x), s.Tanh(s.input(4, 3))], **FULL)


case("drop-empty-choice", lambda s, x: s.Max(s.Tanh(x), s.Tanh(x)))


def gram(s, x):
    rows = s.Reshape(x, [1, 16, 240])
    return s.MatMul(rows, s.Transpose(rows, perm=[0, 2, 1]))


def joined_unevenly(s, x):
    parts = (s.conv(x, 16, channels) for channels in (12, 14, 2))
    rows = (s.Reshape(s.Transpose(part, perm=[0, 2, 3, 1]), [1, -1, 2]) for part in parts)
    return s.Tanh(s.Concat(*rows, axis=1))


def across_heads(s, x):
    scores = s.Transpose(s.MatMul(x, s.features(1, 4, 20, 12)), perm=[0, 2, 3, 1])
    return s.Transpose(s.MatMul(scores, s.noise(4, 4)), perm=[0, 3, 1, 2])


case("shield-part", partly_rotated, shape=(1, 8, 40, 36), **FULL)


def modulated(s, x):
    length = s.Expand(s.Clip(s.ReduceL2(x, [1]), 1e-12), [1, 16, 12, 20])
    return s.Relu(s.Mul(s.features(1, 16, 1, 1), s.Div(x, length)))


def frames_as_tokens(s, x):
    """The tokens of each frame become the frames of each token."""
    frames = s.Transpose(s.features(4, 128, 37), perm=[1, 2, 0])
    return [x, s.conv(s.Reshape(frames, [1, 128, 148]), 128, 8, [3])]


case("isolate-layer norm", modulated, platform="rk3588", options={"toolkit": "2.3.2"})
case("lay-out frames", frames_as_tokens, platform="rv1106")
case("isolate-factor", gram)


def recurrent_between_signals(s, x):
    steps = s.Transpose(s.features(1, 32, 128), perm=[2, 0, 1])
    weights = s.noise(1024, 32)[None], s.noise(1024, 256)[None], s.noise(1, 2048)
    states = s.Squeeze(s.LSTM(steps, *weights, hidden_size=256), [1])
    return [x, s.conv(s.Transpose(states, perm=[1, 2, 0]), 256, 16, [3])]


def across_ragged_heads(s, x):
    """Attention between the channels of each head."""
    q, k = (s.Reshape(s.features(1, 400, 10, 10), [1, 4, 100, 100]) for _ in "qk")
    return [x, s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2]))]


case("reshape-by-detour after an LSTM", recurrent_between_signals, **RV1106)
case("lay-out ragged heads", across_ragged_heads, **RV1106)
case(
    "tile-transpose batch",
    lambda s, x: [x, s.Tanh(s.Transpose(s.Tanh(s.input(20, 16, 1, 1024)), perm=[2, 1, 0, 3]))],
    platform="rv1106",
)
case("tile-transpose rows", op("Transpose", perm=[2, 1, 0, 3]), shape=(1, 16, 520, 16), **RV1106)
case("lay-out ragged lists", joined_unevenly, shape=(1, 16, 15, 15))
case("shield-turned-parts", lambda s, x: [x, listed(s, (80, 40), 20, 10)], platform="rv1106")
case("lay-out across heads", across_heads, shape=(1, 4, 12, 20))


def with_one_table(s, x):
    table = s.initializer(s.noise(12, 20))
    return s.Mul(s.Tanh(s.Mul(x, table)), table)


case("softmax-in-batches", op("Softmax", axis=1), shape=(260, 8, 1, 4))
case("copy-shared-table", with_one_table)


def inner_ranges(s, x):
    y = s.Tanh(x)
    return [s.Slice(y, [start], [stop], [1]) for start, stop in ((1, 5), (5, 14))]


case("pick-channels-by-conv in ranges", inner_ranges)
