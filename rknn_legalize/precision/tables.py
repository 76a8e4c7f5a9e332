"""The host's tables in fewer bits, with a scale for each row."""

import numpy as np
from onnx import TensorProto

from rknn_legalize.ir.copying import Copy
from rknn_legalize.ir.folding import Evaluate
from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor

TABLE_TYPES = ("int8", "int16")
LEAST_TABLE = 1 << 14  # values; a smaller one is not worth an error


def is_large_lookup(node: Node) -> bool:
    if node.kind != "Gather" or node.x.data is None or node.attrs["axis"]:
        return False
    is_table = node.x.dtype == FLOAT and node.x.rank == 2 and node.x.size >= LEAST_TABLE
    return is_table and bool(np.isfinite(node.x.data).all())


def with_rounded_tables(graph: Graph, dtype: str, evaluate: Evaluate) -> Graph:
    """T[ids] = round(T / s)[ids] s[ids], nearly"""
    copy = Copy(graph, evaluate)

    def rounded(node: Node) -> list[Tensor] | None:
        if not is_large_lookup(node):
            return None
        b, table, ids = copy.b, node.x.array, copy[node.inputs[1]]
        scales = np.abs(table).max(axis=1, keepdims=True) / np.iinfo(dtype).max
        levels = np.rint(table / np.where(scales, scales, 1)).astype(dtype)
        rows = b.Cast(b.Gather(levels, ids), to=TensorProto.FLOAT)
        return [b.Mul(rows, b.Gather(scales, ids))]

    return copy.finish(rounded)
