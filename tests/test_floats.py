"""Rewrites that are exact in algebra, on the inputs where they once were not exact in floats."""

import numpy as np
import pytest

from rknn_legalize.formats.save import assemble
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.targets import FAMILIES
from sketches.draws.tangles import tangle
from sketches.judges.equality import wrong_outputs
from sketches.judges.harness import (
    assert_close,
    assert_sound,
    candidate,
    legalized,
    ops,
    run,
)
from sketches.parts import branch
from sketches.sketch import evaluate, feeds_for, sketch

LOWEST = float(np.finfo("f").min)
CHIPS = ["rv1103b", "rk3566", "rk3588"]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def flag(s, test):
    return s.Cast(test, to=1)


def square():
    return np.pad(np.ones((1, 1, 40, 40), "f"), [(0, 0), (0, 0), (4, 4), (4, 4)])


def erosion(s):
    total = s.Conv(s.input(1, 1, 48, 48), np.ones((1, 1, 5, 5)), pads=[2] * 4)
    return flag(s, s.Equal(s.Div(total, 25.0), 1.0))


def pooled_erosion(s):
    mean = s.AveragePool(s.input(1, 1, 48, 48), kernel_shape=[11, 11], pads=[5] * 4)
    return flag(s, s.GreaterOrEqual(mean, 1.0))


def masked_peak(s):
    return s.ReduceMax(s.Add(s.input(1, 16, 32), s.Mul(s.Sub(s.input(1, 16, 1), 1.0), 1e9)), [1])


def entropy(s):
    odds = s.Softmax(s.input(4, 10), axis=-1)
    return s.ReduceSum(s.Mul(odds, s.Clip(s.Log(odds), LOWEST)), [1])


def scaled_unless_silent(s):
    peak = s.ReduceMax(s.Abs(x := s.input(1, 400)), keepdims=0)
    scaled = s.Div(x, peak)
    then, otherwise = (
        branch(lambda t: t.Identity(scaled), "a"),
        branch(lambda t: t.Identity(x), "b"),
    )
    return s.If(s.Greater(peak, 0.0), then_branch=then, else_branch=otherwise)


def guarded_ratio(s):
    ratio = s.Div(s.input(1, 64), s.input(1, 64))
    return s.Where(s.Greater(ratio, 0.0), ratio, 0.0)


def shuffled_mask(s):
    scores = s.Add(s.input(1, 4, 8, 100), np.where(np.arange(100) % 3, 0, -np.inf))
    return s.Softmax(s.Gather(scores, s.random.permutation(100), axis=3), axis=3)


def attention(s):
    return s.Attention(*(s.input(1, 2, 8, 4) for _ in "qkv"), s.input(8, 8), is_causal=1)


HALF = (np.arange(16) < 8).astype("f").reshape(1, 16, 1)
COUNTS = np.maximum(normal(1, 64), 0)
QKV = [normal(1, 2, 8, 4, seed=seed) for seed in range(3)]
FAULTS = {
    "maximum, then Equal": (
        lambda s: flag(s, s.Equal(s.Max(a := s.input(1, 50, 8), s.input(1, 50, 8)), a)),
        [normal(1, 50, 8), normal(1, 50, 8, seed=1)],
    ),
    "erosion": (erosion, [square()]),
    "erosion by a pool": (pooled_erosion, [square()]),
    "count": (
        lambda s: s.Cast(s.ReduceSum(s.input(1, 49, 7, 7), [2, 3]), to=7),
        [np.tri(49, dtype="f").reshape(1, 49, 7, 7)],
    ),
    "maximum beside a mask": (masked_peak, [normal(1, 16, 32), HALF]),
    "minimum of an epsilon": (
        lambda s: s.Log(s.Min(*(s.Add(s.Abs(s.input(1, 400)), 1e-8) for _ in "ab"))),
        [normal(1, 400), np.zeros((1, 400), "f")],
    ),
    "Sinh near 0": (lambda s: s.Sinh(s.input(1, 64)), [normal(1, 64) * 1e-7]),
    "tail of a sigmoid": (
        lambda s: s.Log(s.Reciprocal(s.Add(s.Exp(s.input(1, 64)), 1.0))),
        [normal(1, 64) + 30],
    ),
    "clamp at the lowest float": (
        entropy,
        [np.where(np.arange(10) < 5, normal(4, 10), np.float32(-1e4))],
    ),
    "If that avoids 0 / 0": (scaled_unless_silent, [np.zeros((1, 400), "f")]),
    "Where that hides 0 / 0": (guarded_ratio, [COUNTS, 2 * COUNTS]),
    "Gather of a mask": (shuffled_mask, [normal(1, 4, 8, 100)]),
    "Trilu of infinity": (
        lambda s: s.Trilu(s.Log(s.input(4, 4))),
        [np.triu(np.full((4, 4), 2, "f"))],
    ),
    "masked row": (attention, [*QKV, np.tile(np.float32([-np.inf] * 2 + [0] * 6), (8, 1))]),
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", FAULTS)
def test_result_is_right_without_any_undoing(name, chip):
    draw, arrays = FAULTS[name]
    model, feeds = (
        sketch(draw, 23 if draw is attention else 19),
        {f"in{i}": a for i, a in enumerate(arrays)},
    )
    result, report = run(model, chip)
    assert_sound(report)
    wanted = evaluate(model, feeds)
    if draw is attention:  # ONNX defines these rows as 0; older onnxruntime ignores their mask
        wanted[0][:, :, :2] = 0
    assert_close(evaluate(result, feeds), wanted)


def test_pool_whose_last_window_starts_past_the_input_is_verified():
    def draw(s):
        pooled = s.MaxPool(s.input(1, 4, 2, 4), kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1)
        return s.Add(pooled, s.noise(2))

    model = sketch(draw, 22)
    assert_close(evaluate(run(model).model), evaluate(model))


def test_average_that_cancels_stays_zero_before_a_log():
    def draw(s):
        mean = s.AveragePool(s.input(1, 8, 24, 24), kernel_shape=[9, 9])
        return s.Log(s.Add(s.Abs(mean), 1e-8))

    model, feeds = sketch(draw), {"in0": np.round(normal(1, 8, 24, 24))}
    assert_close(evaluate(run(model).model, feeds), evaluate(model, feeds))


@pytest.mark.parametrize("platform", ["rv1103b", "rk3588"])
def test_average_that_cancels_stays_zero_before_a_norm(platform):
    def draw(s):
        mean = s.AveragePool(s.input(1, 2, 24, 24), kernel_shape=[9, 9])
        return s.LpNormalization(s.Relu(s.Gather(mean, [1, 0, 1], axis=1)), axis=1)

    model, feeds = sketch(draw), {"in0": np.round(normal(1, 2, 24, 24))}
    assert_close(evaluate(run(model, platform).model, feeds), evaluate(model, feeds))


def test_erosion_keeps_its_ones_on_the_given_data():
    result, report = run(sketch(erosion), "rk3588", data=[{"in0": square()}])
    assert evaluate(result, {"in0": square()})[0].sum() == 36 * 36
    assert not report.verification.waived


@pytest.mark.parametrize(
    "draw",
    [
        lambda s: s.ReduceSum(s.input(1, 4, 256, 256), [2, 3]),
        lambda s: s.Mul(
            s.Conv(s.Mul(s.Tanh(s.input(1, 4, 64)), 0.01), normal(1, 4, 3) * 2), 32767.0
        ),
        lambda s: s.Mul(s.Conv(s.input(1, 4, 64), normal(1, 4, 3) * 1e-3), 1e-3),
    ],
)
def test_no_constant_leaves_the_range_of_float16(draw):
    weights = run(sketch(draw), "rk3588", precision="fp16").main.weights.values()
    peaks = [np.abs(each).max() for each in weights if each.dtype == "f" and each.any()]
    assert all(6.1e-5 <= peak <= 65504 for peak in peaks)


def test_guard_that_float16_loses_is_warned_of():
    (warning,) = run(sketch(lambda s: s.LpNormalization(s.input(2, 64))), "rk2118").report.warnings
    assert "float16 cannot hold" in warning


def test_mask_constant_is_harmless_in_float16():
    mask = np.triu(np.full((8, 8), LOWEST), 1)
    model = sketch(lambda s: s.Softmax(s.Add(s.features(1, 4, 8, 8), mask), axis=3))
    assert not run(model, "rk3588", precision="fp16").report.warnings


ONCE_REFUSED = {
    "large pool on a small map": (
        lambda s: s.MaxPool(s.input(1, 8, 5, 4), kernel_shape=[13, 13], pads=[6] * 4),
        19,
    ),
    "float64 Trilu": (lambda s: s.Trilu(s.input(4, 4, dtype="float64")), 19),
    "Resize up and down": (lambda s: s.Resize(s.input(1, 1, 8, 8), [1, 1, 0.6, 1.7]), 10),
    "LpPool with SAME": (
        lambda s: s.LpPool(
            s.input(1, 2, 31, 4), kernel_shape=[1, 9], strides=[4, 2], auto_pad="SAME_UPPER"
        ),
        19,
    ),
    "AffineGrid": (lambda s: s.AffineGrid(s.input(2, 2, 3), [2, 3, 5, 8]), 20),
    "one dilated tap": (
        lambda s: s.conv(
            s.features(1, 20, 47, 8),
            20,
            20,
            (1, 3),
            dilations=[2, 1],
            strides=[11, 1],
            pads=[16, 16, 0, 1],
        ),
        19,
    ),
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ONCE_REFUSED)
def test_valid_model_fits(name, chip):
    result, report = run(model := sketch(*ONCE_REFUSED[name]), chip)
    assert_sound(report)
    assert report.fits
    assert_close(evaluate(result), evaluate(model))


@pytest.mark.parametrize("random", ["RandomNormalLike", "RandomUniformLike", "Bernoulli"])
def test_random_operator_draws_the_same_in_both_models(random):
    model = sketch(
        lambda s: s.Add(x := s.Sigmoid(s.Mul(s.input(1, 2, 40), 1.0)), s.node(random, x))
    )
    result, report = run(model, "rk3588")
    assert ops(result) == ["Sigmoid", random, "Add"]
    assert (report.verification.max_error, report.verification.waived) == (0, [])


@pytest.mark.parametrize("seed", range(56))
def test_tangled_graph_stays_equal_on_every_kind_of_input(seed):
    model = tangle(seed)
    result, report = run(model, list(FAMILIES)[seed % 7], optimize=seed % 3 == 0)
    assert not wrong_outputs(model, result, seed + 1)
    assert not [each for each in report.warnings if each.startswith("The rule")]


@pytest.mark.parametrize("chip", CHIPS)
def test_norm_without_an_epsilon_is_undefined_on_a_flat_map_as_the_original_is(chip):
    model = sketch(lambda s: s.MeanVarianceNormalization(s.input(1, 2, 4, 4)))
    x = normal(1, 2, 4, 4)
    x[:, 0] = 0
    feeds = {"in0": x}
    [got], [want] = evaluate(run(model, chip).model, feeds), evaluate(model, feeds)
    assert np.isnan(want[:, 0]).all()
    np.testing.assert_allclose(got, want, atol=1e-5, equal_nan=True)


def test_mean_variance_normalization_of_tiny_values_has_unit_variance():
    model = sketch(lambda s: s.MeanVarianceNormalization(s.input(1, 1, 1, 2)))
    tiny = {"in0": np.float32([[[[1e-10, 3e-10]]]])}
    np.testing.assert_allclose(evaluate(legalized(model).model, tiny)[0].ravel(), [-1, 1], 1e-5)


@pytest.mark.parametrize("has_weights", [False, True])
def test_masked_scores_do_not_stand_in_for_a_constant_part(has_weights):
    """As in attention with a sink, where the layers are prepared for int16."""

    def draw(s):
        rows, mask = s.input(1, 6, 16), s.input(1, 1, 12)
        scores = s.Add(s.MatMul(rows, s.noise(16, 12) if has_weights else s.input(1, 16, 12)), mask)
        return s.Softmax(s.Concat(scores, s.noise(1, 6, 1), axis=2), axis=-1)

    model, plan = sketch(draw), Plan().tuned(port_barriers=True)
    result = assemble(candidate(model, "rv1106", plan, toolkit="2.3.2").rewritten.main)
    mask = np.where(np.arange(12) < 2, -np.inf, 0).astype("f").reshape(1, 1, 12)
    feeds = feeds_for(model) | {"in1": mask}
    assert_close(evaluate(result, feeds), evaluate(model, feeds))
