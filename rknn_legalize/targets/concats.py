"""What a Concat along the channels costs."""

from collections.abc import Sequence
from itertools import accumulate

from rknn_legalize.ir.graph import Node
from rknn_legalize.targets.chips import CHANNEL_BLOCK

MOST_RAGGED_CHANNELS = 1024  # their register commands then take a megabyte


def is_ragged(sizes: Sequence[int]) -> bool:
    """Whether one of these runs of channels starts within a block."""
    return any(start % CHANNEL_BLOCK for start in accumulate(sizes[:-1]))


def ragged_channels(node: Node) -> int:
    """Its channels, if a part starts within a block. The file then grows by their square."""
    if node.kind != "Concat" or not node.static or node.y.rank < 3:
        return 0
    if node.attrs["axis"] % node.y.rank != 1:
        return 0
    return node.y.shape[1] if is_ragged([part.shape[1] for part in node.inputs]) else 0
