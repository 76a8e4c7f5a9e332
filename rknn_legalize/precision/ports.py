"""Exact changes that let more layers have int16, on a chip whose ports stay int8."""

from collections.abc import Collection

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.facts import values_of
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import MOVES


def _without_constant_parts(copy: Copy, concat: Node) -> list[Tensor] | None:
    """Concat(c, x) = Concat(x[:n], x) Concat(0, 1) + Concat(c, 0), as for a class token.

    The compiler joins no constant in int16. Zeros are padding, which is not worth two layers.
    """
    if concat.kind != "Concat" or not concat.static or concat.y.dtype != FLOAT:
        return None
    b, axis = copy.b, concat.attrs["axis"] % concat.y.rank
    constants = [part for part in concat.inputs if part.data is not None]
    longest = max(concat.inputs, key=lambda part: part.size)
    if longest in constants or not any(part.array.any() for part in constants):
        return None
    if values_of(longest).masked:  # 0 times infinity is NaN
        return None
    parts, kept, added = [], [], []
    for part in concat.inputs:
        if part in constants:
            parts.append(b.slice(copy[longest], axis, 0, part.shape[axis]))
            kept.append(np.zeros(part.shape, FLOAT))
            added.append(part.array)
        else:
            parts.append(copy[part])
            kept.append(np.ones(part.shape, FLOAT))
            added.append(np.zeros(part.shape, FLOAT))
    masked = b.Mul(b.concat(parts, axis), np.concatenate(kept, axis))
    return [b.Add(masked, np.concatenate(added, axis))]


def with_port_barriers(graph: Graph, inputs: Collection[Tensor], evaluate: Evaluate) -> Graph:
    """LeakyRelu(x, 1) = x at these inputs and at the outputs.

    The toolkit keeps it, so the port stays int8, and fuses it where both sides are int8.
    """
    copy = Copy(graph, evaluate)
    outputs = [
        tensor
        for tensor in graph.outputs
        if tensor.dtype == FLOAT and not tensor.behind(*MOVES).made_by("Softmax")  # float16 anyway
    ]
    ports = {*inputs, *outputs}
    copy.b.origin, copy.altered = "port", ports
    for tensor in graph.inputs:
        if tensor in ports:
            copy.values[tensor] = copy.b.LeakyRelu(copy[tensor], alpha=1.0)
    copy.run(lambda node: _without_constant_parts(copy, node))
    return copy.graph(
        {
            name: copy.b.LeakyRelu(copy[tensor], alpha=1.0) if tensor in ports else copy[tensor]
            for name, tensor in zip(graph.output_names, graph.outputs, strict=True)
        }
    )
