"""Estimates what the compiler's layer table would say, without the toolkit."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.ir.integers import ceil_div, round_up
from rknn_legalize.ir.operators import RESHAPES, permutation_of
from rknn_legalize.ir.quantized import is_constant
from rknn_legalize.ir.window import WINDOW_OPS, Window, window_of
from rknn_legalize.legality.fusion import fused_into
from rknn_legalize.records import Cost
from rknn_legalize.targets import Target
from rknn_legalize.targets.concats import ragged_channels
from rknn_legalize.targets.forms import placement_of
from rknn_legalize.targets.runtimes import (
    HAND_OVER_CYCLES,
    cpu_cycles,
    cpu_instructions,
    layer_named,
)
from rknn_legalize.targets.transposes import transpose_fits
from rknn_legalize.targets.traps import may_leave_the_npu

LAYER_CYCLES = 300  # not in the compiler's table: what keeps rules from making countless layers
POSITION_BLOCK = 16  # the layer table's cycles rise in steps of this many positions
LAYER_COMMANDS = 6_000  # bytes; seven networks took from 1.6 to 11 kB a layer, on two families
TILING_COST = 6  # a guess for a Transpose in tiles: Slices, two barriers each, and a Concat
# With the terms of load_time_ms, from the article that docs/measurements.md names.
STORAGE_BYTES_PER_MS = {"emmc": 300_000, "sd": 30_000}


class Shapes(NamedTuple):
    """Of a convolution: all 4-D, with the weights as [filters, channels, height, width]."""

    x: tuple[int, ...]
    weight: tuple[int, ...]
    y: tuple[int, ...]
    depthwise: bool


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

    def stored(self, shape: tuple[int, ...]) -> int:
        if len(shape) == 4:
            shape = (shape[0], round_up(shape[1], self.atom), *shape[2:])
        return math.prod(shape) * self.element_bytes

    def moving(self, size: int) -> float:
        return size * self.cycles_per_kb / 1024

    def convolution(self, shapes: Shapes) -> float:
        x, weight, y, depthwise = shapes
        taps, positions = math.prod(weight[2:]), y[0] * round_up(math.prod(y[2:]), POSITION_BLOCK)
        if depthwise:
            per_tap = ceil_div(y[1], self.depthwise)
        else:
            slabs = max(ceil_div(weight[1], self.channels), self.least_slabs if taps == 1 else 1)
            per_tap = slabs * ceil_div(y[1], self.filters)
        traffic = self.stored(x) + self.stored(y) + math.prod(weight) * self.element_bytes
        return max(positions * taps * per_tap, self.moving(traffic))


@functools.cache
def _engine(target: Target) -> Engine:
    return Engine(**target.engine)


def _variables(node: Node) -> list[Tensor]:
    return [t for t in (*node.inputs, *node.outputs) if t.static and t.data is None]


def becomes_dense(window: Window, target: Target) -> bool:
    """The compiler fills the weights with zeros, unless each group is whole blocks of channels."""
    if window.depthwise:
        return window.filters != window.channels
    return window.channels // window.group % target.group_alignment > 0


def _as_convolution(node: Node, target: Target) -> Shapes | None:
    """The convolution that the compiler makes of this node, if it makes one."""
    if node.kind in WINDOW_OPS and node.kind != "MaxPool" and node.static:
        window = window_of(node)
        plain = window.depthwise and window.filters == window.channels
        depth = (
            window.channels if becomes_dense(window, target) else window.channels // window.group
        )
        x, y = ((*t.shape[:2], 1, math.prod(t.shape[2:])) for t in (node.x, node.y))
        return Shapes(x, (window.filters, depth, 1, window.taps), y, plain)
    if node.kind in ("MatMul", "Gemm") and node.static and node.y.rank:
        filters, depth = node.y.shape[-1], node.x.shape[0 if node.attrs.get("transA") else -1]
        rows = node.y.size // max(filters, 1)
        return Shapes((1, depth, 1, rows), (filters, depth, 1, 1), (1, filters, 1, rows), False)
    if node.kind == "DepthToSpace" and node.static:  # a dense ConvTranspose
        weight = (node.y.shape[1], node.x.shape[1], *[node.attrs["blocksize"]] * 2)
        return Shapes(node.x.shape, weight, node.y.shape, False)
    return None


def _traffic(node: Node, engine: Engine) -> int:
    if (
        node.kind in RESHAPES
        and node.x.shape[:2] == node.y.shape[:2]
        and node.x.rank != node.y.rank
    ):
        return 0  # the compiler gives a signal a height of 1 anyway
    return sum(engine.stored(tensor.shape) for tensor in _variables(node))


def layer_cycles(node: Node, target: Target) -> float:
    engine, shapes = _engine(target), _as_convolution(node, target)
    return engine.convolution(shapes) if shapes else engine.moving(_traffic(node, engine))


def copying_cycles(node: Node, target: Target) -> float:
    """Of reading and writing each input and output once more, as a Split and a Concat do."""
    engine = _engine(target)
    return engine.moving(2 * _traffic(node, engine))


def _as_cpu_layer(node: Node) -> tuple[str, int]:
    """The compiler's name for it, and the values that it works on."""
    tensors = node.outputs if node.kind == "Gather" else _variables(node)
    return layer_named(node.kind), max((tensor.size for tensor in tensors), default=0)


def _node_cost(node: Node, target: Target) -> float:
    """What the driver minimizes: time, with a little weight on layer count and file size."""
    cost = LAYER_CYCLES + layer_cycles(node, target)
    cost += sum(tensor.size for tensor in node.inputs if tensor.data is not None) / 2
    if node.kind == "Transpose" and not transpose_fits(node.x.shape, permutation_of(node), target):
        return TILING_COST * cost
    if may_leave_the_npu(node, target):
        cost += HAND_OVER_CYCLES / 2  # about half of them do
    if placement_of(node, target) == "cpu":
        cost += cpu_cycles(*_as_cpu_layer(node), target.family)
    return cost


def replacement_cost(nodes: list[Node], target: Target) -> float:
    """With a charge for the largest tensor, since these chips have little working memory."""
    engine = _engine(target)
    largest = max((engine.stored(t.shape) for node in nodes for t in _variables(node)), default=0)
    return sum(_node_cost(node, target) for node in nodes) + engine.moving(largest)


def load_time_ms(file_bytes: float, operators: int, storage: str) -> float:
    """Header, weights and commands, operators, metadata and the driver's start."""
    return 0.05 + file_bytes / STORAGE_BYTES_PER_MS[storage] + 0.05 * operators + 0.1 + 3


def load_times_ms(file_bytes: float, operators: int) -> tuple[float, float]:
    """From eMMC and from an SD card."""
    emmc, sd = (round(load_time_ms(file_bytes, operators, on), 1) for on in STORAGE_BYTES_PER_MS)
    return emmc, sd


def command_bytes(node: Node, target: Target) -> int:
    """The register commands that drive the layer. They are stored and loaded like weights."""
    return LAYER_COMMANDS + ragged_channels(node) ** 2 * _engine(target).element_bytes


def _weight_bytes(node: Node, target: Target) -> int:
    engine, shapes = _engine(target), _as_convolution(node, target)
    if shapes and (not node.input(1) or is_constant(node.inputs[1])):
        return math.prod(shapes.weight) * engine.element_bytes + 8 * shapes.weight[0]
    real = (t for t in node.inputs if t.data is not None and t.dtype.kind == "f")
    return sum(tensor.size for tensor in real) * engine.element_bytes


class Peak(NamedTuple):
    size: int
    node: Node | None  # while it runs
    tensors: dict[Tensor, int]  # that are alive then, with their bytes


def peak_memory(graph: Graph, target: Target) -> Peak:
    engine, nodes = _engine(target), graph.nodes()
    unread = {tensor: len(tensor.readers) for node in nodes for tensor in _variables(node)}
    live = {tensor: engine.stored(tensor.shape) for tensor in graph.inputs}
    peak = Peak(size := sum(live.values()), None, dict(live))
    for node in nodes:
        for tensor in (tensor for tensor in node.outputs if tensor in unread):
            live[tensor] = engine.stored(tensor.shape)
            size += live[tensor]
        if size > peak.size and not fused_into(node, target):
            peak = Peak(size, node, dict(live))
        for tensor in (tensor for tensor in node.inputs if tensor in unread):
            unread[tensor] -= 1
            size -= 0 if unread[tensor] else live.pop(tensor, 0)
    return peak


def estimate(graph: Graph, target: Target) -> Cost:
    engine, nodes, cycles = _engine(target), graph.nodes(), Counter[str]()
    cycles.update(dict.fromkeys((node.origin for node in nodes), 0))
    layers = [node for node in nodes if not fused_into(node, target) and not is_constant(node.y)]
    for node in layers:
        if _as_convolution(node, target):  # the compiler gives the others no cycles
            cycles[node.origin] += round(layer_cycles(node, target))
    weights = sum(_weight_bytes(node, target) for node in layers)
    traffic = weights + sum(_traffic(node, engine) for node in layers)
    commands = sum(command_bytes(node, target) for node in layers)
    emmc, sd = load_times_ms(weights + commands, len(nodes))
    memory = peak_memory(graph, target).size
    on_cpu = (node for node in layers if placement_of(node, target) == "cpu")
    instructions = sum(cpu_instructions(*_as_cpu_layer(node), target.family) for node in on_cpu)
    sizes = traffic, weights, memory
    return Cost(len(nodes), cycles.total(), *sizes, emmc, sd, dict(cycles), commands, instructions)
