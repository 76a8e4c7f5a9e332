"""Tells a near tie, which any rounding could tip, from an exact tie that a rewrite destroyed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rknn_legalize.ir.facts import EXACT_TESTS

STEPS = EXACT_TESTS.union(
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


class Step(NamedTuple):
    op: str
    attrs: dict[str, Any]
    inputs: list[str]
    output: str


class Tipped(NamedTuple):
    values: int  # that the step decided otherwise
    destroyed: bool  # whether the original had exact ties there, and not by chance


def _decide(
    step: Step, operands: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """What the step decides, and for each decision the value and its nearest threshold."""
    x = operands[0]
    if step.op in _ORDERS:
        return _ORDERS[step.op](x, operands[1]), x, operands[1]
    if step.op in ("Sign", "NonZero") or step.attrs.get("to") == 9:  # a Cast to bool
        return np.sign(x), x, np.zeros_like(x)
    if step.op in _ROUNDINGS:
        threshold = np.floor(x) + 0.5 if step.op == "Round" else np.rint(x)
        return _ROUNDINGS[step.op](x), x, threshold
    if step.op in ("ThresholdedRelu", "Shrink"):
        threshold = np.float32(step.attrs.get("alpha", step.attrs.get("lambd")))
        return np.abs(x) > threshold, np.abs(x), np.asarray(threshold)
    if step.op == "Mod":
        return np.floor(x / operands[1]), x, np.rint(x / operands[1]) * operands[1]
    if step.op in ("ArgMax", "ArgMin", "Hardmax", "TopK") and x.ndim:
        largest = step.op != "ArgMin" and step.attrs.get("largest", 1)
        rows = np.moveaxis(-x if largest else x, step.attrs["axis"], -1)
        count = int(operands[1].item()) if operands[1:] else step.attrs.get("k", 1)
        last_wins = step.attrs.get("select_last_index")
        order = np.argsort(rows[..., ::-1] if last_wins else rows, kind="stable")[..., : count + 1]
        best = np.sort(rows)[..., : count + 1]
        return order[..., :-1], best[..., :-1], best[..., 1:]
    return None


def tipped(step: Step, want: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> Tipped:
    """For the step's operands in the original and in the result."""
    with np.errstate(all="ignore"):
        if not (before := _decide(step, want)) or not (after := _decide(step, got)):
            return Tipped(0, False)
        changed = before[0] != after[0]
        _, value, threshold = before
        distance = np.abs(value - threshold)
        exact = changed & (distance == 0)
        near = (distance > 0) & (distance <= NEAR * np.spacing(np.abs(value)))
    return Tipped(int(changed.sum()), bool(exact.sum() > near.sum()))
