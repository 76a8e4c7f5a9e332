"""Tells a near tie, which any rounding could tip, from an exact tie that a rewrite destroyed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rknn_legalize.ir.facts import EXACT_TESTS

TESTS = EXACT_TESTS.union(
    "QuantizeLinear DynamicQuantizeLinear NonMaxSuppression NonZero ThresholdedRelu Shrink".split()
)
NEAR = 16  # last places. By chance, a value is 32 times likelier to be this near a tie than on it
_ORDERS = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_ROUNDINGS = {"Floor": np.floor, "Ceil": np.ceil, "Cast": np.trunc, "Round": np.rint}


class ExactTest(NamedTuple):
    op: str
    attrs: dict[str, Any]
    inputs: list[str]
    output: str


class Tipped(NamedTuple):
    values: int  # that the test decided otherwise
    destroyed: bool  # whether the original had exact ties there, and not by chance


def _decide(
    test: ExactTest, operands: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """What the test decides, and for each decision the value and its nearest threshold."""
    x = operands[0]
    if test.op in _ORDERS:
        return _ORDERS[test.op](x, operands[1]), x, operands[1]
    if test.op in ("Sign", "NonZero") or test.attrs.get("to") == 9:  # a Cast to bool
        return np.sign(x), x, np.zeros_like(x)
    if test.op in _ROUNDINGS:
        threshold = np.floor(x) + 0.5 if test.op == "Round" else np.rint(x)
        return _ROUNDINGS[test.op](x), x, threshold
    if test.op in ("ThresholdedRelu", "Shrink"):
        threshold = np.float32(test.attrs.get("alpha", test.attrs.get("lambd")))
        return np.abs(x) > threshold, np.abs(x), np.asarray(threshold)
    if test.op == "Mod":
        return np.floor(x / operands[1]), x, np.rint(x / operands[1]) * operands[1]
    if test.op in ("ArgMax", "ArgMin", "Hardmax", "TopK") and x.ndim:
        largest = test.op != "ArgMin" and test.attrs.get("largest", 1)
        rows = np.moveaxis(-x if largest else x, test.attrs["axis"], -1)
        count = int(operands[1].item()) if operands[1:] else test.attrs.get("k", 1)
        last_wins = test.attrs.get("select_last_index")
        order = np.argsort(rows[..., ::-1] if last_wins else rows, kind="stable")[..., : count + 1]
        best = np.sort(rows)[..., : count + 1]
        return order[..., :-1], best[..., :-1], best[..., 1:]
    return None


def tipped(test: ExactTest, want: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> Tipped:
    """For the test's operands in the original and in the result."""
    with np.errstate(all="ignore"):
        if not (before := _decide(test, want)) or not (after := _decide(test, got)):
            return Tipped(0, False)
        changed = before[0] != after[0]
        _, value, threshold = before
        distance = np.abs(value - threshold)
        exact = changed & (distance == 0)
        near = (distance > 0) & (distance <= NEAR * np.spacing(np.abs(value)))
    return Tipped(int(changed.sum()), bool(exact.sum() > near.sum()))
