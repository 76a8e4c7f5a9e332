"""Scales channels so that each uses all of its tensor's int8 levels (arXiv 1906.04721)."""

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.precision.bench import Bench, overall
from rknn_legalize.precision.channels import Channels, channel_axes
from rknn_legalize.precision.emulation import rounded_tensors

LEAST_FACTOR = 1 / 64  # a channel that is nearly dead on the samples may wake on others


def _factors(graph: Graph, channels: Channels, bench: Bench, strength: float) -> np.ndarray:
    """For each label, the largest share of a tensor's range that it takes. No range then grows."""
    kept = {
        t: [a for a, n in enumerate(labels.shape) if n > 1]
        for t, labels in channels.labels.items()
        if t not in channels.squares
    }
    rounded = set(rounded_tensors(graph))
    shares = np.zeros(channels.count)
    for tensor, (low, high) in overall(
        bench.ranges(graph, {t: a for t, a in kept.items() if t in rounded})
    ).items():
        span = max(high.max(), 0) - min(low.min(), 0)
        if 0 < span < np.inf:
            # A side that hardly any channel uses may grow a little.
            top, bottom = max(high.max(), span / 8), min(low.min(), -span / 8)
            np.maximum.at(
                shares,
                channels.labels[tensor].ravel(),
                np.maximum(high / top, low / bottom).ravel(),
            )
    factors = np.where(shares > 0, np.clip(shares, LEAST_FACTOR, 1) ** strength, 1)
    factors[0] = 1
    return factors


def equalized(graph: Graph, bench: Bench, strength: float, gates: tuple[str, ...]) -> Graph:
    """conv(f(conv(x, A)), B) = conv(f(conv(x, A / s)), B s), wherever f(x / s) = f(x) / s"""
    channels = Channels(graph, bench.runtime.evaluate, gates)
    factors, copy = _factors(graph, channels, bench, strength), Copy(graph, bench.runtime.evaluate)
    copy.altered = set(channels.labels)

    def divisor(tensor: Tensor) -> np.ndarray:
        """What the tensor is now divided by."""
        values = (
            factors[channels.labels[tensor]]
            if tensor in channels.labels
            else np.ones([1] * tensor.rank)
        )
        return values**2 if tensor in channels.squares else values

    def change(node: Node) -> list[Tensor] | None:
        if not any(tensor in channels.labels for tensor in (*node.inputs, *node.outputs)):
            return None
        if channel_axes(node):
            return copy.same(
                node,
                copy[node.x],
                *_weights(node, divisor(node.x).ravel(), divisor(node.y).ravel()),
            )
        if node.kind in gates:
            return [_gated(copy, node, np.broadcast_to(divisor(node.x).ravel(), node.x.shape[1:2]))]
        if node.kind in ("Add", "Sub", "Max", "Min"):
            return copy.same(
                node,
                *(copy[t] if t.data is None else t.data / divisor(node.y) for t in node.inputs),
            )
        if node.kind == "Concat":
            axis, whole = node.attrs["axis"], np.broadcast_to(divisor(node.y), node.y.shape)
            parts = np.split(whole, np.cumsum([t.shape[axis] for t in node.inputs])[:-1], axis)
            return copy.same(
                node,
                *(
                    copy[t] if t.data is None else t.data / s
                    for t, s in zip(node.inputs, parts, strict=True)
                ),
            )
        return None

    return copy.finish(change)


def _weights(layer: Node, taken: np.ndarray, given: np.ndarray) -> list[np.ndarray]:
    """For inputs that are divided by `taken`, and results that are to be divided by `given`."""
    weight, group = layer.inputs[1].array, layer.attrs.get("group", 1)
    filters_first = layer.kind == "Conv" or layer.attrs.get("transB")
    rows, columns = (1 / given, taken) if filters_first else (taken, 1 / given)
    rows = np.broadcast_to(rows, len(weight))
    columns = np.broadcast_to(columns, weight.shape[1] * group).reshape(group, -1)
    scale = rows[:, None] * columns.repeat(len(weight) // group, axis=0)
    scaled = weight * scale.astype("f").reshape(*scale.shape, *[1] * (weight.ndim - 2))
    return [scaled, *(bias.array / given for bias in layer.inputs[2:] if not bias.absent)]


def _gated(copy: Copy, node: Node, divisors: np.ndarray) -> Tensor:
    """x g(x) / s = (x / s) g(s (x / s)), with the s in a depthwise layer"""
    b, x = copy.b, copy[node.x]
    weight = divisors.reshape(-1, *[1] * (x.rank - 1))
    if node.kind == "HardSwish":
        gate = b.Clip(b.Conv(x, weight / 6, np.full(len(weight), 0.5), group=len(weight)), 0.0, 1.0)
    else:
        gate = b.Sigmoid(b.Conv(x, weight, group=len(weight)))
    return b.Mul(x, gate)
