"""A layer's channels in a few groups by their range, so that each group has a scale of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import ACTIVATIONS
from rknn_legalize.precision.bench import Bench, overall
from rknn_legalize.precision.channels import channel_axes
from rknn_legalize.precision.outliers import FLOORS
from rknn_legalize.precision.rounding import is_fused

_CHANNEL_BY_CHANNEL = (ACTIVATIONS - {"PRelu"}) | {"MaxPool", "AveragePool"}
NARROWEST = 1 / 64  # of the widest range; a channel with less may be dead only on the samples


def _is_dense(node: Node) -> bool:
    is_layer = node.kind == "Conv" and node.static and node.y.dtype == FLOAT
    return bool(is_layer and channel_axes(node) and node.attrs["group"] == 1 and not node.tested)


def _keeps_channels_apart(node: Node) -> bool:
    if node.kind == "Conv":
        return bool(
            channel_axes(node) and node.attrs["group"] == node.x.shape[1] == node.y.shape[1]
        )
    has_one_variable = all(x.absent or x.data is not None for x in node.inputs[1:])
    return node.kind in _CHANNEL_BY_CHANNEL and has_one_variable and not node.outputs[1:]


@dataclass(frozen=True)
class Branch:
    """A dense layer and the steps behind it that keep channels apart. Only dense layers read it."""

    nodes: list[Node]

    @classmethod
    def from_layer(cls, layer: Node) -> "Branch | None":
        nodes = [layer]
        while len(readers := nodes[-1].y.readers) == 1 and _keeps_channels_apart(readers[0]):
            nodes.append(readers[0])
        return cls(nodes) if all(map(_is_dense, (layer, *readers))) else None

    @property
    def rounded(self) -> list[Tensor]:
        return [node.y for node in self.nodes if not is_fused(node.y)]


def branches_of(graph: Graph) -> list[Branch]:
    layers = filter(_is_dense, graph.nodes())
    return [branch for layer in layers if (branch := Branch.from_layer(layer))]


def _grouped(spans: np.ndarray, count: int) -> list[np.ndarray]:
    """From [tensor, channel]: the groups in which the channels together lose the fewest bits."""
    bits = np.log2(np.maximum(spans, NARROWEST * spans.max(axis=1, keepdims=True) + 1e-30))

    def lost(groups: list[np.ndarray]) -> float:
        return sum(len(group) * bits[:, group].max(axis=1).sum() for group in groups)

    def halved(group: np.ndarray) -> list[np.ndarray]:
        orders = (group[np.argsort(key[group], kind="stable")] for key in (*bits, bits.sum(axis=0)))
        cuts = (np.split(order, [cut]) for order in orders for cut in range(1, len(group)))
        return min(cuts, key=lost, default=[group])

    groups = [np.arange(spans.shape[1])]
    for _ in range(count - 1):
        choices = ([*groups[:n], *halved(own), *groups[n + 1 :]] for n, own in enumerate(groups))
        groups = min(choices, key=lost)
    return [np.sort(group) for group in groups]


def _for_channels(copy: Copy, branch: Branch, channels: np.ndarray) -> Tensor:
    first = branch.nodes[0]
    y = copy[first.x]
    for node in branch.nodes:
        copy.b.origin = node.origin
        if node.kind == "Conv":
            constants = (each.array[channels] for each in node.inputs[1:] if not each.absent)
            group = 1 if node is first else len(channels)
            y = copy.b.op("Conv", y, *constants, **node.attrs | {"group": group})
        else:
            is_floored = node.kind in FLOORS and node.x.made_by("Conv")  # which then fuses the Clip
            y = copy.b.Clip(y, FLOORS[node.kind]) if is_floored else y
            y = copy.b.copy(node, y, *(copy[each] for each in node.inputs[1:]))[0]
    return y


def in_groups(graph: Graph, bench: Bench, counts: Mapping[str, int]) -> Graph:
    """conv(f(conv(x, A)), B) = Sum of conv(f(conv(x, A[g])), B[:, g]), over the groups g"""
    in_order = dict.fromkeys(node.origin for node in graph.nodes() if node.origin in counts)
    for origin in reversed(in_order):  # the last first, since a layer that is a sum is no branch
        own = [each for each in branches_of(graph) if each.nodes[-1].origin == origin]
        graph = _with_groups(graph, bench, own, counts[origin]) if own else graph
    return graph


def _span(tensor: Tensor, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    floor = FLOORS.get(tensor.readers[0].kind, -np.inf)
    return np.asarray(high.clip(0) - low.clip(floor, 0)).ravel()


def _with_groups(graph: Graph, bench: Bench, branches: list[Branch], count: int) -> Graph:
    ranges = overall(bench.ranges(graph, {t: [1] for each in branches for t in each.rounded}))
    copy, pieces = Copy(graph, bench.runtime.evaluate), {}
    ends = {branch.nodes[-1]: branch for branch in branches}

    def change(node: Node) -> list[Tensor] | None:
        if branch := ends.get(node):
            spans = [_span(tensor, *ranges[tensor]) for tensor in branch.rounded]
            groups = _grouped(np.nan_to_num(spans), count)
            pieces[node.y] = [(group, _for_channels(copy, branch, group)) for group in groups]
        if not node.inputs or node.x not in pieces:
            return None
        copy.b.origin, weight, total = node.origin, node.inputs[1].array, None
        for group, piece in pieces[node.x]:
            bias = [] if total else [each.array for each in node.inputs[2:] if not each.absent]
            part = copy.b.op("Conv", piece, weight[:, group], *bias, **node.attrs)
            total = copy.b.Add(part, total) if total else part
        assert total
        return [total]

    return copy.finish(change)
