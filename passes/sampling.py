"""GridSample, for maps small enough to weigh every pixel."""

import numpy as np

from rknn_legalize.ir.builder import Builder, require
from rknn_legalize.ir.graph import Node, Tensor
from rknn_legalize.passes.blocks.maps import pointwise
from rknn_legalize.rewrite.rules import rule
from rknn_legalize.targets import Target

MAX_PRODUCTS = 1 << 23  # in one tensor: 8 MB in int8, a third of the smallest memory pool
MAX_SIDE = 128  # past this, int8 leaves a coordinate under two steps a pixel


def _tents(b: Builder, node: Node, points: Tensor, column: int, size: int) -> Tensor:
    """[N, size, 1, points]: the weight of each pixel along one axis."""
    scale = (size - 1) / 2 if node.attrs["align_corners"] else size / 2
    place = pointwise(b, points, scale * np.eye(2)[column : column + 1], np.array([(size - 1) / 2]))
    edge = (0.0, size - 1.0) if node.attrs["padding_mode"] == "border" else (-1.0, float(size))
    distance = pointwise(b, b.Clip(place, *edge), np.ones((size, 1)), -np.arange(float(size)))
    near = b.Clip(distance, -1.0, 1.0)  # so that int8 spends its levels where the weight is
    return b.Add(b.Neg(b.Abs(near)), 1.0)


@rule("GridSample")
def sample_by_tents(node: Node, target: Target, b: Builder) -> Tensor:
    """y[p] = sum over i, j of x[i, j] Relu(1 - |row[p] - i|) Relu(1 - |column[p] - j|)"""
    (n, c, h, w), grid = node.x.shape, node.inputs[1]
    count = grid.size // (2 * n)
    require(node.attrs["mode"] == "bilinear", "it is not bilinear")
    require(node.attrs["padding_mode"] != "reflection", "it reflects at the edges")
    require(max(h, w) <= MAX_SIDE and n * c * h * count <= MAX_PRODUCTS, "its map is too large")
    points = b.transpose(b.reshape(grid, n, count, 1, 2), 0, 3, 2, 1)
    columns, rows = _tents(b, node, points, 0, w), _tents(b, node, points, 1, h)
    across = b.MatMul(b.reshape(node.x, n, 1, c * h, w), b.reshape(columns, n, 1, w, count))
    weighed = b.Mul(b.reshape(across, n, c, h, count), b.reshape(rows, n, 1, h, count))
    return b.reshape(b.Conv(weighed, np.ones((c, 1, h, 1)), group=c), *node.y.shape)
