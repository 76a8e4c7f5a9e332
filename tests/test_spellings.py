"""Norms, attention and fused operators, as exporters and onnxruntime's optimizer write them."""

import numpy as np
import pytest

from sketches.judges.harness import assert_close, assert_sound, diagnose, legalized, ops, run
from sketches.sketch import OLDEST_RUNTIME, evaluate, feeds_for, sketch

MS = {"domain": "com.microsoft"}


def tokens(s):
    return s.input(2, 6, 16)


def lengths(s):
    return s.Cast(s.Add(s.input(2, dtype="int64"), 3), to=6)


def embedded(s):
    ids, mask = (s.Cast(s.input(2, 6, dtype="int64"), to=6) for _ in "ab")
    tables = s.noise(9, 16), s.noise(8, 16), "", s.noise(16), s.noise(16)
    y, count = s.EmbedLayerNormalization(ids, "", *tables, mask, count=2, **MS)
    return s.Attention(y, s.noise(16, 48), s.noise(48), count, num_heads=2, **MS)


def rotary(interleaved):
    def draw(s):
        places, tables = np.arange(12).reshape(2, 6), (s.noise(20, 4), s.noise(20, 4))
        return s.RotaryEmbedding(tokens(s), places, *tables, interleaved=interleaved, **MS)

    return draw


FUSED = {
    "FusedConv": lambda s: s.FusedConv(
        s.input(1, 3, 9, 9),
        s.noise(8, 3, 3, 3),
        activation="Clip",
        activation_params=[0.0, 0.6],
        **MS,
    ),
    "FusedGemm": lambda s: s.FusedGemm(
        s.input(2, 8), s.noise(8, 4), s.noise(4), activation="LeakyRelu", activation_alpha=0.2, **MS
    ),
    "FusedMatMul": lambda s: s.FusedMatMul(tokens(s), tokens(s), transB=1, alpha=0.25, **MS),
    "Gelu": lambda s: s.Gelu(tokens(s), **MS),
    "BiasGelu": lambda s: s.BiasGelu(tokens(s), s.noise(16), **MS),
    "FastGelu": lambda s: s.FastGelu(tokens(s), s.noise(16), **MS),
    "QuickGelu": lambda s: s.QuickGelu(tokens(s), **MS),
    "SkipLayerNormalization": lambda s: s.SkipLayerNormalization(
        tokens(s), tokens(s), *(s.noise(16) for _ in "abc"), count=4, **MS
    )[::3],
    "SkipSimplified": lambda s: s.SkipSimplifiedLayerNormalization(
        tokens(s), tokens(s), s.noise(16), **MS
    ),
    "Simplified": lambda s: s.SimplifiedLayerNormalization(tokens(s), s.noise(16), epsilon=1e-3),
    "Attention": lambda s: s.Attention(
        tokens(s), s.noise(16, 48), s.noise(48), num_heads=2, unidirectional=1, **MS
    ),
    "Attention with lengths": lambda s: s.Attention(
        tokens(s), s.noise(16, 48), s.noise(48), lengths(s), num_heads=4, **MS
    ),
    "MultiHeadAttention": lambda s: s.MultiHeadAttention(
        *(tokens(s) for _ in "qkv"),
        s.noise(48),
        np.int32([[1] * 6, [1, 1, 1, 0, 0, 0]]),
        num_heads=2,
        **MS,
    ),
    "EmbedLayerNormalization": embedded,
    "RotaryEmbedding": rotary(0),
    "interleaved": rotary(1),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_operator_becomes_plain_onnx(name):
    model = sketch(FUSED[name], 17)
    result, report = run(model, "rk3588")
    assert_sound(report)
    assert [entry.domain for entry in result.opset_import] == [""]
    assert not diagnose(model, "rk3588").fits
    assert_close(evaluate(result, feeds := feeds_for(model, 3)), evaluate(model, feeds))


def test_nodes_behind_a_foreign_operator_are_checked():
    def draw(s):
        return s.conv(s.Inverse(s.input(1, 8, 20, 20), **MS), 8, 8, (9, 9), 8)

    report = diagnose(sketch(draw), "rk3588")
    assert [each.id for each in report.errors][:2] == ["op.foreign", "depthwise.kernel"]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk", [(3, 4), (4, 5)]),
        ("b h i d, b h j d -> b h i j", [(1, 2, 5, 4), (1, 2, 6, 4)]),
        ("...ij,...j->...i", [(2, 3, 4, 5), (1, 3, 5)]),
        ("bchw,bc->bhw", [(2, 4, 3, 5), (2, 4)]),
        ("i,j->ij", [(3,), (4,)]),
        ("ab,bc,cd->da", [(2, 3), (3, 4), (4, 5)]),
        ("abc->ba" if OLDEST_RUNTIME else "abc->ca", [(2, 3, 4)]),
    ],
)
def test_einsum_becomes_products(equation, shapes):
    model = sketch(lambda s: s.Einsum(*(s.input(*shape) for shape in shapes), equation=equation))
    assert "Einsum" not in ops(legalized(model, "rk3588").model)


NORMS = {
    "two axes": lambda s, x: s.Div(
        c := s.Sub(x, s.ReduceMean(x, [1, 2])),
        s.Sqrt(s.Add(s.ReduceMean(s.Pow(c, 2.0), [1, 2]), 1e-8)),
    ),
    "root of a sum": lambda s, x: s.Div(x, s.Sqrt(s.Add(s.ReduceSum(s.Mul(x, x), [1]), 1e-6))),
    "lost axis": lambda s, x: s.Div(x, s.Unsqueeze(s.ReduceL2(x, [2], keepdims=0), [2])),
    "power of a half": lambda s, x: s.Div(x, s.Max(s.Pow(s.ReduceSumSquare(x, [-1]), 0.5), 1e-6)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_is_read_and_stays_on_the_npu_where_it_has_one(name):
    model = sketch(lambda s: NORMS[name](s, s.features(1, 16, 30)))
    assert not legalized(model, "rk3588").report.findings
    assert {each.op for each in legalized(model, "rv1103b").report.findings} == {"Div"}


def test_gelu_with_a_rounded_root_needs_no_erf_layer():
    model = sketch(
        lambda s: s.Mul(
            s.Mul(x := s.features(1, 8, 4, 4), s.Add(s.Erf(s.Div(x, 1.4140625)), 1.0)), 0.5
        )
    )
    assert not legalized(model).report.findings


def test_row_that_is_all_masked_stays_zero():
    def draw(s):
        odds = s.Softmax(
            s.Add(s.input(1, 2, 4, 4), s.Where(s.input(4, 4, dtype="bool"), 0.0, -np.inf))
        )
        return s.Where(s.IsNaN(odds), 0.0, odds)

    model = sketch(draw)
    feeds = feeds_for(model) | {"in1": np.tri(4, k=-1, dtype=bool)}
    assert_close(evaluate(run(model).model, feeds), evaluate(model, feeds))


def test_sequences_become_slices_and_concats():
    def draw(s):
        parts = s.SplitToSequence(s.features(1, 24, 6, 6), 8, axis=1)
        grown = s.SequenceInsert(s.SequenceErase(parts, 0), s.Tanh(s.SequenceAt(parts, 0)))
        return s.ConcatFromSequence(grown, axis=2, new_axis=1)

    assert not [op for op in ops(legalized(sketch(draw), "rk3588").model) if "Sequence" in op]


@pytest.mark.parametrize("platform", ["rv1103b", "rk3588"])
def test_batch_first_recurrence_equals_the_time_first_one(platform):
    def draw(s, layout):
        x, weights = s.input(2, 5, 4), (s.noise(9, 4)[None], s.noise(9, 3)[None])
        if layout:
            return s.GRU(x, *weights, hidden_size=3, layout=1)
        return s.Transpose(
            s.GRU(s.Transpose(x, perm=[1, 0, 2]), *weights, hidden_size=3), perm=[2, 0, 1, 3]
        )

    result = run(sketch(lambda s: draw(s, 1), typed=False), platform)
    assert_close(evaluate(result.model), evaluate(sketch(lambda s: draw(s, 0))))


def test_bias_of_a_wide_linear_layer_is_left_alone():
    model = sketch(lambda s: s.Add(s.MatMul(s.input(1, 32), s.noise(32, 8200)), s.noise(8200)))
    report = run(model, "rk3588").report
    assert report.fits and not report.rewrites
