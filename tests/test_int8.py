"""The int8 estimate, --tune-int8 and --approximate."""

import numpy as np
import pytest

from rknn_legalize import UsageError
from rknn_legalize.search.tune import DEARER
from sketches.judges.harness import assert_close, assert_sound, ops, run
from sketches.parts import linear
from sketches.sketch import evaluate, feeds_for, sketch

UNEVEN = np.geomspace(0.01, 10, 16)


def data_for(model, count=16):
    return [feeds_for(model, seed) for seed in range(count)]


def uneven_network(activation):
    def draw(s):
        x = s.Conv(s.input(1, 16, 12, 12), s.noise(16, 16, 1, 1) * UNEVEN.reshape(-1, 1, 1, 1))
        x = s.Conv(
            s.node(activation, x),
            np.abs(s.noise(16, 1, 3, 3)) / UNEVEN.reshape(-1, 1, 1, 1),
            group=16,
        )
        return s.conv(s.conv(x, 16, 128, (5, 5)), 128, 8)

    return sketch(draw)


def transformer(s):
    """With one loud channel in its stream, and one in each hidden layer."""
    loud = np.where(np.arange(32) == 3, 60.0, 1.0)
    x = s.Add(s.MatMul(s.input(1, 20, 32), s.noise(32, 32) * loud), s.noise(20, 32))
    for _ in range(2):
        normal = s.LayerNormalization(x, 8 / loud, s.noise(32))
        wide = np.where(np.arange(128) == 5, 30.0, 1.0)
        hidden = s.Add(s.MatMul(normal, s.noise(128, 32).T * wide), s.noise(128))
        x = s.Add(x, s.MatMul(s.Mul(hidden, s.Sigmoid(hidden)), s.noise(32, 128).T / wide[:, None]))
    return linear(s, s.LayerNormalization(x, 8 / loud, s.noise(32)), 32, 256)


TUNABLE = {
    "Relu": uneven_network("Relu"),
    "HardSwish": uneven_network("HardSwish"),
    "stream": sketch(transformer),
}


@pytest.mark.parametrize("name", TUNABLE)
def test_tuning_is_exact_and_lowers_the_error(name):
    model = TUNABLE[name]
    result, report = run(model, data=data_for(model), tune_int8=True)
    assert_sound(report)
    assert report.fits and report.int8.tuning
    assert report.int8.outputs[0].decibels > report.int8.untuned[0].decibels + 3
    assert_close(evaluate(result, feeds := feeds_for(model, 99)), evaluate(model, feeds))


def test_dear_tuning_is_kept_for_a_large_gain():
    def draw(s):
        x = s.Conv(s.input(1, 16, 64, 64), s.noise(16, 16, 1, 1) * UNEVEN.reshape(-1, 1, 1, 1))
        return s.Conv(s.HardSwish(x), s.noise(16, 1, 3, 3) / UNEVEN.reshape(-1, 1, 1, 1), group=16)

    model = sketch(draw)
    plain = run(model, "rv1106").report
    tuned = run(model, "rv1106", data=data_for(model), tune_int8=True).report
    assert tuned.cost_after.cycles > DEARER * plain.cost_after.cycles
    assert tuned.int8.outputs[0].decibels > tuned.int8.untuned[0].decibels + 10


def test_tuning_that_does_not_help_is_not_kept():
    model = sketch(lambda s: s.Tanh(s.features(1, 8, 6, 6)))
    result, report = run(model, data=data_for(model), tune_int8=True)
    assert (report.int8.tuning, result) == ([], run(model).model)


def test_estimate_is_near_the_simulator(toolkit_python):
    model = TUNABLE["Relu"]
    report = run(model, data=data_for(model), confirm=True, toolkit_python=toolkit_python).report
    simulated = -10 * np.log10(1 - report.accuracy[-1].cosine ** 2)
    assert abs(report.int8.outputs[0].decibels - simulated) < 2


def test_useless_output_is_warned_of_and_its_cause_named():
    model = sketch(lambda s: s.Tanh(s.Sub(s.Abs(s.Add(s.Tanh(s.input(1, 8, 6, 6)), 500.0)), 500.0)))
    report = run(model, data=data_for(model)).report
    assert "of little use. Try --tune-int8" in report.warnings[0]
    assert report.int8.causes[0].name in ("add1.0", "abs2.0")


@pytest.mark.parametrize("option", ["tune_int8", "approximate"])
def test_options_need_data(option):
    with pytest.raises(UsageError, match="needs --data"):
        run(TUNABLE["Relu"], **{option: True})


FUNCTIONS = {
    **{op: lambda s, x, op=op: s.node(op, x) for op in ("Sin", "Cos", "Atan", "Erf")},
    "Log": lambda s, x: s.Log(s.Add(s.Mul(x, x), 0.01)),
    "LogSoftmax": lambda s, x: s.LogSoftmax(x, axis=1),
    "LayerNormalization": lambda s, x: s.LayerNormalization(x, np.ones(12)),
}


@pytest.mark.parametrize("platform", ["rv1106", "rk2118"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_approximated_only_on_request(name, platform):
    model = sketch(lambda s: FUNCTIONS[name](s, s.features(1, 8, 6, 12)))
    plain = run(model, platform, toolkit="2.3.2").report
    result, report = run(model, platform, toolkit="2.3.2", approximate=True, data=data_for(model))
    assert report.fits and bool(report.approximations) != plain.fits
    assert all("--approximate" in each.advice for each in plain.errors)
    assert all(each.error < 0.25 and each.low < each.high for each in report.approximations)
    assert_close(evaluate(result, feeds := feeds_for(model, 99)), evaluate(model, feeds), 0.01)


def test_approximation_saturates_outside_its_range():
    model = sketch(lambda s: s.Atan(s.input(1, 8, 6, 6)))
    result, report = run(model, approximate=True, data=data_for(model))
    (far,) = evaluate(result, {"in0": np.full((1, 8, 6, 6), 1e4, "f")})
    assert far == pytest.approx(np.arctan(report.approximations[0].high), abs=1e-4)


def test_result_that_needs_the_newer_runtime_is_warned_of():
    model = sketch(lambda s: s.Pow(s.Add(s.Abs(s.features(1, 8, 6, 12)), 1.0), 0.3))
    stock, warning = run(model, "rv1106").report.warnings
    assert "Luckfox" in stock
    assert "CPU Pow" in warning and "--toolkit 2.3.2" in warning
    assert not run(model, "rv1106", toolkit="2.3.2").report.fits


@pytest.mark.parametrize("size", [0, 1e-12, 1e-4, 1, 1e4, 1e12])
def test_norm_needs_neither_pow_nor_data_and_holds_on_any_input(size):
    model = sketch(lambda s: s.LayerNormalization(s.input(1, 6, 96), s.noise(96)))
    result, report = run(model, "rv1106", toolkit="2.3.2")
    assert report.fits and "Pow" not in ops(result)
    x = feeds_for(model)["in0"] * np.float32(size)
    x[0, 0, 1:] = 0  # one channel holds it all
    assert_close(evaluate(result, {"in0": x}), evaluate(model, {"in0": x}))


def test_untuned_figure_is_the_plain_runs():
    model, data = TUNABLE["Relu"], data_for(TUNABLE["Relu"])
    tuned, plain = (run(model, data=data, tune_int8=on).report.int8 for on in (True, False))
    assert tuned.untuned == plain.outputs


def test_approximation_covers_a_rare_sample():
    model = sketch(lambda s: s.Sin(s.input(1, 1, 8, 8)))
    data = [{"in0": np.random.default_rng(seed).random((1, 1, 8, 8), "f")} for seed in range(50)]
    data[7]["in0"] += 5
    result = run(model, "rv1106", approximate=True, data=data)
    assert_close(evaluate(result.model, data[7]), evaluate(model, data[7]), 0.01)


def levels(s, *shape):
    return np.rint(s.noise(*shape) * 100).astype(np.int8)


def dynamic(s):
    q, scale, zero = s.DynamicQuantizeLinear(s.input(1, 12, 32), count=3)
    return s.Mul(s.Cast(s.MatMulInteger(q, levels(s, 32, 32), zero), to=1), s.Mul(scale, 0.01))


def operators(s):
    given = 0.04, np.uint8(128)
    x = s.QuantizeLinear(s.input(1, 8, 9, 9), *given)
    y = s.QLinearConv(x, *given, levels(s, 8, 8, 1, 1), 0.01, np.int8(0), *given, np.int32([9] * 8))
    return s.DequantizeLinear(
        s.QLinearAdd(x, *given, y, *given, *given, domain="com.microsoft"), *given
    )


def partly(s):
    x = s.DequantizeLinear(
        s.QuantizeLinear(s.features(1, 8, 9, 9), 0.04, np.int8(0)), 0.04, np.int8(0)
    )
    return s.Conv(x, s.DequantizeLinear(levels(s, 8, 8, 1, 1), 0.01))


@pytest.mark.parametrize("draw", [dynamic, operators, partly])
def test_quantized_file_is_declined_or_else_dequantized(draw):
    model = sketch(draw)
    (error,) = run(model).report.errors
    assert (
        error.id == "model.quantized"
        and "use the float model" in error.advice
        and "host" not in error.advice
    )
    result, report = run(model, approximate=True, data=data_for(model))
    assert report.fits and not [op for op in ops(result) if "Quant" in op or "QLinear" in op]
    assert_close(evaluate(result), evaluate(model), 0.03)
