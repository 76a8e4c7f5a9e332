"""Each trap's probe is repaired, on a chip that falls for it."""

import numpy as np
import pytest

from rknn_legalize.formats.files import read
from rknn_legalize.targets import TOOLKITS, Target, measured
from rknn_legalize.toolkit.recipe import Recipe
from sketches import parts
from sketches.judges.harness import (
    assert_builds,
    diagnose,
    legalized,
    ops,
    run,
    simulates_rightly,
)
from sketches.probes import edges, traps
from sketches.sketch import feeds_for, sketch

HANG_SECONDS = 3  # a probe that builds takes a fraction of one
HANGING = {"high-map", "conv-of-reshaped-vector", "scaled-copy-added"}  # any other must end

# These only steer the choice between forms that fit, or have no exact cure.
NOT_REPAIRED = {"high-map", "unaligned-reshape", "infinite-constant", "uncalibrated-scalar"}
NOT_REPAIRED |= {"short-vector-layer"}


def victims(toolkit):
    """rk3588 if it is one of them, since it has every operator that a probe needs."""
    table = measured("traps", toolkit)
    return {
        name: "rk3588" if "rk3588" in families else families[0]
        for name, families in table.items()
        if families and name not in NOT_REPAIRED
    }


@pytest.mark.parametrize(("name", "family"), (victims(TOOLKITS[1]) | victims(TOOLKITS[0])).items())
def test_probe_is_rewritten_into_an_equal_model(name, family):
    assert legalized(traps.TRAPS[name](), family).report.rewrites


@pytest.mark.parametrize("name", victims(TOOLKITS[1]) | victims(TOOLKITS[0]))
def test_vendor_compiler_builds_the_repaired_probe(name, toolkit):
    family = victims(toolkit.version).get(name, "rk3588")
    assert_builds(toolkit, run(traps.TRAPS[name](), family, toolkit=toolkit.version))


@pytest.mark.parametrize("name", sorted(traps.TRAPS.keys() - traps.MISCOMPILED.keys()))
def test_trap_is_not_stale(name, toolkit):
    """With all else legalized, its probe still fails on a family that the profile names."""
    families = sorted(measured("traps", toolkit.version)[name], key=lambda each: each != "rv1106")

    def fails(family):
        target = Target.of(family, toolkit=toolkit.version)
        exposed = run(traps.TRAPS[name](), family, toolkit=toolkit.version, ignore=name).model
        recipe = Recipe(read(exposed), target, [feeds_for(exposed)])
        build = toolkit.build(recipe, HANG_SECONDS if name in HANGING else None)
        if build.outcome == "timeout":
            return name in HANGING
        return not build.runs_on(target) or build.log.cpu_layers

    assert not families or any(map(fails, families))
    assert any(measured("traps", release)[name] for release in TOOLKITS)


@pytest.mark.parametrize("name", traps.MISCOMPILED)
def test_simulator_is_wrong_on_the_probe_and_right_once_it_is_repaired(name, toolkit):
    probe, target = traps.MISCOMPILED[name](), Target.of("rk3588", toolkit=toolkit.version)
    assert not simulates_rightly(toolkit, probe, target)
    assert simulates_rightly(toolkit, run(probe, "rk3588", toolkit=toolkit.version).model, target)


@pytest.mark.parametrize("seed", range(24))
def test_pool_larger_than_its_map_is_rewritten_unless_each_window_covers_it(seed):
    random = np.random.default_rng(seed)
    size, kernel, stride = map(int, random.integers([2, 7, 1], [7, 14, 4]))
    pads = random.integers(kernel // 2, kernel, 4).tolist()
    draw = edges.pool(kernel, kernel, pads=pads, strides=[stride, 1])
    legalized(traps.after(draw, 1, 8, size, size + 2)(), "rk3588")


def test_zero_pad_stays_before_a_pool_of_values_that_are_not_negative():
    model = sketch(
        lambda s: edges.pool(2, 2)(s, s.Pad(s.Relu(s.input(1, 16, 8, 8)), [0, 0, 1, 1] * 2))
    )
    assert ops(legalized(model).model) == ["Relu", "Pad", "MaxPool"]


def test_layer_that_only_the_older_release_crashes_on_is_reported():
    model = traps.TRAPS["short-vector-layer"]()
    (error,) = run(model, "rk2118", toolkit="2.3.2").report.errors
    assert "one short vector" in error.message
    assert run(model, "rk2118").report.fits


def test_unused_input_only_matters_where_the_toolkit_calibrates():
    model = sketch(lambda s: [s.input(4), s.Relu(s.input(4))][1])
    assert [each.id for each in diagnose(model, "rk3588").errors] == ["model.unused_input"]
    assert not diagnose(model, "rk3588", precision="fp16").errors


def repeated(s):
    y = s.features(1, 8, 4, 4)
    return [
        y,
        s.Identity(y),
        s.Cast(y, to=10),
        s.Cast(s.Cast(s.input(3, 5, dtype="f2"), to=1), to=10),
    ]


def test_repeated_outputs_get_layers_of_their_own(toolkit):
    result = legalized(sketch(repeated), toolkit=toolkit.version)
    assert ops(result.model).count("Conv") == 4
    assert_builds(toolkit, result)


@pytest.mark.parametrize(
    "draw",
    [
        lambda s: s.LogSoftmax(s.input(1, 9), axis=1),
        lambda s: s.Hardmax(s.input(1, 9), axis=1),
        lambda s: s.Pad(s.input(2, 4, 3, 3), [1, 1, 0, 0] * 2, mode="edge"),
        lambda s: s.Pad(s.input(2, 4, 3, 3), [1, 1, 0, 0] * 2, mode="wrap"),
    ],
)
def test_form_of_a_standard_operator_was_measured(draw):
    assert "op.unknown" not in {each.id for each in diagnose(sketch(draw)).findings}


def test_vendor_compiler_builds_windows_that_are_gathered_from_a_padded_row(toolkit):
    """As torch.nn.Unfold is exported."""

    def unfolded(s):
        bins = s.Concat(*(s.Unsqueeze(s.input(1, 1, 257), [1]) for _ in range(3)), axis=1)
        bands = s.MatMul(s.Slice(bins, [65], [257], [3]), s.noise(192, 64))
        joined = s.Concat(s.Slice(bins, [0], [65], [3]), bands, axis=3)
        rows = s.Reshape(s.Pad(joined, [0, 0, 0, 1] * 2), [1, 3, 1, 1, 131])
        windows = s.Gather(rows, np.arange(3)[:, None] + np.arange(129), axis=4)
        return s.conv(s.Reshape(windows, [1, 9, 1, 129]), 9, 16)

    assert_builds(toolkit, legalized(sketch(unfolded), toolkit=toolkit.version))


def test_queries_keys_and_values_get_a_layer_each(toolkit):
    def attention(s):
        packed = s.Reshape(parts.linear(s, s.input(1, 50, 256), 256, 768), [1, 50, 3, 8, 32])
        stack = s.Transpose(packed, perm=[2, 0, 3, 1, 4])
        q, k, v = (s.Squeeze(s.Slice(stack, [i], [i + 1], [0]), [0]) for i in range(3))
        scores = s.MatMul(s.Mul(q, 0.125), s.Transpose(k, perm=[0, 1, 3, 2]))
        return s.Tanh(s.MatMul(s.Softmax(scores, axis=-1), v))

    result = legalized(sketch(attention), "rk3588", toolkit=toolkit.version)
    assert not {"Slice", "Split", "Gather"} & set(ops(result.model))
    assert_builds(toolkit, result)


@pytest.mark.parametrize(
    "head",
    [
        lambda s, y: s.Relu(parts.linear(s, y, 32, 16)),
        lambda s, y: s.Conv(s.Transpose(y, perm=[0, 2, 1]), s.noise(16, 32, 3)),
        lambda s, y: parts.linear(s, s.LayerNormalization(y, s.noise(32)), 32, 16),
    ],
)
def test_vendor_compiler_builds_a_layer_behind_a_batch_first_lstm(head, toolkit):
    def draw(s):
        steps = s.Transpose(s.Conv(s.input(1, 16, 24), s.noise(64, 16, 1)), perm=[2, 0, 1])
        weights = s.noise(1, 128, 64), s.noise(1, 128, 32), s.noise(1, 256)
        y = s.Squeeze(s.LSTM(steps, *weights, hidden_size=32), [1])
        return head(s, s.Transpose(y, perm=[1, 0, 2]))

    assert_builds(toolkit, legalized(sketch(draw), "rv1106", toolkit=toolkit.version))
