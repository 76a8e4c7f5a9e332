"""Each trap's probe is repaired, on a chip that falls for it."""

import pytest

from rknn_legalize.targets import TOOLKITS, measured
from sketches import edges
from sketches.harness import assert_builds, diagnose, legalized, ops, run
from sketches.sketch import sketch

# These only steer the choice between forms that fit, or have no exact cure.
NOT_REPAIRED = {"high-map", "unaligned-reshape", "infinite-constant"}


def victims(toolkit):
    """rk3588 if it is one of them, since it has every operator that a probe needs."""
    table = measured("traps", toolkit)
    return {
        name: "rk3588" if "rk3588" in families else families[0]
        for name, families in table.items()
        if families and name not in NOT_REPAIRED
    }


@pytest.mark.parametrize(("name", "family"), victims(TOOLKITS[0]).items())
def test_probe_is_rewritten_into_an_equal_model(name, family):
    assert legalized(edges.TRAPS[name](), family).report.rewrites


@pytest.mark.parametrize("name", victims(TOOLKITS[0]))
def test_vendor_compiler_builds_the_repaired_probe(name, toolkit, tmp_path):
    family = victims(toolkit.version).get(name, "rk3588")
    assert_builds(toolkit, run(edges.TRAPS[name](), family, toolkit=toolkit.version), tmp_path)


def repeated(s):
    y = s.features(1, 8, 4, 4)
    return [
        y,
        s.Identity(y),
        s.Cast(y, to=10),
        s.Cast(s.Cast(s.input(3, 5, dtype="f2"), to=1), to=10),
    ]


def test_repeated_outputs_get_layers_of_their_own(toolkit, tmp_path):
    result = legalized(sketch(repeated), toolkit=toolkit.version)
    assert ops(result.model).count("Conv") == 4
    assert_builds(toolkit, result, tmp_path)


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
