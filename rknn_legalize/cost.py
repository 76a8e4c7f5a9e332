"""Estimates what the compiler's layer table would say, without the toolkit."""

import math
from collections import Counter
from dataclasses import dataclass

from rknn_legalize.fit.forms import placement_of
from rknn_legalize.fit.fusion import fused_into
from rknn_legalize.fit.transposes import transpose_fits
from rknn_legalize.graph import Graph, Node, Tensor
from rknn_legalize.reports.schema import Cost
from rknn_legalize.schema import RESHAPES, permutation_of
from rknn_legalize.targets import Target, measured
from rknn_legalize.window import WINDOW_OPS, window_of

LAYER_CYCLES = 300  # not in the compiler's table: what keeps rules from making countless layers
CPU_CYCLES = (50_000, 60)  # a guess, for a hand-over and per element; it only ranks rewrites
STORAGE_BYTES_PER_MS = {"emmc": 300_000, "sd": 30_000}


@dataclass(frozen=True)
class Engine:
    """A family's convolution engine, as fitted by benchmarks/cost_model.py."""

    channels: int  # input channels taken per cycle
    filters: int  # filters computed per cycle
    depthwise: int  # channels per cycle of a depthwise layer
    least_slabs: int  # a pointwise layer takes as long as one with this many `channels`
    atom: int  # channels are stored in multiples of this
    cycles_per_kb: float
    element_bytes: int

    @classmethod
    def of(cls, target: Target) -> "Engine":
        return cls(**measured("engines")[target.key])

    def stored(self, shape: tuple[int, ...]) -> int:
        channels = shape[1] if len(shape) == 4 else self.atom
        return (
            math.prod(shape)
            * _ceil(channels, self.atom)
            * self.atom
            // max(channels, 1)
            * self.element_bytes
        )

    def convolution(
        self, x: tuple[int, ...], weight: tuple[int, ...], y: tuple[int, ...], depthwise: bool
    ) -> float:
        """Cycles for 4-D shapes, with the weights as [filters, channels, height, width]."""
        taps, positions = math.prod(weight[2:]), y[0] * _ceil(math.prod(y[2:]), 16) * 16
        if depthwise:
            per_tap = _ceil(y[1], self.depthwise)
        else:
            slabs = max(_ceil(x[1], self.channels), self.least_slabs if taps == 1 else 1)
            per_tap = slabs * _ceil(y[1], self.filters)
        moved = self.stored(x) + self.stored(y) + math.prod(weight) * self.element_bytes
        return max(positions * taps * per_tap, moved * self.cycles_per_kb / 1024)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _variables(node: Node) -> list[Tensor]:
    return [t for t in (*node.inputs, *node.outputs) if t.static and t.data is None]


def _as_convolution(
    node: Node,
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], bool] | None:
    """The convolution that the compiler makes of this node, if it makes one."""
    if not node.static:
        return None
    if node.kind in WINDOW_OPS and node.kind != "MaxPool":
        window = window_of(node)
        plain = window.depthwise and window.filters == window.channels  # other groups become dense
        x, y = ((*t.shape[:2], 1, math.prod(t.shape[2:])) for t in (node.x, node.y))
        return x, (window.filters, 1 if plain else window.channels, 1, window.taps), y, plain
    if node.kind in ("MatMul", "Gemm") and node.y.rank:
        filters = node.y.shape[-1]
        rows = node.y.size // max(filters, 1)
        depth = node.x.shape[0 if node.attrs.get("transA") else -1]
        return (1, depth, 1, rows), (filters, depth, 1, 1), (1, filters, 1, rows), False
    return None


def layer_cycles(node: Node, target: Target) -> float:
    engine = Engine.of(target)
    if shapes := _as_convolution(node):
        return engine.convolution(*shapes)
    if node.kind in RESHAPES and node.x.shape[:2] == node.y.shape[:2]:
        return 0
    return sum(engine.stored(t.shape) for t in _variables(node)) * engine.cycles_per_kb / 1024


def node_cost(node: Node, target: Target) -> float:
    """What the driver minimizes: time, with a little weight on layer count and file size."""
    cost = LAYER_CYCLES + layer_cycles(node, target)
    cost += sum(t.size for t in node.inputs if t.data is not None)  # for the file and its load time
    if node.kind == "Transpose" and not transpose_fits(node.x.shape, permutation_of(node), target):
        return 6 * cost  # it will be done in tiles
    if placement_of(node, target) == "cpu":
        cost += CPU_CYCLES[0] + CPU_CYCLES[1] * max((t.size for t in _variables(node)), default=0)
    return cost


def load_time_ms(weight_bytes: float, operators: int, storage: str) -> float:
    """Header, weights, operators, metadata and the driver's start."""
    return 0.05 + weight_bytes / STORAGE_BYTES_PER_MS[storage] + 0.05 * operators + 0.1 + 3


def estimate(graph: Graph, target: Target) -> Cost:
    engine, nodes = Engine.of(target), graph.nodes()
    cycles: Counter[str] = Counter()
    unread = {t: len(t.readers) for node in nodes for t in _variables(node)}
    live = peak = sum(engine.stored(tensor.shape) for tensor in graph.inputs)
    traffic = weights = 0
    for node in nodes:
        if not fused_into(node, target):
            cycles[node.origin] += round(layer_cycles(node, target))
            traffic += sum(engine.stored(tensor.shape) for tensor in _variables(node))
            peak = max(peak, live + sum(engine.stored(tensor.shape) for tensor in node.outputs))
        if (shapes := _as_convolution(node)) and node.data(1) is not None:
            weights += math.prod(shapes[1]) * engine.element_bytes + 8 * shapes[1][0]
        else:
            real = (t for t in node.inputs if t.data is not None and t.dtype.kind == "f")
            weights += sum(tensor.size for tensor in real) * engine.element_bytes
        live += sum(engine.stored(tensor.shape) for tensor in node.outputs if tensor in unread)
        for tensor in node.inputs:
            if tensor in unread:
                unread[tensor] -= 1
                live -= 0 if unread[tensor] else engine.stored(tensor.shape)
    emmc, sd = (round(load_time_ms(weights, len(nodes), kind), 1) for kind in STORAGE_BYTES_PER_MS)
    return Cost(
        len(nodes), cycles.total(), traffic + weights, weights, peak, emmc, sd, dict(cycles)
    )
