"""A small model for every rule. The tests run each through the harness and the vendor compiler."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper

from rknn_legalize.passes import RULES
from rknn_legalize.rewrite.decisions import Plan, Remedy
from sketches.harness import assert_close, assert_sound, attempt, fired, legalized, ops
from sketches.sketch import Sketch, evaluate, feeds_for


@dataclass
class Case:
    rule: str | None
    draw: Callable
    shape: tuple = (1, 16, 12, 20)
    platform: str = "rv1103b"
    options: dict = field(default_factory=dict)
    ends_with: list | None = None  # the last operators of the result
    way: int = 0  # of a rule that only a search applies: it is applied to the last node

    def model(self):
        s = Sketch()
        return s.model(self.draw(s, s.features(*self.shape)))

    def result(self, **more):
        model, plan = self.model(), Plan()
        if self.rule and RULES[self.rule].stage in ("remedy", "memory"):
            plan = plan.applying(Remedy(model.graph.node[-1].name, self.rule, self.way, "a test"))
        if self.options.get("approximate"):
            more["data"] = [feeds_for(model)]
        return attempt(model, self.platform, plan, **self.options | more).result

    def check(self):
        """A rule that only reads a formula is not logged; `ends_with` shows that it fired."""
        inexact = self.options.get("approximate")
        if inexact or (self.rule and RULES[self.rule].stage in ("remedy", "memory")):
            result = self.result()
            assert self.rule in fired(result.report)
            assert_sound(result.report)
            assert_close(evaluate(result.model), evaluate(self.model()), 1e-3 if inexact else 1e-4)
            return
        logged = self.rule if self.rule and RULES[self.rule].stage != "recognize" else None
        result = legalized(self.model(), self.platform, logged, **self.options)
        if self.ends_with:
            assert ops(result.model)[-len(self.ends_with) :] == self.ends_with


CASES = {}


def case(name, draw, **more):
    """A name starts with the rule that must fire."""
    CASES[name] = Case(name.split()[0], draw, **more)


def op(name, *constants, **attrs):
    return lambda s, x: s.node(name, x, *constants, **attrs)


def conv(kernel, group=1, filters=16, **attrs):
    return lambda s, x: s.conv(x, 16, filters, kernel, group, **attrs)


def deconv(kernel, group=1, **attrs):
    return lambda s, x: s.ConvTranspose(x, s.noise(16, 16 // group, *kernel), group=group, **attrs)


def twin(s, x):
    return s.conv(x, 16, 16)


def positive(s, x):
    return s.Add(s.Sigmoid(x), 0.5)


def without(*rules):
    return {"ignore": list(rules)}


OPTIMIZE = {"optimize": True}
SIGNAL, SQUARE = (1, 16, 300), (1, 16, 40, 40)
SLOPES = np.linspace(0.1, 0.9, 16).reshape(16, 1, 1)

case("write-out-pads", deconv((3, 3), strides=[2, 2], auto_pad="SAME_UPPER"))
case("drop-dead-taps", conv((3, 3), dilations=[36, 36], pads=[36] * 4), ends_with=["Conv"])
case("split-kernel dense", conv((33, 3), pads=[16, 1, 16, 1]), shape=SQUARE)
case("split-kernel depthwise", conv((11, 11), 16, pads=[5] * 4))
case("split-kernel dilated", conv((3, 3), dilations=[34, 34], pads=[34] * 4), shape=SQUARE)
case("extract-pads", conv((3, 3), pads=[20, 0, 1, 17]), ends_with=["Pad", "Conv"])
case("isolate-pads", conv((1, 1), pads=[2, 0, 1, 0]), platform="rk3576")
case("slice-volume", conv((3, 3, 3), strides=[9, 1, 1]), shape=(1, 16, 12, 6, 6))
case("widen-first-layer", lambda s, x: [x, s.conv(s.input(1, 3, 8, 2000), 3, 8, (7, 7))])
case(
    "repeat-channels",
    lambda s, x: s.conv(x, 64, 128, (7, 7), 64),
    shape=(1, 64, 20, 20),
    options=OPTIMIZE,
)
case(
    "separate-groups",
    lambda s, x: s.conv(x, 128, 128, (3, 3), 4),
    shape=(1, 128, 20, 20),
    options=OPTIMIZE,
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

case("drop-neutral", lambda s, x: s.Mul(s.Tanh(x), 1.0), ends_with=["Tanh"])
case("pair-operands", lambda s, x: s.Mean(x, twin(s, x), twin(s, x)))
case("extremum-of-maps", lambda s, x: s.Min(x, twin(s, x), twin(s, x)))
case("extremum-of-maps constant", op("Max", SLOPES))
case("extremum-of-maps signals", lambda s, x: s.Max(x, s.conv(x, 16, 16, [1])), shape=SIGNAL)
case(
    "extremum-by-relu",
    lambda s, x: s.Min(*(s.Cast(s.Greater(x, level), to=1) for level in (0.0, 0.5))),
    platform="rk3588",
    options=without("extremum-of-maps"),
)
case("drop-empty-reduction", op("ReduceMean", noop_with_empty_axes=1), ends_with=["Conv"])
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
case("gather-as-stride rk2118", op("Slice", [1], [99], [2], [2]), platform="rk2118")
case("subtract-as-add", lambda s, x: s.Sub(s.noise(20), s.Tanh(x)))
case("power-as-products", op("Pow", 5.0))
case("root-as-power", lambda s, x: s.Sqrt(positive(s, x)))
case(
    "divide-by-root",
    lambda s, x: s.Div(x, s.Sqrt(positive(s, s.conv(x, 16, 1)))),
    ends_with=["Pow", "Mul"],
)
for name in ("Ceil", "Tan", "Cosh"):
    case(
        f"use-related-function {name}",
        lambda s, x, name=name: s.node(name, s.Tanh(x)),
        platform="rk3588",
    )
case(
    "mean-as-global-pool",
    op("ReduceMean", [-1, -2]),
    platform="rv1106",
    ends_with=["GlobalAveragePool"],
)
case("sum-as-layers", op("ReduceSum", [1, 3]), platform="rv1106")
case(
    "matmul-as-conv",
    lambda s, x: s.MatMul(x, s.noise(20, 5)),
    shape=(1, 16, 40, 20),
    platform="rv1106",
)
case(
    "isolate-layer pad",
    lambda s, x: s.Pad(s.Transpose(x, perm=[0, 3, 1, 2]), [0, 0, 1, 1] * 2, mode="edge"),
)
case(
    "isolate-layer pool",
    lambda s, x: s.MaxPool(s.Pad(x, [0, 0, 3, 0] * 2, mode="edge"), kernel_shape=[1, 2]),
)
case("isolate-layer", lambda s, x: s.Relu(s.Add(x, s.noise(20))))
for name in ("Min", "L1", "SumSquare"):
    case(f"reduce-by-definition {name}", op(f"Reduce{name}", [3], keepdims=0))
case("reduce-by-definition LogSumExp", op("ReduceLogSumExp", [1]), platform="rk3588")
case("reduce-by-halves", lambda s, x: s.ReduceProd(positive(s, x), [2]))
case("reduce-as-pool", op("ReduceMax", [2, 3]))
case("softmax-over-channels", op("Softmax", axis=3))
case("softmax-over-channels tiled", op("Softmax", axis=1), shape=(1, 8, 100, 90))
case(
    "softmax-by-definition",
    lambda s, x: s.Softmax(s.conv(x, 16, 5000), axis=1),
    shape=(1, 16, 1, 4),
)
case("softmax-of-one-value", lambda s, x: s.Softmax(s.GlobalMaxPool(x), axis=3), platform="rk3588")
case("stft-as-conv", lambda s, x: s.STFT(s.Reshape(x, [1, -1, 1]), 24, np.hanning(48), 48))
case("dft-as-matmul", lambda s, x: s.DFT(s.Reshape(x, [96, 20, 2]), inverse=1))


def spelled_norm(s, x, axis=3):
    centred = s.Sub(x, s.ReduceMean(x, [axis]))
    return s.Div(centred, s.Sqrt(s.Add(s.ReduceMean(s.Pow(centred, 2.0), [axis]), 1e-5)))


GAIN = np.linspace(0.5, 1.5, 20)
case("decompose-layer-norm", op("LayerNormalization", GAIN, GAIN))
case("decompose-layer-norm map", op("LayerNormalization", np.tile(GAIN, (12, 1)), axis=2))
case("read-norm", spelled_norm, platform="rk3588", ends_with=["LayerNormalization"])
case(
    "read-gated-activation",
    lambda s, x: s.Mul(s.Mul(x, 0.5), s.Add(s.Erf(s.Mul(x, 0.5**0.5)), 1.0)),
    ends_with=["Div", "Erf", "Add", "Mul", "Mul"],
)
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


def recurrent(kind, gates, states=0, ways=1, **attrs):
    def draw(s, x):
        steps = s.Transpose(x, perm=[2, 0, 1])
        weights = [s.noise(ways * gates * 8, size).reshape(ways, -1, size) for size in (16, 8)]
        given = [s.noise(ways, 16 * gates), "", *(s.input(ways, 1, 8) for _ in range(states))]
        attrs.setdefault("direction", "bidirectional" if ways == 2 else "forward")
        return s.node(
            kind,
            steps,
            *weights,
            *given[: len(given) * bool(states)],
            hidden_size=8,
            count=1 + states,
            **attrs,
        )

    return draw


STEPS = (1, 16, 4)
case("unroll-recurrence lstm", recurrent("LSTM", 4, 2, 2), shape=STEPS)
case("unroll-recurrence clipped", recurrent("LSTM", 4, 2, clip=0.3), shape=STEPS)
case("unroll-recurrence gru", recurrent("GRU", 3, 1, linear_before_reset=1), shape=STEPS)
case("unroll-recurrence reversed", recurrent("GRU", 3, direction="reverse"), shape=STEPS)
case("unroll-recurrence plain", recurrent("RNN", 1, 1, 2), shape=STEPS)
case("write-out-bias", recurrent("LSTM", 4), shape=STEPS, platform="rk3588")


def branch(draw, scope):
    inner = Sketch(scope=scope)
    return inner.subgraph(draw(inner))


def conditional(s, x, otherwise="Tanh"):
    return s.If(
        s.Greater(s.ReduceMean(x, keepdims=0), 0.0),
        then_branch=branch(lambda t: t.conv(x, 16, 16, (9, 9), 16, pads=[4] * 4), "then/"),
        else_branch=branch(lambda t: t.node(otherwise, x), "else/"),
    )


def loop(s, x, count=3):
    body = Sketch(scope="body/")
    scalars = (("i", TensorProto.INT64), ("go", TensorProto.BOOL))
    body.graph.input.extend(helper.make_tensor_value_info(*pair, []) for pair in scalars)
    body.graph.input.append(helper.make_tensor_value_info("state", TensorProto.FLOAT, None))
    state = body.Tanh(body.Add(body.conv("state", 16, 16), x))
    return s.Loop(count, "", x, body=body.subgraph(body.Identity("go"), state))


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
    "tile-transpose",
    op("Transpose", perm=[0, 3, 2, 1]),
    shape=(1, 8, 200, 9),
    platform="rv1106",
    options=without("transpose-as-matrices"),
)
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


def rolled(s, x):
    tokens = s.Transpose(x, perm=[0, 2, 3, 1])
    return s.Concat(s.Slice(tokens, [3], [12], [1]), s.Slice(tokens, [0], [3], [1]), axis=1)


def windows(s, x, rows=3, height=4, columns=5, width=4, channels=16):
    shape = [1, rows, height, columns, width, channels]
    grid = s.Transpose(s.Reshape(s.Transpose(x, perm=[0, 2, 3, 1]), shape), perm=[0, 1, 3, 2, 4, 5])
    return s.MatMul(s.Reshape(grid, [rows * columns, -1, channels]), s.noise(channels, 8))


def sliced_rows(s, x):
    rows = s.Reshape(s.conv(x, 16, 1), [1, 12, 20])
    return s.Mul(s.Slice(rows, [0], [6], [1]), s.Slice(rows, [6], [12], [1]))


case("decode-boxes-per-scale", detector)
case("shield-result", sliced_rows)
for name in ("split-projection", "linear-as-conv", "stay-channels-first"):
    case(name, block)
case("gather-tokens", windows, platform="rv1106")
case("shift-channels-first", rolled)
case("swap-attention-product", transposed_attention, platform="rk3588")


def linear(s, x, width, filters):
    return s.Add(s.MatMul(x, s.noise(width, filters)), s.noise(filters))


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


def flags(s):
    return s.input(1, 1, 1, 20, dtype="bool")


def safe_softmax(s, x):
    odds = s.Softmax(s.Add(x, s.Where(flags(s), 0.0, -np.inf)), axis=-1)
    return s.Where(s.IsNaN(odds), 0.0, odds)


def assign(s, x, where):
    indices = np.stack(np.indices((1, 16, 12, 20)), -1)[where]
    return s.ScatterND(x, indices, s.Tanh(s.input(*indices.shape[:-1])))


def first_state_alone(s, x):
    weights = s.noise(32, 16)[None], s.noise(32, 8)[None], s.noise(1, 64)
    return s.LSTM(s.Transpose(x, perm=[2, 0, 1]), *weights, "", s.input(1, 1, 8), hidden_size=8)


FULL = {"platform": "rk3588"}
case("read-keras-norm", keras_norm, ends_with=["LayerNormalization"], **FULL)
case("read-l2-norm", unit_length, ends_with=["ReduceL2", "Clip", "Expand", "Div"], **FULL)
case("decompose-l2-norm", unit_length)
case("decompose-l2-norm offset", lambda s, x: s.Div(x, s.Add(s.ReduceL2(x, [3]), 1e-6)))
case("decompose-instance-norm groups", group_norm)
case("merge-linear-layers", lambda s, x: s.Add(linear(s, x, 20, 8), linear(s, x, 20, 8)))
case(
    "einsum-as-matmul", lambda s, x: s.Einsum(x, twin(s, x), equation="b h i d, b h j d -> b h i j")
)
case("einsum-as-matmul weights", lambda s, x: s.Einsum(s.noise(5, 12), x, equation="ki,...ij"))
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
    "isolate-layer softmax",
    lambda s, x: s.Softmax(s.Where(flags(s), -1e4, x), axis=-1),
    platform="rv1106",
)
case("softmax-over-channels wide", op("Softmax", axis=1), shape=(1, 2, 1, 3160))
case(
    "softmax-by-definition tiled",
    lambda s, x: s.Softmax(s.conv(x, 16, 8200), axis=1),
    shape=(1, 16, 1, 1),
)
case("gather-by-axes", op("GatherND", [[0, 3], [0, 1], [0, 2]]))
case("drop-whole-gather", op("Gather", np.arange(12), axis=2), ends_with=["Conv"])
case("scatter-as-concat", lambda s, x: assign(s, x, np.s_[:, 3, :, 2:]))
case("scatter-as-concat strided", lambda s, x: assign(s, x, np.s_[:, ::2]))
case(
    "join-as-map",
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
    "pool-volume-by-planes",
    op("MaxPool", kernel_shape=[2, 3, 3], strides=[2, 2, 2], pads=[0, 1, 1] * 2),
    shape=(1, 8, 4, 10, 10),
)
case("write-out-states", first_state_alone, shape=STEPS, **FULL)
case(
    "fold-stored-weights",
    lambda s, x: s.Conv(x, s.DequantizeLinear(np.eye(16, dtype=np.int8)[..., None, None], 0.3)),
)
case("split-filters", lambda s, x: s.conv(x, 16, 9000), shape=(1, 16, 2, 2))
case(
    "insert-zeros masking",
    lambda s, x: s.ConvTranspose(x, s.noise(24, 24, 3), strides=[6], dilations=[3]),
    shape=(1, 24, 5),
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
    "fold-into-linear",
    lambda s, x: s.Mul(linear(s, s.Tanh(x), 20, 20), GAIN),
    options=OPTIMIZE,
    ends_with=["MatMul", "Add"],
    **FULL,
)
case(
    "scale-at-the-source",
    lambda s, x: s.Mul(s.MatMul(twin(s, x), s.Transpose(x, perm=[0, 1, 3, 2])), 0.2),
    options=OPTIMIZE,
    ends_with=["MatMul"],
    **FULL,
)
case(
    "merge-axes",
    lambda s, x: s.Mul(s.Tanh(s.Reshape(x, [1, 4, 4, 3, 4, 20])), s.noise(3, 1, 20)),
    **FULL,
)
case("join-repeats-as-maps", lambda s, x: s.Concat(x, x, axis=2), shape=SIGNAL, **FULL)
case("pad-as-concat channels", op("Pad", [0, 1, 1] * 2), shape=(1, 4, 7))
case("log-softmax-by-definition", op("LogSoftmax", axis=1), options={"approximate": True})


def stage(s, x):
    y = s.Relu(s.conv(x, 16, 32, (3, 3), pads=[1] * 4))
    y = s.Add(y, s.conv(s.Tanh(y), 32, 32, (5, 3), 32, pads=[2, 1] * 2))
    return s.conv(y, 32, 8, (3, 3), pads=[1] * 4, strides=[2, 2])


for way in range(3):
    case(f"shield-inputs {way}", lambda s, x: s.Mul(x, s.Tanh(x)), way=way)
    case(f"shield-outputs {way}", op("Tanh"), way=way)
    case(f"compute-in-layout {way}", lambda s, x: s.Mul(s.Tanh(x), SLOPES), way=way)
case("split-in-two", lambda s, x: s.Mul(s.Tanh(x), SLOPES), way=1)
case("run-in-strips", stage, shape=SQUARE, way=1)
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
for name, draw in {
    "softmax": op("Softmax", axis=3),
    "product": op("MatMul", np.ones((20, 3))),
}.items():
    case(
        f"fold-other-axes {name}",
        lambda s, x, draw=draw: draw(s, s.Reshape(x, [1, 4, 4, 12, 20])),
        **FULL,
    )

for name, (draw, shape) in {
    "slice": (op("Slice", [3], [99], [4]), [1, 4, 4, 12, 20]),
    "gather": (op("Gather", [[1, -1]], axis=4), [1, 4, 4, 3, 4, 20]),
    "split": (op("Split", [3000, 840], count=2), [3840]),
}.items():
    case(f"cut-as-map {name}", lambda s, x, draw=draw, shape=shape: draw(s, s.Reshape(x, shape)))


def two_way_gru(s, x):
    weights = s.noise(2, 24, 8), s.noise(2, 24, 8), s.noise(2, 48)
    state = s.noise(2, 3, 8)
    return s.GRU(x, *weights, "", state, hidden_size=8, direction="bidirectional", count=2)


def patches(s, x):
    tokens = s.Transpose(s.Reshape(x, [1, 3, 4, 8, 4, 8]), perm=[0, 2, 4, 3, 5, 1])
    return s.Tanh(s.Reshape(tokens, [1, 16, 192]))


def in_doubles(s, x):
    scaled = s.Mul(s.Cast(x, to=TensorProto.DOUBLE), s.Cast(SLOPES, to=TensorProto.DOUBLE))
    return s.Cast(s.Max(scaled, s.Tanh(scaled)), to=TensorProto.FLOAT)


RV1106 = {"platform": "rv1106"}
case("split-directions", two_way_gru, shape=(4, 3, 8), options=without("unroll-recurrence"), **FULL)
case("transpose-by-steps", patches, shape=(1, 3, 32, 32), options=without("transpose-as-matrices"))
case("compute-in-float32", in_doubles)
case("reshape-by-detour", op("Reshape", [8, 1, 1, 2]), shape=(1, 8, 1, 2), **RV1106)
case("dot-as-sum", lambda s, x: s.MatMul(x, s.features(1, 16, 20, 1)), **RV1106)
case("lay-columns-flat", conv((3, 1), pads=[2, 0, 0, 0], strides=[2, 1]), shape=(18, 16, 17, 1))
case("share-twin", lambda s, x: s.Mul(*(s.Slice(x, [1], [9], [3]) for _ in "ab")))
case("scale-by-constant", lambda s, x: [x, s.Add(y := s.input(4, 3), y)])
case(
    "normalize-as-conv",
    lambda s, x: s.BatchNormalization(s.Tanh(x), [0.7], [0.2], [-0.3], [1.5]),
    shape=(3, 1, 3, 3),
)
for reverse in (0, 1):
    case(
        f"accumulate-by-matrix {reverse}",
        op("CumSum", -2, reverse=reverse, exclusive=reverse),
        shape=(3, 4, 5, 1),
    )


def two_channels(s, x):
    y = s.Tanh(x)
    return [s.Slice(y, [start], [start + 1], [1]) for start in (3, 7)]


case("pick-channels-by-conv", two_channels)
case(
    "pool-channels-apart",
    op("MaxPool", kernel_shape=[7, 7]),
    shape=(1, 96, 7, 254),
    options=without("max-of-shifts"),
)
case("hardmax-over-channels", lambda s, x: s.Hardmax(s.Flatten(x)), shape=(1, 8, 6, 10), **FULL)
