"""Ports that a product reads. The host writes them as the NPU multiplies: [N, depth, 1, length]."""

from dataclasses import replace

import numpy as np

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.ir.operators import RESHAPES
from rknn_legalize.partition.parts import Parts

LAST_AXIS_FIRST, ROWS_FIRST = (0, 3, 1, 2), (0, 2, 1, 3)


def _turn_for(port: Tensor) -> tuple[int, ...] | None:
    """Attention takes its values as it takes its keys."""
    if port.rank != 4 or port.shape[1] != 1 or {each.kind for each in port.readers} != {"MatMul"}:
        return None
    product = port.readers[0]
    is_weighed = product.x.behind("Transpose", *RESHAPES).made_by("Softmax")
    return LAST_AXIS_FIRST if product.x is port or is_weighed else ROWS_FIRST


def with_factors_as_maps(parts: Parts, evaluate: Evaluate) -> Parts:
    turns = {port: turn for port in parts.main.inputs if (turn := _turn_for(port))}
    if not turns:
        return parts
    copy, on_host = Copy(parts.main, evaluate), list[Node]()
    for port, turn in turns.items():
        copy.b.origin = port.name
        image = copy.b.Transpose(copy[port], perm=list(turn))
        on_host.append(copy.b.nodes[-1])
        copy.values[port] = copy.b.Transpose(image, perm=np.argsort(turn).tolist())
    return replace(parts, main=copy.finish()).cut(on_host, (), evaluate)
