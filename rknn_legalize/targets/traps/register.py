"""The traps, by operator."""

from collections.abc import Callable

from rknn_legalize.ir.graph import Node
from rknn_legalize.targets.profile import trap
from rknn_legalize.targets.violation import Violation

Test = Callable[[Node], object]
TRAPS: dict[str, list[tuple[str, Test, Violation]]] = {}


def avoid(
    name: str, ops: str, message: str, limit: str = "optimizer.pattern"
) -> Callable[[Test], Test]:
    """The profile says which families fall for the trap of this name."""

    def register(test: Test) -> Test:
        for op in ops.split():
            TRAPS.setdefault(op, []).append((trap(name), test, Violation(limit, message)))
        return test

    return register
