import numpy as np
import pytest

from rknn_legalize.passes import RULES
from rknn_legalize.targets import FAMILIES, TOOLKITS
from sketches.cases import CASES, Case
from sketches.draws.networks import network_model
from sketches.draws.operators import graph_model, window_model
from sketches.judges.harness import assert_builds, fired, legalized, ops, run
from sketches.parts import conditional, loop, recurrent
from sketches.sketch import evaluate, sketch


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    CASES[name].check()


def test_every_rule_has_a_case_and_states_its_identity():
    rules = RULES.values()
    assert set(RULES) == {case.rule for case in CASES.values() if case.rule}
    assert set(FAMILIES) == {case.platform for case in CASES.values()}
    assert all(rule.identity for rule in rules)


@pytest.mark.parametrize("name", CASES)
def test_vendor_compiler_builds_the_rule(name, toolkit):
    """An older runtime lacks the CPU layer that some rules leave, and the tool must say so."""
    result = CASES[name].result(toolkit=toolkit.version)
    if result.report.fits or toolkit.version == TOOLKITS[0]:
        assert_builds(toolkit, result)
    else:
        assert all("--approximate" in each.advice for each in result.report.errors)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("seed", "op"), [(1, "Conv"), (2, "Conv"), (3, "ConvTranspose")])
def test_vendor_compiler_builds_random_layers(seed, op, family, toolkit):
    assert_builds(toolkit, run(window_model(seed, op), family, toolkit=toolkit.version))


@pytest.mark.parametrize("seed", range(4))
def test_vendor_compiler_builds_random_networks(seed, toolkit):
    assert_builds(toolkit, run(network_model(seed), "rk3588", toolkit=toolkit.version))


@pytest.mark.parametrize("seed", range(28))
def test_random_graph_fits_a_chip_with_a_full_cpu_or_says_why(seed):
    model = graph_model(seed)
    legalized(model, "rk3588")
    report = run(model, list(FAMILIES)[seed % 7]).report
    assert all(each.id == "op.unsupported" and each.advice for each in report.errors)


def relu6_like(shift=3.0, top=6.0, divisor=6.0):
    return lambda s, x: s.Div(s.Mul(x, s.Clip(s.Add(x, shift), 0.0, top)), divisor)


NEAR_MISSES = {
    "other shift": (relu6_like(shift=2.9), "HardSwish"),
    "other top": (relu6_like(top=5.0), "HardSwish"),
    "rounded divisor": (relu6_like(divisor=6.001), "HardSwish"),
    "slope above one": (lambda s, x: s.Max(x, s.Mul(x, 1.5)), "LeakyRelu"),
    "other threshold": (lambda s, x: s.Where(s.Greater(x, 0.1), x, s.Mul(x, 0.2)), "LeakyRelu"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_not_collapsed(name):
    draw, activation = NEAR_MISSES[name]
    assert activation not in ops(legalized(Case(None, draw).model(), "rk3588").model)


def test_activation_that_does_not_rise_stays_after_max_pool():
    model = Case(None, lambda s, x: s.HardSwish(s.MaxPool(x, kernel_shape=[2, 2]))).model()
    assert ops(legalized(model, "rk3588").model) == ["Conv", "MaxPool", "HardSwish"]


def test_activation_follows_the_sum_of_a_split_kernel():
    model = Case(None, lambda s, x: s.Relu(s.conv(x, 16, 16, (9, 3), 16))).model()
    assert ops(legalized(model).model)[-2:] == ["Add", "Relu"]


def test_fused_groups_follow_the_chips_table():
    model = Case(None, lambda s, x: s.Sigmoid(s.conv(s.Relu(x), 16, 16))).model()
    assert [group.ops for group in run(model, "rv1103b").report.fused] == [["Conv", "Relu"]]
    assert [g.ops for g in run(model, "rk3588").report.fused] == [
        ["Conv", "Relu"],
        ["Conv", "Sigmoid"],
    ]


def test_rule_applies_only_where_it_is_needed():
    model = CASES["decompose-layer-norm"].model()
    assert "LayerNormalization" in ops(legalized(model, "rk3588").model)
    assert "LayerNormalization" not in ops(legalized(model, "rv1106").model)


def test_optimizing_is_opt_in_and_lowers_the_estimate():
    model = CASES["deconv-by-phases optimized"].model()
    assert not run(model).report.rewrites
    report = run(model, optimize=True).report
    assert report.cost_after.cycles < report.cost_before.cycles / 4


def test_branch_that_could_leak_nan_is_not_blended():
    model = Case(None, lambda s, x: conditional(s, s.Abs(x), otherwise="Log")).model()
    result = run(model, "rk3588")
    assert "If" in ops(result.model)
    assert any("Log could leak" in reason for reason in result.report.errors[0].declined)


def test_loop_of_variable_length_stays_and_is_reported():
    result = run(Case(None, lambda s, x: loop(s, x, s.input(1, dtype="int64"))).model())
    assert [each.id for each in result.report.errors] == ["model.control_flow"]


def test_long_recurrence_suggests_a_one_step_export():
    report = run(Case(None, recurrent("GRU", 3), shape=(1, 16, 200)).model()).report
    assert "export one step" in report.errors[0].declined[0]


def test_zero_vector_stays_zero_under_lp_normalization():
    model = sketch(lambda s: s.LpNormalization(s.Relu(s.input(1, 8, 4, 4)), axis=1))
    result = run(model, data=[{"in0": np.zeros((1, 8, 4, 4), "f")}])
    assert "decompose-lp-norm" in fired(result.report)
    assert not evaluate(result.model, {"in0": np.zeros((1, 8, 4, 4), "f")})[0].any()


@pytest.mark.parametrize(
    ("platform", "shape", "limit"),
    [
        ("rv1103b", (1, 3, 2, 5000), "model.input_width"),
        ("rk3588", (2000, 1, 3, 1), "model.input_batch"),
        ("rk2118", (1, 8, 17000), "model.output_length"),
    ],
)
def test_interface_that_no_rewrite_can_help_is_reported(platform, shape, limit):
    report = run(sketch(lambda s: s.features(*shape)), platform).report
    assert [each.id for each in report.errors] == [limit]


@pytest.mark.parametrize(("steps", "is_slow"), [(4, False), (120, True)])
def test_long_unrolling_says_that_the_build_is_slow(steps, is_slow):
    report = run(Case(None, recurrent("LSTM", 4), shape=(1, 16, steps)).model()).report
    assert any("may take minutes" in note for note in report.notes) == is_slow
