"""Layouts against numpy, and what a region becomes once it is laid out."""

import math

import numpy as np
import pytest

from rknn_legalize.passes.layout.layouts import laid_out, plain, transposed
from rknn_legalize.rewrite.decisions import Plan
from rknn_legalize.targets import FAMILIES, Target
from rknn_legalize.targets.layout_traps import LAYOUT_TRAPS
from sketches import parts
from sketches.cases import CASES
from sketches.cases.blocks import rolled
from sketches.draws.attention import attention_model, move_model
from sketches.judges.harness import (
    assert_builds,
    assert_close,
    built,
    candidate,
    diagnose,
    fired,
    legalized,
    ops,
    run,
)
from sketches.probes.layouts import LAYOUT_PROBES
from sketches.probes.spellings import SPELLINGS
from sketches.sketch import evaluate, feeds_for, sketch


@pytest.mark.parametrize("seed", range(12))
def test_transposed_tensor_lies_in_the_same_map(seed):
    random = np.random.default_rng(seed)
    shape = tuple(random.integers(1, 5, random.integers(2, 7)).tolist())
    perm = tuple(random.permutation(len(shape)).tolist())
    values = np.arange(math.prod(shape)).reshape(shape)
    image = laid_out(values.transpose(perm), transposed(plain(shape), shape, perm))
    assert image.ndim == 4
    assert (image.ravel() == values.ravel()).all()


def test_transpose_that_cuts_across_an_axis_of_the_map_has_no_layout():
    assert transposed(plain((6, 4)), (4, 6), (1, 0)) is None


def test_moves_that_no_one_transpose_makes_stay_equal():
    def draw(s):
        y = s.Transpose(s.Reshape(s.features(1, 6, 4, 5), [4, 6, 5]), perm=[1, 0, 2])
        y = s.Transpose(s.Reshape(y, [5, 8, 3]), perm=[2, 1, 0])
        return parts.linear(s, y, 5, 7)

    legalized(sketch(draw), "rv1106", "lay-out")


@pytest.mark.parametrize("draw", [move_model, attention_model])
@pytest.mark.parametrize("seed", range(21))
def test_random_region_stays_equal_and_is_laid_out_once(draw, seed):
    result = legalized(draw(seed), list(FAMILIES)[seed % 6])
    assert "layer.form" not in {each.id for each in result.report.findings}


@pytest.mark.parametrize("draw", [move_model, attention_model])
@pytest.mark.parametrize("seed", range(9))
def test_vendor_compiler_builds_a_random_region(draw, seed, toolkit):
    family = ("rv1103b", "rv1106", "rk3588")[seed % 3]
    assert_builds(toolkit, run(draw(seed), family, toolkit=toolkit.version))


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("family", ["rv1106", "rk3588"])
def test_vendor_compiler_builds_the_known_form_of_a_spelling(name, family, toolkit):
    assert_builds(toolkit, legalized(SPELLINGS[name](), family, toolkit=toolkit.version))


def test_check_warns_of_a_spelling_that_is_no_known_form():
    report = diagnose(SPELLINGS["scaled-rows"](), "rk3588")
    assert report.fits
    assert {(each.id, each.severity, each.repairable) for each in report.findings} == {
        ("layer.form", "unchecked", True)
    }


def test_classifier_and_signals_are_left_alone():
    def draw(s):
        x = s.Relu(s.features(1, 16, 40))
        signal = s.Add(x, s.conv(x, 16, 16, [3], pads=[1, 1]))
        pooled = s.Flatten(s.GlobalAveragePool(s.features(1, 16, 4, 4)))
        return [signal, s.Softmax(s.Gemm(pooled, s.noise(16, 10), s.noise(10)))]

    assert not run(sketch(draw), "rk3588").report.rewrites


def test_region_keeps_its_spelling_where_the_rule_is_off():
    result = run(CASES["lay-out block"].model(), "rk3588", ignore=["lay-out", "split-projection"])
    assert "lay-out" not in fired(result.report)
    assert ops(result.model).count("MatMul") == 4


def windowed(s):
    """Three projections of the same windows, and a residual sum."""
    x = s.Transpose(s.features(1, 32, 12, 20), perm=[0, 2, 3, 1])
    grid = s.Transpose(s.Reshape(x, [1, 3, 4, 5, 4, 32]), perm=[0, 1, 3, 2, 4, 5])
    tokens = s.Reshape(grid, [15, 16, 32])
    heads = (s.Reshape(parts.linear(s, tokens, 32, 32), [15, 16, 2, 16]) for _ in "qkv")
    q, k, v = (s.Transpose(each, perm=[0, 2, 1, 3]) for each in heads)
    y = s.MatMul(s.Softmax(s.MatMul(q, s.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v)
    y = s.Reshape(s.Transpose(y, perm=[0, 2, 1, 3]), [1, 3, 5, 4, 4, 32])
    y = s.Reshape(s.Transpose(parts.linear(s, y, 32, 32), perm=[0, 1, 3, 2, 4, 5]), [1, 12, 20, 32])
    return s.Transpose(s.Add(x, y), perm=[0, 3, 1, 2])


def test_windows_are_formed_by_one_cut_and_undone_by_another():
    written = ops(legalized(sketch(windowed), "rv1106").model)
    assert [written.count(op) for op in ("Split", "Concat", "Conv", "Add")] == [2, 2, 5, 1]


def test_heads_that_share_their_keys_do_not_repeat_them():
    model = legalized(CASES["lay-out shared keys"].model(), "rv1106").model
    assert not {"Expand", "Tile"} & set(ops(model))
    assert ops(model).count("Conv") == 3


@pytest.mark.parametrize("family", ["rv1103b", "rv1106"])
def test_mask_of_minus_infinity_passes_through_the_moves(family):
    def draw(s):
        q, k = (s.features(1, 4, 12, 12) for _ in "qk")
        scores = s.Add(s.MatMul(q, k), s.input(1, 1, 12, 12))
        return s.Softmax(s.Transpose(scores, perm=[2, 0, 1, 3]), axis=-1)

    model = sketch(draw)
    feeds = feeds_for(model) | {"in2": np.triu(np.full((1, 1, 12, 12), -np.inf, "f"), 1)}
    assert_close(evaluate(run(model, family).model, feeds), evaluate(model, feeds))


def test_each_layout_trap_has_a_probe():
    assert LAYOUT_PROBES.keys() == LAYOUT_TRAPS.keys()


@pytest.mark.parametrize("name", LAYOUT_PROBES)
def test_vendor_compiler_builds_a_layout_only_while_its_trap_is_avoided(name, toolkit):
    model, family, release = LAYOUT_PROBES[name]
    avoiding = assert_builds(toolkit, run(model(), family, toolkit=toolkit.version))
    if toolkit.version == release:
        exposed = run(model(), family, toolkit=release, ignore=name).model
        build = built(toolkit, exposed, target := Target.of(family, toolkit=release))
        assert not build.runs_on(target) or len(build.log.cpu_layers) > len(avoiding.log.cpu_layers)


def test_region_that_is_estimated_dearer_is_marked():
    def dearer(draw):
        decisions = candidate(sketch(draw), "rk3588", Plan()).rewritten.driver.decisions
        return [each.is_dearer for each in decisions if each.taken.rule == "lay-out"]

    assert dearer(lambda s: s.Softmax(s.input(700, 16, 2, 33), axis=0)) == [True]
    assert dearer(lambda s: parts.linear(s, rolled(s, s.features(1, 16, 12, 20)), 16, 8)) == [False]
