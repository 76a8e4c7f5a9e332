"""Deliberately broken rules, which the verifier must catch, and models that are hard to verify."""

import dataclasses
from unittest.mock import Mock

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from rknn_legalize import UsageError, VerificationError
from rknn_legalize.formats import spilling
from rknn_legalize.formats.files import read
from rknn_legalize.passes import RULES
from rknn_legalize.passes.blocks.convolution import Convolution
from rknn_legalize.verify.slots import FEW_RUNS, Slot
from sketches.judges.harness import fired, legalized, ops, run, shared_runtime
from sketches.parts import conditional
from sketches.sketch import Sketch, evaluate, feeds_for, sketch


@pytest.fixture
def sabotage(monkeypatch):
    def replace(name, rewrite):
        rule = RULES[name]
        monkeypatch.setitem(RULES._rules, name, dataclasses.replace(rule, rewrite=rewrite))
        return rule.rewrite

    return replace


@pytest.fixture
def dropped_tap(sabotage):
    def rewrite(node, target, b):
        weight = node.inputs[1].data.copy()
        weight[..., -1, -1] = 0
        return split(b.copy(node, node.x, weight)[0].producer, target, b)

    split = sabotage("split-kernel", rewrite)


def large_kernel(s):
    return s.conv(s.input(1, 8, 20, 20), 8, 8, (11, 11), 8)


def test_dropped_tap_is_caught_and_its_rule_named(dropped_tap):
    with pytest.raises(VerificationError, match='first at "conv0.0" .rewritten by split-kernel'):
        run(sketch(large_kernel))


def test_error_that_the_outputs_hide_is_caught(dropped_tap):
    with pytest.raises(VerificationError, match="split-kernel"):
        run(sketch(lambda s: s.Sigmoid(s.Add(s.Abs(large_kernel(s)), 50.0))))


def test_error_in_the_branch_not_taken_is_caught(dropped_tap):
    model = sketch(lambda s: conditional(s, s.Neg(s.Abs(s.input(1, 16, 12, 12)))))
    with pytest.raises(VerificationError, match="differs"):
        run(model, "rk3588")


def test_zero_in_place_of_minus_infinity_is_caught(sabotage):
    def rewrite(node, target, b):
        x = b.pad(node.x, [(4, 4), (4, 4)])
        return b.MaxPool(b.MaxPool(x, kernel_shape=[5, 5]), kernel_shape=[5, 5])

    sabotage("cascade-max-pool", rewrite)
    model = sketch(lambda s: s.MaxPool(s.input(1, 8, 20, 20), kernel_shape=[9, 9], pads=[4] * 4))
    with pytest.raises(VerificationError, match="cascade-max-pool"):
        run(model, ignore=["max-of-shifts"])
    result, report = run(model)
    assert report.fits
    assert ([each.rule for each in report.undone], "Max" in ops(result)) == (
        ["cascade-max-pool"],
        True,
    )


def test_rewrite_that_destroys_exact_ties_is_undone(monkeypatch):
    monkeypatch.setattr("rknn_legalize.rewrite.driver.mark_uses", lambda graph: None)
    mask = np.pad(np.ones((1, 1, 40, 40), "f"), [(0, 0), (0, 0), (4, 4), (4, 4)])

    def erosion(s):
        total = s.Conv(s.input(*mask.shape), np.ones((1, 1, 5, 5)), pads=[2] * 4)
        return s.Cast(s.Equal(s.Div(total, 25.0), 1.0), to=1)

    for data in (None, [{"in0": mask}]):
        result, report = run(sketch(erosion), "rk3588", data=data)
        assert evaluate(result, {"in0": mask})[0].sum() == 36 * 36
        assert [each.rule for each in report.undone] == ["fold-into-conv"]
        assert "exact ties" in report.undone[0].reason


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        ("zeros", lambda b, x: b.Mul(x, b.Div(b.Abs(x), b.Abs(x)))),
        ("0 to 255", lambda b, x: b.Clip(x, None, 100.0)),
        ("int16 scale", lambda b, x: b.Clip(x, -1000.0)),
    ],
)
def test_fault_that_only_one_kind_of_input_shows_is_undone(kind, wrong, sabotage):
    sabotage("drop-neutral", lambda node, target, b: node.data(1) and wrong(b, node.x))
    result, report = run(sketch(lambda s: s.Mul(s.input(1, 64), 1.0)), "rk3588")
    assert ops(result) == ["Mul"]
    assert f'"{kind}"' in report.undone[0].reason


def test_token_ids_cover_the_table(sabotage):
    sabotage("drop-neutral", lambda node, target, b: b.Clip(node.x, None, 5.0))
    table = np.arange(100.0).reshape(100, 1)
    report = run(sketch(lambda s: s.Mul(s.Gather(table, s.input(1, 4, dtype="int64")), 1.0))).report
    assert [each.rule for each in report.undone] == ["drop-neutral"]


def test_rule_that_trips_leaves_its_node_and_the_run_goes_on(sabotage):
    sabotage("split-kernel", lambda node, target, b: 1 / 0)
    result, report = run(sketch(lambda s: s.Mean(y := large_kernel(s), s.Tanh(y))))
    assert "ZeroDivisionError" in report.errors[0].declined[0]
    assert "split-kernel failed" in report.warnings[0]
    assert "Mean" not in ops(result)


def test_nan_is_no_match(sabotage):
    def rewrite(node, target, b):
        layer = Convolution.of(node, b).taps((0, 1), (0, 1))
        return layer.but(weight=layer.weight * np.nan).finish(b)

    sabotage("split-kernel", rewrite)
    with pytest.raises(VerificationError, match="differs"):
        run(sketch(large_kernel))


def test_tolerance_is_the_threshold():
    error = run(sketch(large_kernel)).report.verification.max_error
    assert 0 < error < 1e-5
    with pytest.raises(VerificationError):
        run(sketch(large_kernel), tolerance=error / 2)


def test_step_after_a_rewrite_is_compared_at_its_input():
    model = sketch(lambda s: s.Cast(s.Mul(s.Tanh(large_kernel(s)), 1e6), to=7))
    report = run(model, "rk3588").report
    assert any("tipped a step" in note for note in report.verification.notes)
    assert {each.cause for each in report.verification.waived} == {"near tie"}
    assert "near ties" in report.warnings[0]


def test_folding_is_left_out_where_rounding_alone_would_show():
    def draw(s):
        logits = s.Add(s.Mul(s.conv(s.input(1, 8, 40, 40), 8, 8, (3, 3)), 0.7), -13.0)
        return s.Sigmoid(logits)

    result = run(sketch(draw))
    assert ops(result.model) == ["Conv", "Mul", "Add", "Sigmoid"]
    assert any("Nothing was folded" in note for note in result.report.notes)
    assert "--optimize was left out" in run(sketch(draw), optimize=True).report.warnings[0]


ROOT = sketch(lambda s: s.Sqrt(s.input(1, 8, 4, 4)))
POSITIVE = np.full((1, 8, 4, 4), 2.0)


def test_nan_on_random_inputs_asks_for_data():
    with pytest.raises(VerificationError, match="NaN.*--data"):
        run(sketch(lambda s: s.Sqrt(s.Sub(-1.0, s.Abs(s.input(1, 8, 4, 4))))))


def test_sample_on_which_the_original_is_not_finite_is_left_out():
    assert run(ROOT).report.verification.kinds == ["zeros", "0 to 255", "padded masks"]


def test_index_error_on_random_inputs_asks_for_data():
    model = sketch(
        lambda s: s.Gather(s.noise(4, 8), s.Add(s.input(6, dtype="int64"), 3)), typed=False
    )
    with pytest.raises(VerificationError, match="--data"):
        run(model)


def test_data_from_a_file_or_a_folder(tmp_path):
    np.savez(tmp_path / "named.npz", in0=POSITIVE)
    np.savez(tmp_path / "unnamed.npz", POSITIVE * 2)
    assert run(ROOT, data=tmp_path / "named.npz").report.verification.samples == 1
    assert run(ROOT, data=tmp_path).report.verification.samples == 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": POSITIVE}, 'lacks the input "in0"; it has x'),
        ({"in0": POSITIVE, "y": POSITIVE}, '"y", which is not an input'),
        ({"in0": POSITIVE[0, :5]}, r"\[5, 4, 4\], and the model takes float32 \[1, 8, 4, 4\]"),
    ],
)
def test_data_that_does_not_match_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UsageError, match=message):
        run(ROOT, data=tmp_path / "data.npz")


def with_custom_operator(declared):
    s = Sketch()
    middle = s.node("Mystery", large_kernel(s), domain="com.example", gain=2.5)
    y = s.conv(middle, 8, 8, (9, 9), 8)
    if declared:
        s.graph.value_info.append(helper.make_tensor_value_info(middle, 1, [1, 8, 10, 10]))
    model = s.model(y, typed=False)
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(1, [1, 8, 2, 2]))
    return model


@pytest.mark.parametrize(("declared", "splits"), [(True, 2), (False, 1)])
def test_regions_around_a_custom_operator_are_verified(declared, splits):
    original = with_custom_operator(declared)
    model, report = run(original, "rk3588")
    assert [each.id for each in run(original, "rv1106").report.errors] == ["op.unsupported"]
    assert [each.rule for each in report.rewrites] == ["split-kernel"] * splits
    assert len(report.verification.tensors) == splits
    assert 'Mystery "mystery1"' in report.verification.notes[0]
    assert report.findings[0].severity == "unchecked"
    assert original.graph.node[1] in model.graph.node


def test_broken_rule_beside_a_custom_operator_is_caught(dropped_tap):
    with pytest.raises(VerificationError, match="split-kernel"):
        run(with_custom_operator(declared=False), "rk3588")


def test_float16_overflow_is_warned_of():
    model = sketch(lambda s: s.Tanh(s.Mul(s.Abs(s.input(1, 8, 4, 4)), 6e4)))
    assert "65504" in run(model, "rk3588", precision="fp16").report.warnings[0]
    assert not run(model, "rk3588").report.warnings


def test_argument_is_not_changed():
    model = sketch(large_kernel)
    before = model.SerializeToString()
    assert fired(legalized(model).report) == {"split-kernel"}
    assert model.SerializeToString() == before


@pytest.mark.parametrize("pads", [[1, 0, 1, 0], [0, 0, 1, 1], [0, 1, 2, 0]])
def test_pool_counts_its_bottom_pad(pads):
    window = {"kernel_shape": [3, 3], "pads": pads, "count_include_pad": 1}
    model = sketch(lambda s: s.AveragePool(s.features(1, 8, 5, 6), **window))
    feeds = feeds_for(model)
    with Slot(shared_runtime(), [read(model)]) as slot:
        (got,) = slot.run(feeds).fetch([model.graph.output[0].name]).values()
    np.testing.assert_allclose(got, ReferenceEvaluator(model).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize(
    "operands", [([0, 0, -1, 13, 0, 0, 9, 2],), ([13, -1, 2, 9], "", [-1, 2])], ids=["all", "axes"]
)
def test_pad_that_wraps_more_than_once_needs_no_waiver(operands):
    model = sketch(lambda s: s.Pad(s.input(1, 3, 4, 5), *operands, mode="wrap"))
    feeds, result = feeds_for(model), run(model)
    wanted = np.pad(feeds["in0"][:, :, 1:], [(0, 0), (0, 0), (0, 9), (13, 2)], "wrap")
    assert not result.report.verification.waived
    for each in (model, result.model):
        np.testing.assert_array_equal(evaluate(each, feeds)[0], wanted)


def test_large_model_stays_open_once_it_runs_often(monkeypatch):
    model = sketch(lambda s: s.conv(s.input(1, 32, 4, 4), 32, 32, (3, 3)))
    monkeypatch.setattr(spilling, "HEAVY", 50_000)
    runtime, output = Mock(wraps=shared_runtime()), model.graph.output[0].name
    runtime.scratch = shared_runtime().scratch
    with Slot(runtime, [read(model)]) as slot:
        answers = [slot.run(feeds_for(model)).fetch([output]) for _ in range(2 * FEW_RUNS)]
    loads = [each.args for each in runtime.call.call_args_list if each.args[0] == "load"]
    assert [afresh for *_, afresh in loads] == [True, False]
    assert np.array_equal(answers[0][output], answers[-1][output])
