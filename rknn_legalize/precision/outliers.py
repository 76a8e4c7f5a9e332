"""Keeps a few extreme values from setting the scale of a whole hidden layer."""

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS
from rknn_legalize.passes.blocks.patterns import with_constant
from rknn_legalize.precision.bench import Bench, overall
from rknn_legalize.targets.chips import CHANNEL_BLOCK

WORTH_A_SPLIT = 1.5  # the peak of the whole, over that of the channels which stay
# Below these an activation is 0 to within float32's rounding.
FLOORS = {"Gelu": -6.0, "HardSwish": -3.0, "Swish": -20.0}


def _has_weights(node: Node | None) -> bool:
    return bool(
        node and node.kind == "MatMul" and node.data(1) is not None and node.inputs[1].rank == 2
    )


def _hidden_layer(last: Node) -> tuple[Node, np.ndarray, Node] | None:
    """The layer, its bias and the activation ahead of this one, if nothing else reads them."""
    if not _has_weights(last) or last.tested or last.x.shape[-1] < 8 * CHANNEL_BLOCK:
        return None
    if not (activation := last.x.only_from(*ACTIVATIONS - {"PRelu"})):
        return None
    x, bias = activation.x, np.zeros(last.x.shape[-1])
    if (add := x.only_from("Add")) and (pair := with_constant(add)) and pair[1].shape == bias.shape:
        x, bias = pair[0], pair[1].array
    first = x.only_from("MatMul")
    return (first, bias, activation) if first and _has_weights(first) else None


def split_outliers(graph: Graph, bench: Bench) -> Graph:
    """f(x A) B = f(x A1) B1 + f(x A2) B2, with the channels that peak highest in the second"""
    layers = {node: found for node in graph.nodes() if (found := _hidden_layer(node))}
    ranges = overall(bench.ranges(graph, {node.x: (node.x.rank - 1,) for node in layers}))
    copy = Copy(graph, bench.runtime.evaluate)
    b = copy.b

    def branch(last: Node, channels: np.ndarray) -> Tensor:
        first, bias, activation = layers[last]
        hidden = b.Add(b.MatMul(copy[first.x], first.inputs[1].array[:, channels]), bias[channels])
        hidden = b.Clip(hidden, FLOORS[activation.kind]) if activation.kind in FLOORS else hidden
        return b.MatMul(copy.same(activation, hidden)[0], last.inputs[1].array[channels])

    def change(node: Node) -> list[Tensor] | None:
        if node not in layers:
            return None
        low, high = ranges[node.x]
        peaks = np.maximum(high, -low).ravel()
        order = np.argsort(-peaks, kind="stable")
        if peaks[order[0]] < WORTH_A_SPLIT * peaks[order[CHANNEL_BLOCK]]:
            return [branch(node, np.arange(len(order)))]
        few, rest = np.sort(order[:CHANNEL_BLOCK]), np.sort(order[CHANNEL_BLOCK:])
        return [b.Add(branch(node, rest), branch(node, few))]

    return copy.finish(change)
