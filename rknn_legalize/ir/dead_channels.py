"""Channels of a map that hold one value whatever the input is, as pruning leaves them."""

import numpy as np

from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import pad_value, pads_of
from rknn_legalize.ir.window import window_of

MAX_DEPTH = 12  # layers that are looked through; in a network a dense Conv ends the walk sooner
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


def dead_values(x: Tensor, depth: int = 0) -> np.ndarray:
    """For each channel its value, or NaN where that is not known to be fixed."""
    unknown, node = np.full(x.shape[1], np.nan), x.producer
    if x.data is not None:
        return _uniform(x, x.rank) + np.zeros_like(unknown)
    if not node or not node.inputs or not node.static or depth > MAX_DEPTH:
        return unknown
    known = _through(node, depth + 1)
    return unknown if known is None else known


def _uniform(constant: Tensor, rank: int) -> np.ndarray:
    array = constant.array.reshape(constant.shape_at_rank(rank)).swapaxes(0, 1)
    rows = array.reshape(len(array), -1)
    return np.where((rows == rows[:, :1]).all(axis=1), rows[:, 0], np.nan)


def _through(node: Node, depth: int) -> np.ndarray | None:
    x, y = node.x, node.y
    match node.kind:
        case "Conv" if all(each.data is not None for each in node.inputs[1:]):
            return _convolved(node, depth)
        case "Concat" if node.attrs["axis"] % y.rank == 1:
            return np.concatenate([dead_values(part, depth) for part in node.inputs])
        case "Pad" if node.attrs["mode"] == "constant" and (pads := pads_of(node)):
            only_channels = min(pads[1]) >= 0 and not any(map(any, (pads[0], *pads[2:])))
            if only_channels and (fill := pad_value(node)) is not None:
                return np.pad(dead_values(x, depth), pads[1], constant_values=fill)
        case "Add" | "Sub" | "Mul" if _is_step(node):
            operands = (
                dead_values(each, depth) if each.data is None else _uniform(each, y.rank)
                for each in node.inputs
            )
            return np.asarray(_ARITHMETIC[node.op](*operands))
        case "Neg":
            return -dead_values(x, depth)
        case "LeakyRelu":
            values = dead_values(x, depth)
            return np.where(values < 0, values * node.attrs["alpha"], values)
        case "MaxPool":
            return dead_values(x, depth)
        case "Reshape" if x.shape[:2] == y.shape[:2]:
            return dead_values(x, depth)
    return None


def _is_step(node: Node) -> bool:
    """Whether it combines one whole tensor with a constant."""
    return [each.shape for each in node.inputs if each.data is None] == [node.y.shape]


def _convolved(conv: Node, depth: int) -> np.ndarray:
    window, weight = window_of(conv), conv.inputs[1].array
    rows = weight.reshape(len(weight), -1)
    sums = np.full(len(rows), np.nan)
    if window.group == window.channels == window.filters and not window.padded:
        sums = dead_values(conv.x, depth) * rows.sum(axis=1)
    bias = conv.data(2)
    return np.where(rows.any(axis=1), sums, 0) + (0 if bias is None else bias)
