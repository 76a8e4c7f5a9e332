"""An input whose values are mostly tiny beside its peak, as two ports with a scale each."""

import numpy as np

from rknn_legalize.formats.protos import Names
from rknn_legalize.ir.builder import Builder
from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.graph import Graph, Node, Tensor
from rknn_legalize.partition.parts import Parts
from rknn_legalize.precision.bench import Bench
from rknn_legalize.precision.channels import channel_axes

RATIO = 16  # of the two scales: half of the 8 bits that a second port can add


def _thresholds(graph: Graph, bench: Bench, inputs: list[Tensor]) -> dict[Tensor, float]:
    """For those that only layers read, and of which nine values in ten lie below it."""
    found = {}
    for tensor in inputs:
        if tensor.readers and all(channel_axes(reader) for reader in tensor.readers):
            sizes = np.abs([sample[tensor.name] for sample in bench.samples])
            if np.quantile(sizes, 0.9) < (threshold := float(sizes.max()) / RATIO):
                found[tensor] = threshold
    return found


def in_planes(parts: Parts, bench: Bench, inputs: list[Tensor]) -> Parts:
    """conv(x) = conv(s) + conv(x - s), where s = Clip(x, -t, t)"""
    graph, evaluate = parts.main, bench.runtime.evaluate
    if not (thresholds := _thresholds(graph, bench, inputs)):
        return parts
    copy, b = Copy(graph, evaluate), Builder(evaluate, "port")
    names = Names([*parts.taken_names, *(tensor.name for tensor in graph.inputs)])
    given, made, excess = [], {}, {}
    for tensor, threshold in thresholds.items():
        given.append(whole := tensor.twin())
        whole.name, excess[tensor] = tensor.name, tensor.twin()
        copy[tensor].name = names.fresh(f"{whole.name}/small")
        excess[tensor].name = names.fresh(f"{whole.name}/excess")
        made[copy[tensor].name] = small = b.Clip(whole, -threshold, threshold)
        made[excess[tensor].name] = b.Sub(whole, small)
        copy.inputs.append(excess[tensor])

    def change(node: Node) -> list[Tensor] | None:
        if not node.inputs or node.x not in excess:
            return None
        unbiased = copy.b.op(node.op, excess[node.x], node.inputs[1].array, **node.attrs)
        return [copy.b.Add(unbiased, copy.same(node)[0])]

    return parts.around(
        Graph(given, list(made.values()), made), copy.finish(change), None, evaluate
    )
