import pytest

from rknn_legalize.legality.cost import Engine, load_time_ms
from rknn_legalize.targets import measured
from sketches.judges.harness import diagnose, run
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


@pytest.mark.parametrize(
    ("platform", "width", "depth"),
    [("rv1106", 16, 16), ("rv1106", 8, 32), ("rk3566", 8, 8), ("rk2118", 8, 8), ("rk2118", 4, 16)],
)
def test_only_groups_of_whole_blocks_keep_their_weights_small(platform, width, depth):
    channels = 4 * width
    model = sketch(lambda s: s.conv(s.input(1, channels, 8, 8), channels, channels, (3, 3), 4))
    dense = sketch(lambda s: s.conv(s.input(1, depth, 8, 8), depth, channels, (3, 3)))
    grouped, equal = (run(each, platform).report.cost_after.weight_bytes for each in (model, dense))
    assert grouped == equal


def test_narrow_groups_take_little_more_room_than_their_weights():
    model = sketch(lambda s: s.conv(s.input(1, 1024, 7, 7), 1024, 1024, (3, 3), 128))
    assert run(model, "rv1106").report.cost_after.weight_bytes == 1024 * (32 * 9 + 8)
