"""Convolutions and pools: random attributes against numpy, and each limit at its edge."""

import numpy as np
import onnx
import pytest

from rknn_legalize.targets import FAMILIES
from sketches.draws.operators import window_layer
from sketches.judges.harness import diagnose, legalized, ops, run
from sketches.sketch import Sketch, sketch
from tests import reference


def layer(op, shape, weight, attrs, bias=True):
    """A model of one layer, and what it should compute."""
    s = Sketch()
    constants = [s.noise(*weight)] if weight else []
    if weight and bias:
        constants.append(s.noise(weight[0] if op == "Conv" else weight[1] * attrs.get("group", 1)))
    model = s.model(s.node(op, s.input(*shape), *constants, **attrs), typed=False)
    return model, lambda feeds: [
        reference.OPERATORS[op](feeds["in0"], *constants, **attrs).astype("f")
    ]


@pytest.mark.parametrize("op", reference.OPERATORS)
@pytest.mark.parametrize("seed", range(42))
def test_random_layer_matches_numpy(op, seed):
    model, expected = layer(op, *window_layer(seed, op), bias=seed % 3)
    legalized(model, list(FAMILIES)[seed % 7], expected=expected, optimize=seed % 4 == 0)


def conv(group=1, k=3, **attrs):
    return "Conv", (1, 8, 1, 99), (8, 8 // group, 1, k), attrs | {"group": group}


def deconv(k=3, **attrs):
    return "ConvTranspose", (1, 8, 1, 40), (8, 8, 1, k), attrs


def pool(k=3, **attrs):
    return "MaxPool", (1, 8, 1, 40), None, attrs | {"kernel_shape": [1, k]}


EDGES = {
    "conv.kernel": (31, lambda n: conv(k=n)),
    "conv.stride": (7, lambda n: conv(strides=[1, n])),
    "conv.dilation": (31, lambda n: conv(dilations=[1, n])),
    "conv.pad": (15, lambda n: conv(pads=[0, n, 0, 0])),
    "conv.first_layer": (1755, lambda n: ("Conv", (1, 3, 8, n), (8, 3, 7, 7), {})),
    "conv.footprint": (19, lambda n: ("Conv", (1, 8, 90, 90), (8, 8, 5, 5), {"dilations": [n, n]})),
    "conv.buffer": (13, lambda n: ("Conv", (1, 64, 30, 30), (8, 64, 3, 3), {"dilations": [n, n]})),
    "depthwise.kernel": (8, lambda n: conv(8, k=n)),
    "depthwise.stride": (7, lambda n: conv(8, strides=[1, n])),
    "depthwise.dilation": (32, lambda n: conv(8, dilations=[1, n])),
    "depthwise.pad": (15, lambda n: conv(8, pads=[0, 0, 0, n])),
    "deconv.kernel": (31, lambda n: deconv(k=n)),
    "deconv.stride": (8, lambda n: deconv(strides=[1, n])),
    "deconv.dilation": (1, lambda n: deconv(dilations=[1, n])),
    "deconv.pad": (15, lambda n: deconv(k=20, pads=[0, n, 0, 0])),
    "pool.kernel": (7, lambda n: pool(k=n)),
    "pool.stride": (8, lambda n: pool(strides=[1, n])),
    "pool.dilation": (1, lambda n: pool(dilations=[1, n])),
}


@pytest.mark.parametrize("limit", EDGES)
def test_layer_at_the_limit_is_left_alone(limit):
    bound, draw = EDGES[limit]
    model, _ = layer(*draw(bound))
    assert diagnose(model).fits
    assert ops(run(model).model) == ops(model)


@pytest.mark.parametrize("limit", EDGES)
def test_layer_one_past_the_limit_is_found_and_repaired(limit):
    bound, draw = EDGES[limit]
    model, expected = layer(*draw(bound + 1))
    assert [(each.id, each.repairable) for each in diagnose(model).errors] == [(limit, True)]
    assert legalized(model, expected=expected).report.rewrites
    assert ops(run(model, ignore=[limit]).model) == ops(model)


def kernels(model):
    weights = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    return [weights[node.input[1]] for node in model.graph.node if node.op_type.startswith("Conv")]


def test_split_depthwise_kernel_keeps_exactly_its_weights():
    model, _ = layer("Conv", (1, 32, 20, 20), (32, 1, 13, 13), {"group": 32, "pads": [6] * 4})
    assert sum(each.size for each in kernels(legalized(model).model)) == 32 * 13 * 13


def test_dilated_deconvolution_is_not_stuffed_with_zeros():
    model, _ = layer(
        "ConvTranspose", (1, 16, 9, 9), (16, 16, 3, 3), {"dilations": [5, 5], "strides": [2, 2]}
    )
    assert all(each.all() for each in kernels(legalized(model).model))


def test_oversize_pads_move_into_a_pad_node():
    assert ops(legalized(layer(*conv(pads=[0, 20, 0, 3]))[0]).model) == ["Pad", "Conv"]


@pytest.mark.parametrize(
    "case",
    [
        deconv(dilations=[1, 2], output_padding=[0, 1]),
        conv(dilations=[1, 3], auto_pad="SAME_LOWER"),
        pool(dilations=[1, 2], auto_pad="SAME_UPPER"),
    ],
)
def test_layer_that_onnxruntime_gets_wrong_is_verified_and_says_so(case):
    model, expected = layer(*case)
    assert any(
        "explicit padding" in note for note in legalized(model, expected=expected).report.notes
    )


@pytest.mark.parametrize("size", [[31, 30], [32, 32], [33, 33]])
def test_output_shape_becomes_pads(size):
    model = sketch(
        lambda s: s.ConvTranspose(
            s.input(1, 8, 16, 16), s.noise(8, 8, 3, 3), strides=[2, 2], output_shape=size
        )
    )
    legalized(model, rule="write-out-pads")


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("stride", [4, 5, 8, 9])
def test_same_padding_with_a_surplus_follows_onnxruntime(mode, stride):
    attrs = {"strides": [stride, 3], "auto_pad": mode}
    legalized(layer("Conv", (1, 8, 2 * stride, 7), (8, 8, 1, 3), attrs)[0])
    legalized(
        layer("AveragePool", (1, 8, 2 * stride, 7), None, attrs | {"kernel_shape": [1, 1]})[0]
    )


def test_output_size_conditions_are_off_until_enforced():
    model, _ = layer(*deconv(k=2, strides=[1, 2]))
    assert diagnose(model).fits
    assert not diagnose(model, enforce=["deconv.output_size"]).fits
    assert legalized(model, enforce=["deconv.output_size"]).report.rewrites


def test_deconvolution_stride_3_depends_on_the_family():
    model, _ = layer(*deconv(strides=[1, 3]))
    assert diagnose(model, "rv1106").fits
    assert [each.id for each in diagnose(model, "rk3588").errors] == ["deconv.stride"]


def test_volume_within_the_limits_is_left_alone():
    assert ops(legalized(layer("Conv", (1, 8, 5, 9, 9), (8, 8, 3, 3, 3), {})[0]).model) == ["Conv"]


def test_variable_weights_get_a_finding():
    report = run(sketch(lambda s: s.Conv(s.input(1, 8, 50, 8), s.input(8, 8, 41, 1)))).report
    finding = next(each for each in report.errors if each.id == "conv.kernel")
    assert finding.message == "kernel height is 41, the limit is 31"
    assert "split-kernel declined: the weights are not constant" in finding.declined


def test_shared_weights_are_not_changed_for_their_other_reader():
    def draw(s):
        x, weight = s.input(1, 8, 9, 9), s.initializer(s.noise(8, 8, 3, 3))
        return [s.Mul(s.Conv(x, weight), np.float32(3)), s.Conv(x, weight)]

    legalized(sketch(draw), rule="fold-into-conv")
