"""The traps, by operator."""

from collections.abc import Callable
from typing import NamedTuple

from rknn_legalize.ir.graph import Node
from rknn_legalize.targets import Target
from rknn_legalize.targets.profile import measured, trap
from rknn_legalize.targets.violation import Violation

Test = Callable[[Node], object]


class Trap(NamedTuple):
    name: str
    test: Test
    violation: Violation
    quantized: bool  # whether only a quantized file has it

    def catches(self, node: Node, target: Target) -> bool:
        is_set = target.has_trap(self.name) and (target.quantized_file or not self.quantized)
        return is_set and bool(self.test(node))


TRAPS: dict[str, list[Trap]] = {}  # by operator
TRAP_NAMES = frozenset(measured("traps"))


def avoid(
    name: str, ops: str, message: str, limit: str = "optimizer.pattern", quantized: bool = False
) -> Callable[[Test], Test]:
    """The profile says which families fall for the trap of this name."""

    def register(test: Test) -> Test:
        record = Trap(trap(name), test, Violation(limit, message), quantized)
        for op in ops.split():
            TRAPS.setdefault(op, []).append(record)
        return test

    return register
