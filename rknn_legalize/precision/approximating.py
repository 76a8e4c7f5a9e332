"""A function of one value, as ramps that the NPU has: a 1x1 Conv, a Clip and another 1x1 Conv."""

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.passes.blocks.roots import ramps
from rknn_legalize.precision.bench import Bench, overall
from rknn_legalize.records import Approximation
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import is_function, placement_of

STEP_SHARE = 1 / 8  # of an int8 step of the function's range, which the error stays under
RELATIVE = 1 / 1024  # and of the value itself, for a power, since it goes on to scale other values
MARGIN = 0.5  # of the range on each side; for a positive argument a factor of 1 + 4 times this
MAX_KNOTS = 256
POINTS = 1 << 14
_POSITIVE = ("Log", "Pow", "Sqrt", "Reciprocal")
_DOMAINS = {"Asin": (-1, 1), "Acos": (-1, 1), "Acosh": (1, np.inf), "Atanh": (-1 + 1e-6, 1 - 1e-6)}


def _argument(node: Node) -> Tensor:
    return node.inputs[-1] if node.kind == "Div" else node.x


def _grid(node: Node, low: float, high: float) -> np.ndarray | None:
    """Over the range and its margin. None where the function has a pole in it."""
    width = (high - low) or abs(high) or 1
    wide = low - MARGIN * width, high + MARGIN * width
    if node.kind not in (*_POSITIVE, "Div"):
        least, most = _DOMAINS.get(node.kind, (-np.inf, np.inf))
        return np.linspace(max(wide[0], least), min(wide[1], most), POINTS)
    factor = 1 + 4 * MARGIN
    if low > 0:
        return np.geomspace(low / factor, high * factor, POINTS)
    rises = node.kind == "Sqrt" or (node.kind == "Pow" and (node.inputs[1].scalar or 0) > 0)
    return (
        np.append(0, np.geomspace(wide[1] * 1e-9, wide[1], POINTS)) if rises and low == 0 else None
    )


def _knots(x: np.ndarray, y: np.ndarray, allowed: np.ndarray) -> list[int]:
    """Each new knot goes where the error is furthest past what is allowed."""
    knots = [0, len(x) - 1]
    while len(knots) < MAX_KNOTS:
        excess = np.abs(np.interp(x, x[knots], y[knots]) - y) / allowed
        if excess.max() <= 1:
            break
        knots = sorted([*knots, int(excess.argmax())])
    return knots


def approximated(graph: Graph, target: Target, bench: Bench) -> tuple[Graph, list[Approximation]]:
    """Replaces each function that the chip lacks. Outside its range, a replacement is constant."""
    lenient = target.approximating()
    chosen = [
        node
        for node in graph.nodes()
        if placement_of(node, target) != placement_of(node, lenient) and is_function(node)
    ]
    ranges = overall(bench.ranges(graph, dict.fromkeys(map(_argument, chosen), ())))
    copy, records = Copy(graph, bench.runtime.evaluate), []

    def change(node: Node) -> list[Tensor] | None:
        if node not in chosen:
            return None
        low, high = (float(end.item()) for end in ranges[_argument(node)])
        if not np.isfinite([low, high]).all() or (x := _grid(node, low, high)) is None:
            return None
        x = np.unique(x.astype("f"))
        exact = (
            copy.b.Reciprocal(x)
            if node.kind == "Div"
            else copy.b.copy(node, x, *(t.array.reshape(()) for t in node.inputs[1:]))[0]
        )
        if exact.data is None or not np.isfinite(exact.data).all():
            return None
        x, y = x.astype(float), exact.data.astype(float)
        step = np.ptp(y[(x >= low) & (x <= high)] if low < high else y) / 255 or 1
        allowed = np.full(len(x), STEP_SHARE * step)
        if node.kind in ("Pow", "Reciprocal", "Div") and low > 0:
            allowed = np.where(
                (x >= low) & (x <= high), np.minimum(allowed, RELATIVE * y), 4 * RELATIVE * y
            )
        knots = _knots(x, y, allowed)
        error = np.abs(np.interp(x, x[knots], y[knots]) - y)[(x >= low) & (x <= high)].max(
            initial=0
        )
        records.append(
            Approximation(
                node.op, node.origin, float(x[0]), float(x[-1]), len(knots), float(error / step)
            )
        )
        copy.altered.add(node.y)
        result = ramps(copy.b, copy[_argument(node)], x[knots], y[knots])
        return [copy.b.Mul(copy[node.x], result) if node.kind == "Div" else result]

    return copy.finish(change), records
