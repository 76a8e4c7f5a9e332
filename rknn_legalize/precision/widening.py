"""Which layers get 16 bits: those that remove most noise for their cost, first."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from rknn_legalize.evaluation.scoring import in_decibels
from rknn_legalize.ir.float16_range import LARGEST
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.legality.cost import LAYER_CYCLES, layer_cycles
from rknn_legalize.precision.emulation import Cause
from rknn_legalize.precision.matching import Layers
from rknn_legalize.precision.rounding import KEEP_THEIR_SCALE
from rknn_legalize.targets import Target
from rknn_legalize.targets.forms import placement_of
from rknn_legalize.toolkit.calibration import CONVERSION
from rknn_legalize.toolkit.recipe import Mix, Range

HEADROOM = 4  # of a 16-bit tensor's range; it costs 2 of the 8 bits that are gained


@dataclass(frozen=True)
class Widening:
    layers: frozenset[Node]
    cycles: float  # that they take in int8, and so about what they add
    decibels: float  # that the noises which are left predict, for the worst part


def _needs(layers: Layers, cause: Cause) -> set[Node]:
    """A tensor keeps 16 bits only between two layers that both have them."""
    nodes = layers.sharing(cause) if isinstance(cause, Tensor) else [cause]
    return set(map(layers.layer_of, nodes))


def must_stay_int8(layers: Layers, target: Target) -> set[Node]:
    """A layer at a port sets that port's type, no CPU layer has int16, and float16 overflows."""
    graph, nodes = layers.graph, list[Node]()
    if target.wide_type == "int16":
        nodes += [node for node in graph.nodes() if placement_of(node, target) == "cpu"]
    for tensor in graph.inputs if target.has_int8_ports else ():
        nodes += layers.sharing(tensor)
    for tensor in graph.outputs if target.has_int8_ports else ():
        while node := tensor.producer:
            nodes.append(node)
            if node.kind not in KEEP_THEIR_SCALE:
                break
            tensor = node.x
    for tensor, span in layers.extremes.items() if target.wide_type == "float16" else ():
        nodes += layers.sharing(tensor) if HEADROOM * np.abs(span).max() > LARGEST else ()
    return set(map(layers.layer_of, nodes))


def widenings(
    layers: Layers, noises: Mapping[Cause, np.ndarray], barred: Collection[Node], target: Target
) -> list[Widening]:
    """Ever larger sets. Each step helps most where the outputs are then worst."""
    costs = Counter[Node]()
    for node in layers.graph.nodes():
        costs[layers.layer_of(node)] += round(LAYER_CYCLES + layer_cycles(node, target))
    needs = {cause: _needs(layers, cause) for cause in noises}
    lacking = {cause: own for cause, own in needs.items() if own.isdisjoint(barred)}
    left, wide = sum(noises.values()), set[Node]()
    steps = [Widening(frozenset(), 0, in_decibels(1, np.max(left)))]
    while lacking:
        gains = Counter[frozenset[Node]]()
        for cause, own in lacking.items():
            gains[frozenset(own)] += noises[cause] @ left
        added = max(gains, key=lambda own: gains[own] / sum(costs[layer] for layer in own))
        wide |= added
        for cause in list(lacking):
            lacking[cause] -= added
            if not lacking[cause]:
                left = np.maximum(left - noises[cause], 0)
                del lacking[cause]
        cycles = sum(costs[layer] for layer in wide)
        steps.append(Widening(frozenset(wide), cycles, in_decibels(1, np.max(left))))
    return steps


def mix_for(
    layers: Layers, wide: Collection[Node], ranges: Mapping[str, Range], target: Target
) -> Mix:
    """`ranges` are for int8. What never leaves 16 bits gets room for larger values instead."""
    calibration, operators = layers.calibration, layers.operators_in(wide)
    names = [name for each in operators for name in each.outputs if calibration.is_int8(name)]
    inside = {each.name for each in operators}
    outside = (o for o in calibration.operators if o.name not in inside and o.op != CONVERSION)
    narrowed = {name for each in outside for name in each.inputs}
    roomy = {}
    for name in (name for name in names if name not in narrowed):
        (low, high), (least, most) = calibration.range_of(name), calibration.extremes[name]
        is_clamped = low > least or high < most  # by the activation that follows
        roomy[name] = (low, high) if is_clamped else (HEADROOM * low, HEADROOM * high)
    return Mix(dict.fromkeys(names, target.wide_type or ""), dict(ranges) | roomy)
