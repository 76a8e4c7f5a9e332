"""Valid ONNX on which the toolkit fails, although no size is too large. Each was seen in a log."""

from collections.abc import Iterator

from rknn_legalize.ir.graph import Node
from rknn_legalize.ir.operators import ANY, RESHAPES
from rknn_legalize.targets import Target, chips
from rknn_legalize.targets.profile import trap
from rknn_legalize.targets.traps import axes, ends, numbers, operators, pads, patterns
from rknn_legalize.targets.traps.register import TRAPS
from rknn_legalize.targets.violation import Violation

# Importing them registers their traps.
__all__ = ["axes", "ends", "operators", "numbers", "pads", "patterns"]

# Traps of shape or size, which limits and rules ask about by name.
PADDED_ROWS = trap("padded-rows")  # sharing a Conv between cores fails on a row of pure padding
HIGH_MAP = trap("high-map")  # thousands of rows do not finish building
POOL_LARGER_THAN_MAP = trap("pool-larger-than-map")
UNALIGNED_RESHAPE = trap("unaligned-reshape")  # of a map with odd channels: it may go to the CPU


def trap_violations(node: Node, target: Target) -> Iterator[Violation]:
    yield from ends.input_violations(node)
    traps = (*TRAPS.get(node.kind, ()), *TRAPS[ANY])
    yield from (each.violation for each in traps if each.catches(node, target))


def may_leave_the_npu(node: Node, target: Target) -> bool:
    """For a form that fits either way, but which another should be preferred to."""
    if node.kind not in RESHAPES or not node.x.rank == node.y.rank == 4:
        return False
    return bool(node.y.shape[1] % chips.CHANNEL_BLOCK and target.has_trap(UNALIGNED_RESHAPE))
