"""The search of --rknn, and what a user's own script meets: --script, --config, several sizes."""

import functools
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from rknn_legalize import UsageError, legalize
from rknn_legalize.cli import main
from rknn_legalize.reports.page import page
from rknn_legalize.toolkit.calibration import Calibration
from sketches import tasks
from sketches.judges.harness import assert_close, run
from sketches.sketch import evaluate, feeds_for, sketch

HARD = sketch(tasks.with_outliers)
EASY = sketch(lambda s: s.conv(s.Relu(s.conv(s.input(1, 8, 8, 8), 8, 16)), 16, 8))
SIMULATE = """
import sys, numpy, convert
rknn = convert.build()
rknn.init_runtime()
numpy.save(sys.argv[2], rknn.inference([numpy.load(sys.argv[1])], data_format=["nchw"])[0])
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def build(toolkit_python):
    def built(model, platform, **options):
        options = {"rknn": True, "data": tasks.noise_for(model), **options}
        return legalize(model, platform, toolkit_python=toolkit_python, **options)

    return built


def decibels(model, simulated, feeds):
    (want,), (got,) = evaluate(model, feeds), simulated(feeds).values()
    return 10 * np.log10(np.square(want).sum() / np.square(want - got).sum())


def test_build_stays_int8_where_that_is_enough(build):
    search = build(EASY, "rv1106").report.search
    assert search.met and not search.wide_layers and len(search.candidates) == 1


@pytest.mark.parametrize(("platform", "wide"), [("rv1106", "int16"), ("rk3588", "float16")])
def test_few_layers_get_16_bits_and_the_script_repeats_it(platform, wide, build, toolkit_python):
    result = build(HARD, platform, accuracy=20, script="convert.py")
    search, feeds = result.report.search, feeds_for(HARD, 99)
    assert search.met and search.wide_type == wide
    assert 0 < len(search.wide_layers) < len(result.model.graph.node)
    assert search.wide_layers[0] in page(result.report, "model")
    assert platform != "rv1106" or {port.dtype for port in result.report.ports} == {"int8"}
    assert_close(evaluate(result.model), evaluate(HARD))
    np.save("in.npy", feeds["in0"])
    subprocess.run([toolkit_python, "-c", SIMULATE, "in.npy", "out.npy"], check=True)
    with result.simulator() as simulated:
        assert decibels(HARD, simulated, feeds) > 18
        assert np.array_equal(np.load("out.npy"), *simulated(feeds).values())


def test_class_token_does_not_hold_its_layers_in_int8(build):
    def draw(s):
        offsets = np.linspace(0, 200, 32)  # beside which int8 loses the signal
        x = s.conv(s.input(1, 8, 8, 8), 8, 32)
        patches = s.Conv(s.Tanh(x), s.noise(32, 32, 1, 1), offsets)
        tokens = s.Transpose(s.Reshape(patches, [1, 32, 64]), perm=[0, 2, 1])
        joined = s.Concat(s.noise(1, 1, 32) + offsets, tokens, axis=1)
        return s.MatMul(s.Tanh(s.Sub(joined, offsets + s.noise(65, 32))), s.noise(32, 16))

    model = sketch(draw)
    result = build(model, "rv1106", accuracy=20)
    assert result.report.search.met
    assert_close(evaluate(result.model), evaluate(model))


@pytest.mark.parametrize(
    ("platform", "options", "limit"),
    [("rv1103b", {}, "has only int8"), ("rv1106", {"precision": "int8"}, "forces int8")],
)
def test_noise_does_not_fit_and_its_cause_is_named(platform, options, limit, build):
    report = build(HARD, platform, **options).report
    assert [each.id for each in report.errors] == ["toolkit.accuracy"]
    assert limit in report.search.limit and "most noise comes from" in report.search.limit


def test_metric_judges_in_place_of_decibels(build):
    feeds = feeds_for(HARD, 99)
    lenient = build(HARD, "rv1106", metric=lambda simulated: True).report
    strict = build(HARD, "rv1106", metric=lambda each: decibels(HARD, each, feeds) > 15).report
    assert lenient.fits and not lenient.search.wide_layers
    assert strict.search.met and strict.search.wide_layers


def test_config_reaches_the_file_and_the_cache_key(build):
    for text in ("first mark", "second mark"):
        assert text.encode() in build(EASY, "rv1106", config={"custom_string": text}).rknn


def test_config_that_sets_the_type_is_left_alone(build):
    report = build(HARD, "rv1106", config={"quantized_dtype": "w16a16i_dfp"}).report
    assert report.fits and not report.search.wide_layers
    assert {port.dtype for port in report.ports} == {"int16"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config", "quantised_method=layer"], "quantized_method"),
        (["--config", "target_platform=rk3588"], "--platform is rv1106"),
        (["--config", "std_values=[[2,2,2]]", "--std", "3"], "contradicts"),
        (["--config", "quantized_dtype=w16a16i_dfp", "--precision", "int8"], "--precision is int8"),
        (["--input-shape", "in0=1x8x8x8", "--input-shape", "in0=1x8x4x4"], "cannot switch"),
    ],
)
def test_setting_that_cannot_hold_is_refused(flags, message, capsys):
    onnx.save(EASY, "in.onnx")
    assert main(["in.onnx", "out.onnx", "-p", "rv1106", *flags]) == 2
    assert message in capsys.readouterr().err and not Path("out.onnx").exists()


def flexible(draw):
    model = sketch(lambda s: draw(s, s.input(1, 8, "H", "W")), typed=False)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


def at_sizes(model, *sides, **options):
    shapes = {"in0": [[1, 8, side, side + 16] for side in sides]}
    return run(model, "rk3588", input_shapes=shapes, **options)


def pyramid(s, x):
    halved = functools.partial(s.conv, channels=8, filters=8, strides=[2, 2])
    small = halved(halved(halved(x)))
    return s.Reshape(s.Add(x, s.Resize(small, "", [1.0, 1.0, 8.0, 8.0])), [1, 8, -1])


def test_one_model_holds_at_several_sizes(toolkit_python):
    model = flexible(pyramid)
    result = at_sizes(model, 16, 32, confirm=True, toolkit_python=toolkit_python)
    assert result.report.fits
    for side in (16, 32):
        feeds = {"in0": np.random.default_rng(0).random((1, 8, side, side + 16), "f")}
        assert_close(evaluate(result.model, feeds), evaluate(model, feeds))


def test_node_that_needs_a_form_for_each_size_is_named():
    model = flexible(
        lambda s, x: s.MaxPool(x, kernel_shape=[20, 20], strides=[20, 20], ceil_mode=1)
    )
    errors = at_sizes(model, 21, 50).report.errors
    assert {each.origin for each in errors} == {"maxpool0"}
    assert "one size only" in str(errors)


def test_size_that_the_graph_cannot_take_gets_the_nearest_that_it_can():
    with pytest.raises(UsageError, match="in0=1x8x16x32.*in0=1x8x24x40"):
        at_sizes(flexible(pyramid), 20)


def on_fresh_samples(model, result, samples):
    with result.simulator() as simulated:
        got = np.array([[*simulated(feeds).values()][0] for feeds in samples])
    return np.array([evaluate(model, feeds)[0] for feeds in samples]), got


def against_variation(want, got):
    return 10 * np.log10(want.var(0, ddof=1).mean() / np.square(want - got).mean())


def box_and_score(s):
    sizes = np.float32([100, 100, 100, 100, 0.2])
    hidden = s.Relu(s.MatMul(s.input(1, 16), s.noise(16, 32)))
    return s.Gemm(hidden, s.noise(32, 5) * sizes, sizes * 2.5)


def far_from_zero(s):
    return s.Conv(s.Relu(s.features(1, 8, 4, 4)), s.noise(8, 8, 1, 1), np.full(8, 3000.0))


@pytest.mark.parametrize("draw", [box_and_score, far_from_zero])
def test_output_that_one_scale_would_ruin_gets_its_own_or_is_noise(draw, build):
    model = sketch(draw)
    data = tasks.noise_for(model, 160)
    refused = build(model, "rv1106", data=data[:120]).report
    assert [each.advice.split(",")[0] for each in refused.errors] == ["--deploy"]
    result = build(model, "rv1106", data=data[:120], deploy="board")
    want, got = on_fresh_samples(model, result, data[120:])
    assert result.report.search.met and against_variation(want[..., -1], got[..., -1]) > 20


def test_build_that_gives_nan_is_ruled_out_and_advised_nothing_that_it_has(build):
    def draw(s):
        x = s.Relu(s.Conv(s.input(1, 16, 8, 8), s.noise(16, 16, 1, 1)))
        return s.Div(x, s.Add(s.ReduceSum(x, [1]), 1e-9))

    model = sketch(draw)
    data = [*tasks.noise_for(model), {"in0": np.zeros((1, 16, 8, 8), "f")}]
    report = build(model, "rk3588", data=data, precision="fp16", metric=lambda run: True).report
    assert "not finite" in report.errors[0].message and "16-bit" not in report.errors[0].advice


def test_each_size_is_judged(build):
    model = flexible(lambda s, x: s.conv(s.GlobalAveragePool(s.Relu(s.conv(x, 8, 16))), 16, 8))
    random = np.random.default_rng(0)
    data = [{"in0": random.normal(size=(1, 8, 16, 64)).astype("f")} for _ in range(24)]
    shapes = {"in0": [[1, 8, 16, 64], [1, 8, 1, 2]]}
    result = build(model, "rk3588", data=data, input_shapes=shapes)
    small = [{"in0": each["in0"][..., -1:, -2:]} for each in data]
    assert against_variation(*on_fresh_samples(model, result, small)) > 24


def test_figure_holds_on_fresh_samples_and_repeats_say_that_it_is_not_known(build):
    data = tasks.noise_for(EASY, 90)
    result = build(EASY, "rv1106", data=data[:30])
    search, fresh = result.report.search, on_fresh_samples(EASY, result, data[30:])
    assert abs(against_variation(*fresh) - search.reached) < search.uncertainty < 3
    report = build(EASY, "rv1106", data=data[:3] * 10).report
    assert report.search.uncertainty is None and "is not known" in report.warnings[0]


def test_rknn_needs_no_out(toolkit_python):
    onnx.save(EASY, "in.onnx")
    flags = ["--rknn", "a.rknn", "--calibrate-on-noise", "--toolkit-python", toolkit_python]
    assert main(["in.onnx", "-p", "rv1106", *flags]) == 0
    assert sorted(path.name for path in Path().iterdir()) == ["a.rknn", "in.onnx"]


def test_plan_repeats_the_choices_on_other_weights_and_refuses_another_model(build):
    first = build(HARD, "rv1106", accuracy=20).report
    Path("plan.json").write_text(first.to_json())
    retrained = onnx.ModelProto.FromString(HARD.SerializeToString())
    weight = retrained.graph.initializer[0]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight)[::-1], weight.name))
    again = build(retrained, "rv1106", plan="plan.json", accuracy=20).report.search
    assert (again.choices, again.wide_layers) == (first.search.choices, first.search.wide_layers)
    assert len(again.candidates) == 1 and again.reached > first.search.reached - 3
    with pytest.raises(UsageError, match="only the weights may differ"):
        build(EASY, "rv1106", plan="plan.json")
    with pytest.raises(UsageError, match="its platform is rv1106"):
        build(HARD, "rk3588", plan="plan.json")
    Path("plan.json").write_text("[1]")
    with pytest.raises(UsageError, match="holds no plan"):
        build(HARD, "rv1106", plan="plan.json")


def test_second_run_measures_and_builds_nothing(build):
    first, steps = build(HARD, "rv1106", accuracy=20), []
    second = build(HARD, "rv1106", accuracy=20, progress=steps.append)
    assert second.rknn == first.rknn and second.report.search == first.report.search
    assert not [each for each in steps if each.startswith(("Building", "Measuring", "Choosing"))]


def test_builds_with_16_bit_layers_share_the_calibration_of_their_start(
    build, monkeypatch, tmp_path
):
    monkeypatch.setenv("RKNN_LEGALIZE_CACHE", str(tmp_path))
    with mock.patch.object(Calibration, "read", wraps=Calibration.read) as calibrated:
        search = build(HARD, "rv1106", accuracy=40).report.search
    mixed = [each for each in search.candidates if "int16" in each.label]
    assert mixed[1:] and calibrated.call_count == len(search.candidates) - len(mixed)
