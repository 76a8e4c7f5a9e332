"""What is known of a tensor's values, and of what is done with them. Rules ask; they never assume.

Sums and products of finite values count as finite: no model is meant to overflow on them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS, MOVES
from rknn_legalize.ir.window import CONVOLUTIONS

COMPARISONS = frozenset(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"))
# The last bit of their input can move these operators' results by a whole step.
EXACT_TESTS = COMPARISONS.union("ArgMax ArgMin TopK Hardmax Floor Ceil Round Sign Mod Cast".split())
_PRODUCTS = frozenset((*CONVOLUTIONS, "MatMul", "Gemm", "Einsum"))
_AVERAGES = frozenset(("AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Mean"))
_SELECTIONS = frozenset(("MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Concat", "Where"))
# Through these, whole numbers and equal values can reach a test unrounded.
_KEEP_TIES = (MOVES | _PRODUCTS | _AVERAGES | _SELECTIONS).union(
    """Add Sub Mul Div Sum Neg Abs Max Min Relu Clip Pow Sqrt Reciprocal Pad CumSum ReduceSum
    ReduceL1 ReduceL2 ReduceSumSquare ReduceProd BatchNormalization Cast""".split()
)
_MAGNIFIERS = frozenset(("Log", "Reciprocal", "Sqrt", "Pow", "LpNormalization", "L2Norm"))
# Through these, a 0 stays 0 and a small value stays small.
_KEEP_SMALL = (MOVES | _SELECTIONS | _AVERAGES).union(
    """Mul Neg Abs Max Min Relu LeakyRelu PRelu Clip Tanh HardSwish Swish Gelu Pad ReduceSum
    ReduceL1 ReduceL2 ReduceSumSquare""".split()
)
LIFT = 0.01  # float32's rounding near 1, divided by this, is still below the tolerance of 1e-4
_NORMS = frozenset(
    """LayerNormalization InstanceNormalization BatchNormalization RMSNorm LpNormalization LRN
    L2Norm MeanVarianceNormalization LSTM GRU RNN""".split()
)
_ALWAYS_FINITE = (ACTIVATIONS | _NORMS | _PRODUCTS | _AVERAGES).union(
    """Mish Selu Celu Softsign Shrink Sign Floor Ceil Round ReduceSum CumSum ReduceL1 ReduceL2
    ReduceSumSquare ReduceLogSumExp LogSoftmax Sum Atan STFT DFT GridSample DequantizeLinear
    LpPool ScatterND Trilu Constant""".split()
)
_RANGES = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax", "Hardmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Softsign", "Sign"), (-1.0, 1.0)),
    **dict.fromkeys(("Softplus", "ReduceL1", "ReduceL2", "ReduceSumSquare"), (0.0, math.inf)),
}
_RANKING = frozenset("Output LogSoftmax Sigmoid Exp ArgMax TopK ReduceMax MaxPool".split())
MAX_EXPONENT = math.log(np.finfo("f").max)


class Values(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    finite: bool = True  # never infinity or NaN, on finite inputs
    whole: bool = False
    # It may hold an infinity that a later layer is meant to absorb, as Softmax does with a mask.
    masked: bool = False

    @property
    def nonzero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)


def values_of(tensor: Tensor) -> Values:
    """Found on first use, and kept: no rewrite changes what a tensor holds."""
    pending = [tensor]
    while pending:
        last, node = pending[-1], pending[-1].producer
        if last.facts:
            pending.pop()
        elif node and (unknown := [t for t in _operands(node) if not t.facts]):
            pending += unknown
        else:
            last.facts = _computed(node, last) if node else _given(last)
    return tensor.facts


def _operands(node: Node) -> list[Tensor]:
    if node.kind in MOVES or node.kind.startswith(("Reduce", "Resize")):
        return node.inputs[:1]
    own = node.inputs[1:] if node.kind == "Where" else node.inputs
    return [tensor for tensor in own if not tensor.absent]


def _given(tensor: Tensor) -> Values:
    if tensor.dtype == bool:
        return Values(0, 1, whole=True)
    if (data := tensor.data) is None or data.dtype.kind not in "fiu" or not data.size:
        mask = is_additive_mask(tensor)
        integers = tensor.dtype is not None and tensor.dtype.kind in "iu"
        return Values(finite=not mask, whole=integers, masked=mask)
    low, high = float(data.min()), float(data.max())
    if math.isnan(low):
        return Values(finite=False, masked=True)
    finite = math.isfinite(low) and math.isfinite(high)
    return Values(low, high, finite, finite and _on_grid(data, 1), not finite)


def _on_grid(data: np.ndarray, steps: int) -> bool:
    """Whether all are multiples of 1 / steps. The first few nearly always tell."""
    with np.errstate(all="ignore"):
        return all(not (part % (1 / steps)).any() for part in (data.flat[:16], data))


def _computed(node: Node, result: Tensor) -> Values:
    if result.dtype is not None and result.dtype.kind in "iub":
        return Values(0, 1, whole=True) if result.dtype == bool else Values(whole=True)
    operands: list[Values] = [tensor.facts for tensor in _operands(node)]
    low, high, defined = _interval(node, operands)
    if math.isnan(low) or math.isnan(high):
        low, high = -math.inf, math.inf
    closed = MOVES | _SELECTIONS | {"Add", "Sub", "Mul", "Neg", "Abs", "Max", "Min", "Cast", "Relu"}
    whole = node.kind in closed and all(each.whole for each in operands)
    finite = defined and all(each.finite for each in operands)
    if node.kind == "Where" and (test := node.x.made_by("IsNaN")) and test.x is node.inputs[2]:
        finite = operands[0].finite and math.isfinite(low + high)
    absorbs = node.kind in _RANGES or node.kind in _PRODUCTS or node.kind in _NORMS
    # Log(0) is a common source of minus infinity; a division by 0 is seldom meant.
    source = node.kind == "Log" and not defined
    masked = not absorbs and (source or any(each.masked for each in operands))
    return Values(low, high, finite, whole and finite, masked)


def _interval(node: Node, operands: list[Values]) -> tuple[float, float, bool]:
    """The least and the greatest result, and whether finite operands give a finite one."""
    kind, anything = node.kind, (-math.inf, math.inf)
    if not operands:
        return *anything, kind in _ALWAYS_FINITE
    a, b = operands[0], operands[-1]
    lows, highs = [each.low for each in operands], [each.high for each in operands]
    match kind:
        case _ if kind in _RANGES:
            return *_RANGES[kind], True
        case _ if (
            kind in MOVES
            or kind in _SELECTIONS
            or kind in ("ReduceMean", "Cast", "GlobalAveragePool")
        ):
            return min(lows), max(highs), True
        case "L2Norm":
            return -1, 1, node.attrs["floor"] + node.attrs["offset"] > 0
        case "Pad":
            fill = operands[2] if node.input(2) else Values(0, 0)
            return min(a.low, fill.low), max(a.high, fill.high), True
        case "Add" | "Sum":
            return sum(lows), sum(highs), True
        case "Sub":
            return a.low - b.high, a.high - b.low, True
        case "Neg":
            return -a.high, -a.low, True
        case "Abs":
            return max(a.low, -a.high, 0), a.peak, True
        case "Relu":
            return max(a.low, 0), max(a.high, 0), True
        case "Max":
            return max(lows), max(highs), True
        case "Min":
            return min(lows), min(highs), True
        case "Clip":
            floor = operands[1] if node.input(1) else Values(-math.inf, -math.inf)
            top = b if node.input(2) else Values(math.inf, math.inf)
            return min(max(a.low, floor.low), top.low), min(max(a.high, floor.high), top.high), True
        case "Mul" if node.x is node.inputs[1]:
            return 0, a.peak * a.peak, True
        case "Mul":
            return *_product(a, b), True
        case "Div" | "Reciprocal" if b.nonzero:
            inverse = Values(1 / b.high, 1 / b.low)
            return *_product(a if kind == "Div" else Values(1, 1), inverse), True
        case "Sqrt" if a.low >= 0:
            return math.sqrt(a.low), math.sqrt(a.high), True
        case "Log" if a.low > 0:
            return math.log(a.low), math.log(a.high), True
        case "Exp":
            top_value = math.exp(a.high) if a.high < MAX_EXPONENT else math.inf
            return math.exp(min(a.low, MAX_EXPONENT)), top_value, a.high < MAX_EXPONENT
        case "Pow" if b.low == b.high and b.whole and b.low > 0:
            return 0 if b.low % 2 == 0 or a.low >= 0 else -math.inf, math.inf, True
        case "Pow" if b.low == b.high and (a.low > 0 or (a.low == 0 and b.low > 0)):
            with np.errstate(all="ignore"):
                ends = np.power([a.low, a.high], b.low, dtype=float)
            return ends.min(), ends.max(), True
        case "ReduceSum" | "CumSum" | "AveragePool" | "Conv" | "MatMul" if min(lows) >= 0:
            return b.low if len(operands) == 3 else 0, math.inf, True
    return *anything, kind in _ALWAYS_FINITE


def _product(a: Values, b: Values) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
    return min(corners), max(corners)


def is_exact_test(node: Node) -> bool:
    return node.kind in EXACT_TESTS and (
        node.kind != "Cast" or node.y.dtype is None or node.y.dtype.kind != "f"
    )


def mark_uses(graph: Graph) -> None:
    """Sets `tested` on each tensor whose exact value an Equal, a Floor or the like may ask for,
    and `magnified` on each whose smallest values a Log, a root or a division makes much of.

    A layer with arbitrary weights ends the search: no tie survives it but by accident.
    """
    nodes = graph.nodes()
    for node in nodes:
        for tensor in node.outputs:
            tensor.tested = tensor.magnified = False
    for node in reversed(nodes):
        if is_exact_test(node) or node.captured or (node.tested and _keeps_ties(node)):
            for tensor in node.inputs:
                tensor.tested = True
        for tensor in _magnified_by(node):
            tensor.magnified = True


def _magnified_by(node: Node) -> list[Tensor]:
    if node.kind == "Div":
        return list(node.inputs) if node.magnified else node.inputs[1:]
    if node.kind == "Pow" and (node.inputs[1].scalar or 0) >= 1:
        return [node.x] if node.magnified else []
    magnifies = node.kind in _MAGNIFIERS or (node.magnified and _keeps_small_values(node))
    return list(node.inputs) if magnifies else []


def _keeps_small_values(node: Node) -> bool:
    if node.kind in ("Add", "Sub"):
        constants = (t.data for t in node.inputs if t.data is not None and t.size)
        return not any(np.abs(each).min() >= LIFT for each in constants)
    return _keeps_ties(node) if node.kind in _PRODUCTS else node.kind in _KEEP_SMALL


def _keeps_ties(node: Node) -> bool:
    if node.kind in _PRODUCTS:
        weights = (t.data for t in node.inputs[:2] if t.data is not None)
        return all(_on_grid(each, 256) for each in weights)  # counts, or a binomial blur
    return node.kind in _KEEP_TIES


def _uses(tensor: Tensor, through: frozenset[str]) -> Iterator[tuple[Node, Tensor]]:
    """Each reader of the tensor, or of what these operators make of it, with what it reads."""
    pending, seen = [tensor], {tensor}
    while pending:
        for reader in (current := pending.pop()).readers:
            yield reader, current
            carried = reader.kind in through and current in _operands(reader)
            fresh = [each for each in reader.outputs if carried and each not in seen]
            seen.update(fresh)
            pending += fresh


def one_hot_classes(node: Node) -> int:
    """The length of the last axis, if a OneHot or an Equal makes a code along it. Otherwise 0."""
    classes = node.y.shape[-1] if node.static and node.y.rank else 0
    if node.kind == "OneHot":
        is_last = node.attrs["axis"] in (-1, node.y.rank - 1)
        return classes if is_last and node.data(2) is not None else 0
    rows = [x.data for x in node.inputs if x.data is not None and x.shape[-1:] == (classes,)]
    counts_up = any((each == np.arange(classes)).all() for each in rows)
    return classes if node.kind == "Equal" and classes > 1 and counts_up else 0


def table_size(tensor: Tensor) -> int:
    """The fewest rows of any table, or classes of any one-hot code, that the tensor indexes."""
    sizes = []
    for node, read in _uses(tensor, MOVES | {"Cast"}):
        if node.kind == "Gather" and read is node.inputs[1] and node.x.rank:
            sizes.append(node.x.shape[node.attrs["axis"]])
        elif node.kind in ("OneHot", "Equal") and (classes := one_hot_classes(node)):
            sizes.append(classes)
    return min(sizes, default=0)


def is_additive_mask(tensor: Tensor) -> bool:
    """Whether the input is added to computed scores, on a way that minus infinity can take."""
    if tensor.dtype is None or tensor.dtype.kind != "f":
        return False
    moves = MOVES | {"Cast", "Clip", "Max", "Concat"}
    is_only_added = all(node.kind in (*moves, "Add") for node, _ in _uses(tensor, moves))
    for add, _ in _uses(tensor, moves | {"Add"}):
        if add.kind == "Add" and any(_is_score(x, or_logit=is_only_added) for x in add.inputs):
            ends = {node.kind for node, _ in _uses(add.y, moves | {"Add", "Mul", "Sub"})}
            if "Softmax" in ends or (is_only_added and _takes_masks(ends - moves)):
                return True
    return False


def _takes_masks(kinds: set[str]) -> bool:
    """Whether none of these readers makes NaN of minus infinity."""
    return kinds.isdisjoint(_PRODUCTS | _NORMS | _AVERAGES) and not kinds.isdisjoint(_RANKING)


def _is_score(tensor: Tensor, or_logit: bool) -> bool:
    """From a product of two tensors, or else from one with weights."""
    while node := tensor.made_by("Mul", "Div", "Add", "Tanh", "Reshape", "Transpose"):
        tensor = node.x if node.x.data is None else node.inputs[-1]
    product = tensor.made_by("MatMul", "Einsum", "Gemm", "Conv")
    return bool(product and (or_logit or all(each.data is None for each in product.inputs)))
