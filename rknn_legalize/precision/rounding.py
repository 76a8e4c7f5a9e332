"""What the toolkit's int8 build rounds.

Each layer's result has one scale, from the least and greatest value on the calibration samples,
and each filter of a weight has its own.
"""

import numpy as np

from rknn_legalize.ir.graph import FLOAT, Graph, Node, Tensor
from rknn_legalize.ir.operators import MOVES
from rknn_legalize.ir.window import CONVOLUTIONS
from rknn_legalize.precision.levels import scale_and_zero_point

_LAYERS = (*CONVOLUTIONS, "MatMul", "Gemm")
KEEP_THEIR_SCALE = MOVES | {"MaxPool", "GlobalMaxPool", "Pad"}


def is_fused(tensor: Tensor) -> bool:
    """Whether its one reader is part of the layer that makes it."""
    if len(tensor.readers) != 1 or not (node := tensor.producer):
        return False
    reader = tensor.readers[0]
    if reader.kind in ("Relu", "Clip"):
        return node.kind in (*_LAYERS, "Add")
    return _is_constant_step(reader) and _is_linear_layer(tensor)


def _is_constant_step(node: Node) -> bool:
    return node.kind in ("Add", "Mul", "Div") and any(t.data is not None for t in node.inputs)


def _is_linear_layer(tensor: Tensor) -> bool:
    """The toolkit folds a bias and a scale into a MatMul's weights."""
    while (step := tensor.only_from("Add", "Mul", "Div")) and _is_constant_step(step):
        tensor = step.x if step.x.data is None else step.inputs[1]
    return bool((layer := tensor.only_from("MatMul", "Gemm")) and layer.data(1) is not None)


def rounded_tensors(graph: Graph) -> list[Tensor]:
    nodes = (node for node in graph.nodes() if node.kind not in KEEP_THEIR_SCALE)
    results = [tensor for node in nodes for tensor in node.outputs if not is_fused(tensor)]
    real = [t for t in (*graph.inputs, *results) if t.static and t.size and t.dtype == FLOAT]
    # A Softmax that ends the model gives float16.
    return [t for t in real if not (t.made_by("Softmax") and _ends_the_model(t))]


def _ends_the_model(tensor: Tensor) -> bool:
    return all(
        r.kind == "Output" or (r.kind in MOVES and _ends_the_model(r.y)) for r in tensor.readers
    )


def rounded_weight(values: np.ndarray, filters: int | None) -> np.ndarray:
    """With a scale for each index of the axis `filters`, or one for all."""
    others = tuple(axis for axis in range(values.ndim) if axis != filters)
    ends = values.min(others, keepdims=True), values.max(others, keepdims=True)
    scale = scale_and_zero_point(*ends)[0].astype("f")
    return np.asarray(np.rint(values / scale) * scale)


def _filter_axis(layer: Node, weight: Tensor) -> int:
    if layer.kind == "ConvTranspose":
        return 1 if layer.attrs["group"] == 1 else 0
    by_rows = layer.kind == "Conv" or layer.attrs.get("transB") or weight is layer.x
    return 0 if by_rows else weight.rank - 1


def rounded_constants(node: Node, fitted: np.ndarray | None = None) -> dict[int, np.ndarray]:
    """The constants that the compiler rounds, by position. A bias keeps 32 bits."""
    found = {}
    for index, tensor in enumerate(node.inputs[:2]):
        if (
            tensor.data is None
            or tensor.dtype != FLOAT
            or tensor.size < 2
            or not np.isfinite(tensor.data).all()
        ):
            continue
        if node.kind in _LAYERS:
            weight = tensor.data if fitted is None else fitted
            found[index] = rounded_weight(weight, _filter_axis(node, tensor))
        elif node.kind in ("Add", "Sub", "Mul") and max(tensor.shape) < tensor.size:
            found[index] = rounded_weight(tensor.data, None)
    return found
