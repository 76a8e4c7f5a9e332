"""What a Concat along the channels costs."""

from itertools import accumulate

from rknn_legalize.ir.graph import Node
from rknn_legalize.targets.chips import CHANNEL_BLOCK


def ragged_channels(node: Node) -> int:
    """Its channels, if a part starts within a block. The file then grows by their square."""
    if node.kind != "Concat" or not node.static or node.y.rank < 3:
        return 0
    if node.attrs["axis"] % node.y.rank != 1:
        return 0
    starts = accumulate(part.shape[1] for part in node.inputs[:-1])
    return node.y.shape[1] if any(start % CHANNEL_BLOCK for start in starts) else 0
