"""Attention masks that are no lower than they must be, so that int8 and float16 can hold them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.facts import COMPARISONS
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor, ancestors
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.precision.bench import Bench

HIDING = -1e3  # at or below it, a value only says "not this one"
ABSORBING = -1e12  # beside it float32 loses any score, so a row that is all hidden is uniform
NEGLIGIBLE = 1e-6  # the share of attention that all hidden keys may get
SPARE = 1.5  # times the gap that the samples show, for those that were not seen
RAMP = 0.25  # of the depth: so far above its bottom, a bias counts as not hidden
_CARRYING = (
    MOVES | COMPARISONS | set("Add Sub Mul Where Cast Max Min Clip Concat Not And Or".split())
)


class Masks(NamedTuple):
    softmaxes: list[Node]
    sources: set[Tensor]  # the constants and inputs that hold the low values
    carriers: set[Tensor]  # all that has them, and nothing of any scores


def _leading_to(scores: Tensor) -> Iterator[Tensor]:
    pending, seen = [scores], {scores}
    while pending:
        yield (tensor := pending.pop())
        node = tensor.made_by(*_CARRYING)
        fresh = [x for x in node.inputs if x not in seen] if node else []
        seen.update(fresh)
        pending += fresh


def masks_of(graph: Graph, samples: Sequence[dict[str, np.ndarray]]) -> Masks:
    def lowest(tensor: Tensor) -> float:
        if tensor.dtype != FLOAT or tensor.producer:
            return 0
        arrays = [tensor.data] if tensor.data is not None else [e[tensor.name] for e in samples]
        return min((float(each.min(initial=0)) for each in arrays), default=0)

    found = Masks([], set(), set())
    for node in (each for each in graph.nodes() if each.kind == "Softmax" and each.static):
        if sources := [tensor for tensor in _leading_to(node.x) if lowest(tensor) <= HIDING]:
            found.softmaxes.append(node)
            found.sources.update(sources)
    found.carriers.update(found.sources)
    learned = set[Tensor]()
    for node in ancestors(each.x for each in found.softmaxes):
        if node.kind not in _CARRYING or not learned.isdisjoint(node.inputs):
            learned.update(node.outputs)
        elif not found.carriers.isdisjoint(node.inputs):
            found.carriers.update(node.outputs)
    return found


def _absorbed_products(graph: Graph, masks: Masks) -> dict[Node, Tensor]:
    """Each product of queries and keys to which a computed mask is added, with that mask."""
    found = {}
    for add in (node for node in graph.nodes() if node.kind == "Add"):
        for scores, mask in (add.inputs, add.inputs[::-1]):
            product = scores.behind("Mul", "Div", "Cast").made_by("MatMul")
            if product and mask in masks.carriers and mask.data is None:
                found[product] = mask
    return found


def softened(graph: Graph, masks: Masks, depth: float, evaluate: Evaluate) -> Graph:
    """Softmax(q k + m) = Softmax(a q k + max(m, -depth)), where a is 0 if all keys are hidden"""
    copy, is_alive = Copy(graph, evaluate), dict[Tensor, Tensor]()
    b, absorbs = copy.b, any(x.data is None or x.data.min() < ABSORBING for x in masks.sources)
    products = _absorbed_products(graph, masks) if absorbs else {}
    for source in masks.sources:
        if (low := source.data) is None:
            b.origin, copy.values[source] = source.name, b.Clip(copy[source], -depth)
        else:
            copy.values[source] = Tensor.constant(np.where(low <= HIDING, FLOAT.type(-depth), low))
    copy.altered.update(masks.carriers)
    for node in ancestors(products.values()):  # a mask may come later than its product
        copy.values.update(zip(node.outputs, copy.same(node), strict=True))

    def changed(node: Node) -> list[Tensor] | None:
        if node.y in copy.values:
            return [copy[y] for y in node.outputs]
        if not (mask := products.get(node)):
            return None
        if mask not in is_alive:
            highest = b.Add(b.ReduceMax(copy[mask], [mask.rank - 1]), depth)
            is_alive[mask] = b.Clip(b.Mul(highest, 1 / (RAMP * depth)), 0.0, 1.0)
        return copy.same(node, b.Mul(copy[node.x], is_alive[mask]))

    return copy.finish(changed)


def least_depth(graph: Graph, masks: Masks, bench: Bench) -> float:
    """At which the hidden keys get no attention to speak of, on these samples."""
    probe, gap = -HIDING * 10, 0.0
    trial = softened(graph, masks, probe, bench.runtime.evaluate)
    origins = {node.origin for node in masks.softmaxes}
    nodes = [node for node in trial.nodes() if node.kind == "Softmax" and node.origin in origins]
    for values in bench.values(trial, [node.x for node in nodes]):
        for node, scores in zip(nodes, values, strict=True):
            is_hidden, axis = scores < -probe / 2, node.attrs["axis"]
            hidden = np.where(is_hidden, scores + probe, -np.inf).max(axis)
            seen = np.where(is_hidden, -np.inf, scores).max(axis)
            gap = max(gap, float(np.max(hidden - seen, where=np.isfinite(seen), initial=0)))
    keys = max(node.x.shape[node.attrs["axis"]] for node in nodes)
    return float(math.ceil(SPARE * gap + math.log(keys / NEGLIGIBLE)))
