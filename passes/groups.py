"""Convolutions in narrow groups, which the compiler makes dense."""

import math

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.integers import ceil_div, round_up
from rknn_legalize.ir.window import Window, window_of
from rknn_legalize.legality.cost import becomes_dense, copying_cycles, layer_cycles
from rknn_legalize.passes.blocks.convolution import Convolution
from rknn_legalize.passes.blocks.maps import MAX_PIECES
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

BEST_WIDTH = 32  # channels; of 32, 64 and 128, the fewest cycles on rv1103b, rv1106 and rk3588


def _groups_per_layer(window: Window, target: Target) -> int:
    """So many that the Split and the Concat cut between blocks of channels."""
    channels, filters = window.channels // window.group, window.filters // window.group
    aligned = target.group_alignment // math.gcd(target.group_alignment, channels, filters)
    least = max(ceil_div(BEST_WIDTH, channels), ceil_div(window.group, MAX_PIECES))
    return round_up(least, aligned)


@rule("Conv", stage="simplify", optional=True)
def separate_groups(node: Node, target: Target, b: Builder) -> Tensor | None:
    """conv(x, group g) = Concat of convolutions on a few groups each, if that halves the cycles"""
    window = window_of(node)
    if window.group == 1 or window.depthwise or not becomes_dense(window, target):
        return None
    together, whole = _groups_per_layer(window, target), layer_cycles(node, target)
    if whole * together / window.group + copying_cycles(node, target) > whole / 2:
        return None
    layer = Convolution.of(node, b)
    return layer.finish(b, layer.by_groups(b, together))
