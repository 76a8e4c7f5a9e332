"""Every limit is broken by some model, and named."""

import numpy as np
import onnx
import pytest

from rknn_legalize.targets import FAMILIES, LIMITS, UNBOUNDED, Target
from sketches.cases import CASES
from sketches.judges.harness import diagnose
from sketches.parts import conditional
from sketches.probes import edges, traps
from sketches.probes.spellings import SPELLINGS
from sketches.sketch import sketch


def conv(kernel, group=1, shape=(1, 16, 80, 80), **attrs):
    return sketch(lambda s: s.conv(s.features(*shape), 16, 16, kernel, group, **attrs))


def deconv(kernel, group=1, **attrs):
    return sketch(
        lambda s: s.ConvTranspose(
            s.features(1, 16, 24, 24), s.noise(16, 16 // group, *kernel), group=group, **attrs
        )
    )


def pool(op="MaxPool", **attrs):
    return sketch(lambda s: s.node(op, s.features(1, 8, 41, 41), **attrs))


def untyped(draw):
    return sketch(draw, typed=False)


MODELS = {
    "model.static": untyped(lambda s: s.NonZero(s.input(4))),
    "model.empty": sketch(lambda s: s.Relu(s.Slice(s.input(1, 4), [2], [2], [1]))),
    "model.control_flow": sketch(lambda s: conditional(s, s.input(1, 16, 4, 4))),
    "model.spelling": sketch(lambda s: s.LayerNormalization(s.input(1, 4), np.ones(4))),
    "model.input_type": sketch(lambda s: s.Cast(s.input(1, 4, dtype="uint8"), to=1)),
    "model.unused_input": sketch(lambda s: [s.input(4), s.Relu(s.input(4))][1]),
    "model.scalar_input": sketch(lambda s: s.Mul(s.input(4), s.input())),
    "model.repeated_output": sketch(lambda s: [y := s.Relu(s.input(4)), s.Identity(y)]),
    "model.quantized": sketch(lambda s: s.DynamicQuantizeLinear(s.input(4), count=3)),
    "model.memory": conv((3, 3)),
    "conv.kernel": conv((33, 1)),
    "conv.stride": conv((3, 3), strides=[9, 9]),
    "conv.dilation": conv((2, 1), dilations=[40, 1]),
    "conv.pad": conv((3, 3), pads=[20] * 4),
    "conv.padded_rows": CASES["isolate-pads"].model(),
    "conv.first_layer": CASES["widen-first-layer"].model(),
    "depthwise.kernel": conv((9, 9), 16),
    "depthwise.stride": conv((3, 3), 16, strides=[9, 9]),
    "depthwise.dilation": conv((2, 1), 16, dilations=[40, 1]),
    "depthwise.pad": conv((3, 3), 16, pads=[20] * 4),
    "deconv.kernel": deconv((33, 1)),
    "deconv.stride": deconv((3, 3), strides=[9, 9]),
    "deconv.dilation": deconv((3, 3), dilations=[2, 2]),
    "deconv.pad": deconv((3, 3), pads=[4] * 4),
    "deconv.group": deconv((2, 2), 2),
    "deconv.output_size": deconv((2, 2), strides=[2, 2]),
    "window.padding": deconv((3, 3), auto_pad="SAME_UPPER"),
    "pool.kernel": pool(kernel_shape=[9, 9]),
    "pool.stride": pool(kernel_shape=[3, 3], strides=[9, 9]),
    "pool.pad": pool(kernel_shape=[19, 19], pads=[9] * 4),
    "pool.ceil_mode": pool(kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    "pool.counted_padding": pool("AveragePool", kernel_shape=[3, 3], pads=[1] * 4),
    "matmul.head_depth": sketch(lambda s: s.MatMul(s.input(2, 8, 1100), s.input(2, 1100, 8))),
    "matmul.depth": sketch(lambda s: s.MatMul(s.input(2, 9000), s.input(9000, 2))),
    "transpose.size": CASES["tile-transpose"].model(),
    "softmax.single": sketch(lambda s: s.Softmax(s.input(1, 4, 1))),
    "quantizer.constant": sketch(lambda s: s.Max(s.input(1, 2), [0, -np.inf])),
    "optimizer.pattern": CASES["isolate-layer"].model(),
    "optimizer.gather": CASES["keep-pieces-apart"].model(),
    "optimizer.pad": traps.TRAPS["unaligned-pad"](),
    "optimizer.repeat": traps.TRAPS["repeated-part"](),
    "optimizer.where": traps.TRAPS["irregular-where"](),
    "optimizer.batch": traps.TRAPS["batch-transposed"](),
    "optimizer.column": traps.TRAPS["product-with-a-vector"](),
    "optimizer.volume": traps.TRAPS["grouped-volume"](),
    "optimizer.input": traps.TRAPS["few-channels-first"](),
    "pool.overhang": traps.TRAPS["pool-overhanging"](),
    "pool.small_map": traps.TRAPS["pool-larger-than-map"](),
    "optimizer.numbers": traps.TRAPS["pad-lost-in-pool"](),
    "optimizer.float_input": traps.TRAPS["float-input-of-quantized-file"](),
    "optimizer.reshape": traps.TRAPS["scale-between-reshapes"](),
    "optimizer.part": traps.TRAPS["part-read-thrice"](),
    "optimizer.merge": traps.TRAPS["transposes-joined"](),
    "tensor.rank": SPELLINGS["many-axes"](),
    "layer.form": SPELLINGS["scaled-rows"](),
    "softmax.batch": CASES["softmax-in-batches"].model(),
    "op.unsupported": sketch(lambda s: s.Atan(s.input(4))),
    "op.cpu": sketch(lambda s: s.Exp(s.input(4))),
    "op.foreign": untyped(lambda s: s.Inverse(s.input(4, 4), domain="com.microsoft")),
    "op.unknown": untyped(lambda s: s.Mystery(s.input(4), domain="com.example")),
}
OPTIONS = {
    "model.memory": {"memory": "64K"},
    "deconv.output_size": {"enforce": ["deconv.output_size"]},
}


def broken(model: onnx.ModelProto, family, **options):
    return {each.id for each in diagnose(model, family, **options).findings}


def test_every_limit_has_a_model():
    of_several_sizes = {"model.sizes"}  # in test_accuracy.py
    assert set(LIMITS) - of_several_sizes <= MODELS.keys() | edges.BOUNDS.keys()


@pytest.mark.parametrize("limit", MODELS)
def test_limit_is_found(limit):
    assert any(
        limit in broken(MODELS[limit], family, **OPTIONS.get(limit, {})) for family in FAMILIES
    )


@pytest.mark.parametrize("limit", sorted(LIMITS.keys() & edges.BOUNDS.keys()))
def test_measured_bound_holds_at_its_value_and_not_past_it(limit):
    family = min(FAMILIES, key=lambda each: Target.of(each).bound(limit))
    assert (bound := Target.of(family).bound(limit)) != UNBOUNDED
    assert limit not in broken(edges.BOUNDS[limit](bound), family)
    assert limit in broken(edges.BOUNDS[limit](bound + 1 + bound // 4), family)
