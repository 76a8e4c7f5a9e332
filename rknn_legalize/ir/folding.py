"""Computes nodes whose results do not depend on the model's inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from rknn_legalize.ir.graph import FLOAT, OPSET, Node, Tensor
from rknn_legalize.ir.operators import (
    FORMULAS,
    MOVES,
    RESHAPES,
    detached_proto,
    permutation_of,
    slices_of,
)

MAX_GROWTH = 1 << 24  # elements; folding must not turn a few bytes into gigabytes
RANDOM = frozenset(
    "RandomNormal RandomUniform RandomNormalLike RandomUniformLike Bernoulli Multinomial".split()
)
_KEPT = RANDOM | {"QuantizeLinear", "DequantizeLinear", "Dropout", "Constant", *FORMULAS}
Evaluate = Callable[[bytes, dict[str, np.ndarray]], list[np.ndarray] | None]


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else np.sign(a) * np.sign(b) * (abs(a) // abs(b))


def _filled(node: Node, shape: np.ndarray) -> np.ndarray:
    value = numpy_helper.to_array(node.attrs["value"].t) if "value" in node.attrs else 0
    return np.full(shape, np.ravel(value)[0])


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Not": np.logical_not,
    "Where": np.where,
    "Cast": np.asarray,
    "Identity": np.asarray,
    **dict.fromkeys(RESHAPES, lambda x, *_: x),
}
_STRUCTURAL: dict[str, Any] = {
    "Concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "ConstantOfShape": _filled,
    "Expand": lambda node, x, shape: x * np.ones(shape, x.dtype),
    "Gather": lambda node, x, indices: x.take(indices, node.attrs["axis"]),
    "Mod": lambda node, a, b: (np.fmod if node.attrs["fmod"] else np.mod)(a, b),
    "Slice": lambda node, x, *_: x[np.ix_(*slices_of(node) or ())],
    "Transpose": lambda node, x: x.transpose(permutation_of(node)),
}


def fold(node: Node, results: list[Tensor], evaluate: Evaluate) -> list[np.ndarray] | None:
    """Shape arithmetic runs in numpy, which is quick, and the rest in onnxruntime."""
    if node.kind in ("Shape", "Size") and node.x.static:
        dims = node.x.shape[node.attrs.get("start") : node.attrs.get("end")]
        return [np.array(dims if node.op == "Shape" else node.x.size, np.int64)]
    given = [tensor for tensor in node.inputs if not tensor.absent]
    if node.domain or node.op in _KEPT or any(tensor.data is None for tensor in given):
        return None
    if not all(result.dtype is not None for result in results):
        return None
    if sum(t.size for t in results) > sum(t.size for t in given) + MAX_GROWTH:
        return None
    arrays, result = [tensor.data for tensor in node.inputs], results[0]
    if result.static and all(tensor.dtype.kind in "fiub" for tensor in (*given, result)):
        with np.errstate(all="ignore"):
            value = None
            if node.op in _ELEMENTWISE:
                value = _ELEMENTWISE[node.op](*arrays)
            elif node.op in _STRUCTURAL:
                value = _STRUCTURAL[node.op](node, *arrays)
            if value is not None:
                return [np.asarray(value).astype(result.dtype, copy=False).reshape(result.shape)]
    feeds = {f"i{i}": array for i, array in enumerate(arrays) if array is not None}
    return evaluate(_alone(node, len(results)), feeds)


def _alone(node: Node, count: int) -> bytes:
    proto = detached_proto(node, count)
    given = [(f"i{i}", tensor) for i, tensor in enumerate(node.inputs) if not tensor.absent]
    inputs = [helper.make_value_info(name, tensor.type_proto()) for name, tensor in given]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output]
    graph = helper.make_graph([proto], "fold", inputs, outputs)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", OPSET)])
    model.opset_import.extend([helper.make_opsetid(node.domain, 1)] if node.domain else [])
    return model.SerializeToString()


def runs_with_its_types(node: Node, evaluate: Evaluate) -> bool:
    """onnxruntime has every operator for float32, and only some for other types."""
    moves = node.kind in MOVES or node.kind in (
        "Concat",
        "Cast",
        "QuantizeLinear",
        "DequantizeLinear",
    )
    if moves or node.domain or node.captured or not node.static or node.kind in FORMULAS:
        return True
    values = node.inputs[1:] if node.kind == "Where" else node.inputs
    if not values or node.y.dtype == values[0].dtype == FLOAT:
        return True
    return tried(node, evaluate) is not None


def tried(node: Node, evaluate: Evaluate) -> list[np.ndarray] | None:
    """The node's results for inputs of ones, if onnxruntime can compute them."""
    given = [(f"i{i}", t) for i, t in enumerate(node.inputs) if not t.absent]
    feeds = {name: np.ones(t.shape, t.dtype) if t.data is None else t.data for name, t in given}
    return evaluate(_alone(node, len(node.outputs)), feeds)
