import pytest

from rknn_legalize.legality.cost import Engine, load_time_ms
from rknn_legalize.targets import measured
from sketches.judges.harness import diagnose
from sketches.probes.engines import observe, share_within
from sketches.sketch import sketch


def test_load_time_of_the_published_example():
    assert load_time_ms(82e6, 180, "emmc") == pytest.approx(285, abs=0.5)


def test_estimate_of_a_layer_is_the_compilers():
    cost = diagnose(
        sketch(lambda s: s.Relu(s.conv(s.input(1, 16, 48, 48), 16, 16, (3, 3), pads=[1] * 4)))
    ).cost_before
    assert (cost.operators, cost.cycles, cost.memory_bytes) == (2, 41_472, 2 * 16 * 48 * 48)


@pytest.mark.parametrize("key", ["rv1103b/int8", "rk3588/fp16"])
def test_nine_layers_in_ten_are_within_15_percent(key, toolkit):
    assert (
        share_within(Engine(**measured("engines")[key]), observe(toolkit, key, range(20, 23)), 0.15)
        >= 0.9
    )
