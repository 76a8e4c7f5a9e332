"""What is computed twice. The toolkit merges it too, but may then fail on the result."""

from itertools import takewhile

import numpy as np

from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import ELEMENTWISE, MOVES, RESHAPES
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

MAX_TWINS = 16  # readers of one tensor that are compared, which keeps an unrolled loop linear


@rule(*sorted(MOVES - {"Identity"} | ELEMENTWISE), "Concat", "Conv", stage="simplify")
def share_twin(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """f(x) and f(x) are one."""
    x = next((each for each in node.inputs if each.data is None), node.x)
    earlier = takewhile(lambda reader: reader is not node, x.readers[:MAX_TWINS])
    twin = next((reader for reader in earlier if _are_twins(reader, node)), None)
    return list(twin.outputs) if twin else None


def _are_twins(one: Node, other: Node) -> bool:
    def same(a: Tensor, b: Tensor) -> bool:
        return a is b or (
            a.data is not None and b.data is not None and np.array_equal(a.data, b.data)
        )

    if one.kind in RESHAPES and other.kind in RESHAPES:
        return one.static and one.x is other.x and one.y.shape == other.y.shape
    signatures = [(n.kind, n.attrs, len(n.inputs), len(n.outputs)) for n in (one, other)]
    return signatures[0] == signatures[1] and all(map(same, one.inputs, other.inputs))


@rule("Max", "Min", "Where", stage="simplify")
def drop_empty_choice(node: Node, target: Target, b: Builder) -> Tensor | None:
    """Max(x, x) = Min(x, x) = Where(c, x, x) = x"""
    x, *others = node.inputs[1:] if node.op == "Where" else node.inputs
    return x if set(others) == {x} and x.shape == node.y.shape else None


@rule("Mul", stage="simplify")
def copy_shared_table(node: Node, target: Target, b: Builder) -> list[Tensor] | None:
    """x c = x copy(c): the toolkit reshapes a table for one Mul, although another reads it"""
    x, table = node.inputs if node.x.data is None else node.inputs[::-1]
    if table.data is None or table.data.squeeze().ndim < 2:
        return None
    if not any(reader.kind == "Mul" and reader is not node for reader in table.readers):
        return None
    return b.copy(node, x, Tensor.constant(table.data))
