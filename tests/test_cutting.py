"""--inputs, --outputs, --split-outputs and the parts for the host."""

import numpy as np
import pytest

from rknn_legalize import UsageError
from sketches.cases import CASES
from sketches.judges.harness import assert_builds, assert_close, ops, run, through
from sketches.sketch import evaluate, feeds_for, sketch


def chain(s):
    return s.Sin(s.Relu(s.conv(s.Floor(s.input(1, 8, 6, 6)), 8, 8)))


def test_cut_at_named_tensors():
    model, report = run(sketch(chain), inputs=["floor0.0"], outputs=["relu2.0"])
    assert report.fits
    assert ops(model) == ["Conv", "Relu"]
    assert feeds_for(model)["floor0.0"].shape == (1, 8, 6, 6)


def test_misspelt_tensor_suggests_the_nearest():
    with pytest.raises(UsageError, match='did you mean "relu2.0"'):
        run(sketch(chain), outputs=["relu2"])


def test_finding_suggests_the_host_options():
    errors = run(sketch(chain)).report.errors
    assert "--host-head HEAD.onnx --host-tail TAIL.onnx would leave 2 of 4" in errors[0].advice


def embedding(s):
    rows = s.Gather(s.noise(50, 8), s.Mul(s.input(1, 6, dtype="int64"), 7))
    y = s.MatMul(rows, s.noise(8, 8))
    return [s.ArgMax(y, axis=2), s.Relu(y)]


def suppression(s):
    x = s.features(1, 40, 4)
    scores = s.Transpose(s.Sigmoid(x), perm=[0, 2, 1])
    return s.Gather(s.NonMaxSuppression(x, scores, [5], [0.5]), 2, axis=1)


@pytest.mark.parametrize(
    ("draw", "head", "tail"),
    [
        (chain, ["Floor"], ["Sin"]),
        (embedding, ["Mul", "Gather"], ["ArgMax"]),
        (suppression, None, ["Transpose", "NonMaxSuppression", "Gather"]),
    ],
)
def test_host_parts_chain_to_the_original(draw, head, tail):
    model = sketch(draw)
    result, feeds = run(model, host_head=True, host_tail=True), feeds_for(model, 5)
    assert result.report.fits
    assert (result.head and ops(result.head), ops(result.tail)) == (head, tail)
    known = through([result.head, result.model, result.tail], feeds)
    assert_close([known[value.name] for value in model.graph.output], evaluate(model, feeds))


def test_tail_alone_cannot_take_what_lies_at_the_start():
    result = run(sketch(chain), host_tail=True)
    assert not result.report.fits
    assert result.tail is None


DETECTOR = CASES["decode-boxes-per-scale"].model()


def test_output_that_joins_boxes_and_scores_is_warned_of():
    assert "--split-outputs" in run(DETECTOR).report.warnings[0]
    assert not run(DETECTOR, "rk3588", precision="fp16").report.warnings
    alike = sketch(lambda s: s.Concat(s.features(1, 8, 4, 4), s.features(1, 8, 4, 4), axis=1))
    assert not run(alike).report.warnings


def test_split_outputs_join_to_the_original():
    model, report = run(DETECTOR, split_outputs=True)
    (split,), feeds = report.split_outputs, feeds_for(DETECTOR)
    assert [value.name for value in model.graph.output] == split.parts
    assert not report.warnings
    assert_close([np.concatenate(evaluate(model, feeds), split.axis)], evaluate(DETECTOR, feeds))


def test_scores_survive_int8_only_when_split(toolkit_python):
    data = [feeds_for(DETECTOR, seed) for seed in range(3)]
    options = {"confirm": True, "toolkit_python": toolkit_python, "data": data}
    joined = run(DETECTOR, **options).report.accuracy[-1]
    scores = run(DETECTOR, split_outputs=True, **options).report.accuracy[-1]
    assert joined.cosine > 0.999
    assert min(joined.channel_errors[4:]) > 0.5
    assert max(scores.channel_errors) < 0.05


def scaled(s):
    return s.conv(s.Mul(s.features(1, 8, 4, 4), s.input()), 8, 8)


@pytest.mark.parametrize("platform", ["rv1103b", "rv1106", "rk3588"])
def test_scalar_input_fits_once_it_is_given_an_axis(platform, toolkit):
    model, options = sketch(scaled), {"toolkit": toolkit.version}
    assert [each.id for each in run(model, platform, **options).report.errors] == [
        "model.scalar_input"
    ]
    result, feeds = run(model, platform, input_shapes={"in1": [1]}, **options), feeds_for(model)
    assert result.report.fits
    assert_close(
        evaluate(result.model, feeds | {"in1": feeds["in1"][None]}), evaluate(model, feeds)
    )
    assert_builds(toolkit, result)


def test_scalar_input_needs_no_axis_where_the_newer_toolkit_does_not_calibrate():
    assert run(sketch(scaled), "rk3588", precision="fp16").report.fits
    assert not run(sketch(scaled), "rk3588", precision="fp16", toolkit="2.3.2").report.fits


def test_head_hands_no_scalar_to_the_chip():
    def draw(s):
        return s.conv(s.Mul(x := s.input(1, 8, 4, 4), s.Sin(s.ReduceMean(x, keepdims=0))), 8, 8)

    result = run(sketch(draw), host_head=True)
    assert result.report.fits
    assert ops(result.model) == ["Mul", "Conv"]
    assert all(len(value.type.tensor_type.shape.dim) == 4 for value in result.model.graph.input)
