"""Scales channels so that each uses all of its tensor's int8 levels (arXiv 1906.04721)."""

from collections.abc import Collection

import numpy as np

from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.integers import ceil_div, even_parts
from rknn_legalize.partition.parts import Parts
from rknn_legalize.precision.bench import Bench, overall
from rknn_legalize.precision.channels import Channels, channel_axes
from rknn_legalize.precision.rounding import rounded_tensors
from rknn_legalize.rewrite.decisions import Tuning
from rknn_legalize.targets.chips import PICTURE_CHANNELS

LEAST_FACTOR = 1 / 64  # a channel that is nearly dead on the samples may wake on others
# A channel that is scaled to its peak on the samples is cut off on any input that passes it. On
# ResNet-50 that cost 11 dB on other photos; these margins were set on seven trained networks.
AMPLE = 20_000  # values of a channel, from which its peak is trusted
MOST_MARGIN = 4
GROUPS = 12  # of samples, between which the steadiness of a peak is taken


def _margins(seen: np.ndarray, values: float) -> np.ndarray:
    """From peaks [groups, channels]: more for few values, and for a peak that is unsteady."""
    whole = seen.max(axis=1)
    unsteadiness = (seen.max(axis=0) / np.median(seen, axis=0)) / (whole.max() / np.median(whole))
    scarcity = np.clip((AMPLE / values) ** 0.25, 1, MOST_MARGIN)
    return np.asarray(scarcity * np.sqrt(np.maximum(unsteadiness, 1)))


def _factors(graph: Graph, channels: Channels, bench: Bench, tuning: Tuning) -> np.ndarray:
    """For each label, the largest share of a tensor's range that it takes. No range then grows."""
    kept = {
        tensor: [axis for axis, size in enumerate(labels.shape) if size > 1]
        for tensor, labels in channels.labels.items()
        if tensor not in channels.squares
    }
    rounded = {*rounded_tensors(graph), *graph.outputs}
    measured = [tensor for tensor in kept if tensor in rounded]
    before_relu = {t: x for t in measured if (x := t.behind("Relu")) is not t and x in kept}
    rows = bench.ranges(graph, {t: kept[t] for t in (*measured, *before_relu.values())})
    runs = even_parts(len(rows), ceil_div(len(rows), GROUPS))
    groups = [overall(rows[start:stop]) for start, stop in runs]
    whole, shares = overall(groups), np.zeros(channels.count)
    for tensor in measured:
        lows, highs = (np.stack([each[tensor][end].ravel() for each in groups]) for end in (0, 1))
        if not 0 < (span := max(highs.max(), 0) - min(lows.min(), 0)) < np.inf:
            continue
        # A side that hardly any channel uses may grow a little.
        top, bottom = max(highs.max(), span / 8), min(lows.min(), -span / 8)
        seen = np.maximum(np.maximum(highs / top, lows / bottom), LEAST_FACTOR / 16)
        peaks = seen.max(axis=0)
        if tuning.margins:
            peaks = peaks * _margins(seen, len(rows) * tensor.size / len(peaks))
        if tensor in before_relu:  # a channel that is seldom positive may be so by all its spread
            low, high = whole[before_relu[tensor]]
            peaks = np.maximum(peaks, (high - low).ravel() / top)
        np.maximum.at(shares, channels.labels[tensor].ravel(), peaks)
    factors = np.where(shares > 0, np.clip(shares, LEAST_FACTOR, 1) ** tuning.strength, 1)
    factors[0] = 1
    return factors


def scalable_inputs(graph: Graph, pixels: Collection[str]) -> list[Tensor]:
    """A picture's channels are alike already."""
    real = (t for t in graph.inputs if t.rank and t.dtype == FLOAT and t.name not in pixels)
    return [t for t in real if not (t.rank == 4 and t.shape[1] in PICTURE_CHANNELS)]


def equalized(parts: Parts, bench: Bench, tuning: Tuning, pixels: Collection[str]) -> Parts:
    """conv(f(conv(x, A)), B) = conv(f(conv(x, A / s)), B s), wherever f(x / s) = f(x) / s"""
    graph, gates, evaluate = parts.main, tuning.gates, bench.runtime.evaluate
    free = [*scalable_inputs(graph, pixels), *graph.outputs] if tuning.ports else []
    channels, copy = Channels(graph, evaluate, gates, free), Copy(graph, evaluate)
    factors = _factors(graph, channels, bench, tuning)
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
                *scaled_weights(node, divisor(node.x).ravel(), divisor(node.y).ravel()),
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

    main = copy.finish(change)
    ports = zip((*graph.inputs, *graph.outputs), (*main.inputs, *main.outputs), strict=True)
    scaled = {new: divisor(old).astype("f") for old, new in ports if old in channels.labels}
    return _undone_by_the_host(parts, main, scaled, Builder(evaluate, "port"))


def _undone_by_the_host(
    parts: Parts, main: Graph, divisors: dict[Tensor, np.ndarray], b: Builder
) -> Parts:
    """The head divides each such input, and the tail multiplies each such output."""
    ends = [*(tensor.name for tensor in main.inputs), *main.output_names]
    names = Names([*parts.taken_names, *ends])

    def named(like: Tensor, name: str) -> Tensor:
        tensor = like.twin()
        tensor.name = name
        return tensor

    given, divided = [], {}
    for tensor in (tensor for tensor in main.inputs if tensor in divisors):
        given.append(named(tensor, tensor.name))
        tensor.name = names.fresh(f"{tensor.name}/scaled")
        divided[tensor.name] = b.Mul(given[-1], 1 / divisors[tensor])
    received, restored = [], {}
    for index, (name, tensor) in enumerate(zip(main.output_names, main.outputs, strict=True)):
        if tensor in divisors:
            main.output_names[index] = names.fresh(f"{name}/scaled")
            received.append(named(tensor, main.output_names[index]))
            restored[name] = b.Mul(received[-1], divisors[tensor])
    head = Graph(given, list(divided.values()), divided) if divided else None
    tail = Graph(received, list(restored.values()), restored) if restored else None
    return parts.around(head, main, tail, b.evaluate)


def scaled_weights(layer: Node, taken: np.ndarray, given: np.ndarray) -> list[np.ndarray]:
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
