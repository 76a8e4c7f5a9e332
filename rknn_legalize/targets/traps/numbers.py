"""Layers that build cleanly, but to which the toolkit's own simulator gives other numbers."""

from rknn_legalize.ir.dead_channels import dead_values
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.operators import RESHAPES, pad_value
from rknn_legalize.ir.window import Axis, window_of
from rknn_legalize.targets.traps.register import avoid


def is_taken_for_global(axis: Axis) -> bool:
    """Whether the kernel is longer than the map, although some window misses a part of the map."""
    last_start = (axis.out - 1) * axis.stride - axis.before
    misses = last_start > 0 or axis.span - axis.before < axis.size
    return 1 < axis.size < axis.span and misses


@avoid(
    "pool-larger-than-map",
    "MaxPool",
    "its kernel is larger than the map, and the toolkit gives each window the whole map's maximum",
    "pool.small_map",
)
def _outgrows_its_map(pool: Node) -> object:
    return any(map(is_taken_for_global, window_of(pool).axes))


@avoid(
    "pad-lost-in-pool",
    "MaxPool",
    "the toolkit merges the Pad before it, and then ignores the padded values",
    "optimizer.numbers",
)
def _reads_padding_that_may_win(pool: Node) -> object:
    if not (pad := pool.x.behind(*RESHAPES).made_by("Pad")):
        return False
    zeros = pad.attrs["mode"] == "constant" and pad_value(pad) == 0
    return pad.attrs["mode"] == "reflect" or (zeros and values_of(pad.x).low < 0)


@avoid("dilated-depth", "Conv", "the toolkit ignores a dilation of the depth", "optimizer.numbers")
def _skips_planes(conv: Node) -> object:
    axes = window_of(conv).axes
    return len(axes) == 3 and axes[0].span > axes[0].kernel


@avoid(
    "dead-channel-padded",
    "Conv",
    "the toolkit drops a channel that is fixed below 0, and with it the effect of the pads",
    "optimizer.numbers",
)
def _pads_a_dead_channel(conv: Node) -> object:
    window, weight = window_of(conv), conv.data(1)
    if weight is None or not window.padded or not window.group == window.channels == window.filters:
        return False
    return weight[dead_values(conv.x) < 0].any()
